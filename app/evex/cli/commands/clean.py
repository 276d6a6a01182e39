import json
from dataclasses import asdict
from functools import partial
from typing import Annotated

import typer
import uvloop
from rich.console import Console
from rich.filesize import decimal
from rich.table import Column, Table

from evex.cli.cleaning import unfinished_worktrees
from evex.cli.options import AsJson, ConfigOption
from evex.settings.load import load_settings
from evex.worktrees.clean import clean


def command(
    apply: Annotated[bool, typer.Option("--apply", help="Remove the worktrees that can go.")] = False,
    config: ConfigOption = None,
    as_json: AsJson = False,
) -> None:
    """List worktrees, and remove those that are finished, clean, and merged or pushed."""
    settings = load_settings(config)

    findings = uvloop.run(clean(settings, partial(unfinished_worktrees, settings), apply=apply))
    if as_json:
        print(json.dumps({"worktrees": list(map(asdict, findings))}, default=str))
        return
    console = Console(markup=False, highlight=False)
    table = Table(*(Column(name, overflow="fold") for name in ("Worktree", "Branch", "Size", "State")), box=None)
    for each in findings:
        state = f"kept: {each.kept_because}" if each.kept_because else "removed" if each.removed else "can go"
        table.add_row(each.path.name, each.branch, decimal(each.size_bytes), state)
    console.print(table if findings else f"There are no worktrees in {settings.workspace_root / 'delivery'}.")
    if size := sum(each.size_bytes for each in findings if not each.kept_because):
        console.print(f"Freed {decimal(size)}." if apply else f"`evex clean --apply` would free {decimal(size)}.")
