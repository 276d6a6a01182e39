"""Options that several commands share."""

from pathlib import Path
from typing import Annotated

import typer

ConfigOption = Annotated[Path | None, typer.Option("--config", help="The config file.")]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON.")]
