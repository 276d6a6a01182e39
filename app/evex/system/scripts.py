import shutil
import sysconfig

from evex.system.releases import own_release


def own_script(name: str) -> str:
    """The full path of one of EVEX's commands, for those whose PATH may not have it."""
    if (release := own_release()) and release.launcher(name).exists():
        return str(release.launcher(name))
    schemes = sysconfig.get_default_scheme(), sysconfig.get_preferred_scheme("user")
    places = [*(sysconfig.get_path("scripts", scheme) for scheme in schemes), None]
    return next(filter(None, (shutil.which(name, path=place) for place in places)), name)
