import gc
import os
import sys
from typing import Annotated

import typer

from evex.cli.options import Config
from evex.settings.load import load_settings
from evex.system.logs import log_as_json
from mcp_bridge.launch import serve_command


def command(
    config: Config = None,
    stdio: Annotated[bool, typer.Option("--stdio", help="Serve one MCP host on stdin and stdout.")] = False,
    lock: Annotated[int | None, typer.Option(hidden=True)] = None,
    background: Annotated[bool, typer.Option("--background", hidden=True)] = False,
) -> None:
    """Run the service."""
    gc.disable()  # until it serves: start-up makes almost no garbage, and looking for it takes a fifth of the time
    log_as_json()
    settings = load_settings(config)

    # Imported late, so that neither `evex --help` nor a broken config waits for the web stack.
    from evex.web.serve import serve, take_lock

    if sys.platform == "win32":
        from asyncio import run
    else:
        from uvloop import run

    lock = take_lock(settings, lock, stdio=stdio)
    if python := run(serve(settings, background=background, stdio=stdio)):
        if lock is not None:
            os.set_inheritable(lock, True)
        os.execv(python, serve_command(python, settings.file, lock, background))
