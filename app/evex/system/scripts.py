import shutil
import sysconfig


def own_script(name: str) -> str:
    """The full path of one of EVEX's commands, for those whose PATH may not have it."""
    schemes = sysconfig.get_default_scheme(), sysconfig.get_preferred_scheme("user")
    places = [*(sysconfig.get_path("scripts", scheme) for scheme in schemes), None]
    return next(filter(None, (shutil.which(name, path=place) for place in places)), name)
