import uvloop

from evex.cli.options import Config
from evex.settings.load import load_settings
from evex.system.logs import log_as_json
from evex.web.serve import serve


def command(config: Config = None) -> None:
    """Run the service."""
    log_as_json()
    uvloop.run(serve(load_settings(config)))
