"""The `evex` command."""

import pkgutil
import sys
from importlib import import_module

import typer

from evex.cli import commands
from evex.core.errors import EvexError


def main() -> None:
    names = [module.name for module in pkgutil.iter_modules(commands.__path__)]
    app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)
    app.callback(help="Lets one coding agent hand work to others, safely, and be sure of hearing back.")(lambda: None)
    # Importing only the command that was asked for keeps the quick ones quick.
    for name in [name for name in names if [name] == sys.argv[1:2]] or names:
        app.command(name)(import_module(f"{commands.__name__}.{name}").command)
    try:
        app(prog_name="evex")
    except EvexError as error:
        sys.exit(f"evex: {error}")
