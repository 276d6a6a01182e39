import json
from pathlib import Path
from typing import Annotated

import typer
import uvloop

from evex.cli.options import AsJson, ConfigOption
from evex.settings.load import load_settings
from evex.worktrees.mirrors import update_mirror


def command(
    repository: Annotated[str, typer.Argument(help="The name that Missions use: owner/name.")],
    url: Annotated[str, typer.Argument(help="Where to fetch it from.")],
    config: ConfigOption = None,
    as_json: AsJson = False,
) -> None:
    """Create or fetch the mirror of a repository. The branches of Children are never touched."""
    address = str(Path(url).resolve()) if url and Path(url).exists() else url
    mirror = uvloop.run(update_mirror(load_settings(config).workspace_root, repository, address))
    print(json.dumps({"repository": repository, "mirror": str(mirror)}) if as_json else mirror)
