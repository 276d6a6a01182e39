import gc
import os
import sys
from concurrent.futures import ThreadPoolExecutor
from typing import Annotated

import typer

from evex.cli.options import ConfigOption
from evex.settings.load import load_settings
from evex.system.logs import log_as_json
from mcp_bridge.launch import STARTER_VARIABLE, serve_command


def command(
    config: ConfigOption = None,
    stdio: Annotated[bool, typer.Option("--stdio", help="Serve one MCP host on stdin and stdout.")] = False,
    lock: Annotated[int | None, typer.Option(hidden=True)] = None,
    background: Annotated[bool, typer.Option("--background", hidden=True)] = False,
) -> None:
    """Run the service."""
    gc.disable()  # until it serves: start-up makes almost no garbage, and looking for it takes a fifth of the time
    log_as_json()
    settings = load_settings(config)

    # Imported late, so that neither `evex --help` nor a broken config waits for the web stack.
    from evex.system import surroundings

    with ThreadPoolExecutor(1) as pool:
        for_a_host = (background or stdio) and bool(settings.allowed_roots)
        shell = pool.submit(surroundings.of_login_shell if for_a_host else dict)
        from evex.daemon.serve import serve, take_lock
    starter = os.getpid() if stdio else int(os.environ.pop(STARTER_VARIABLE, 0))
    provider = (
        surroundings.settle(surroundings.of_host(starter) if starter else {}, shell.result()) if for_a_host else {}
    )

    if sys.platform == "win32":
        from asyncio import run
    else:
        from uvloop import run

    lock = take_lock(settings, lock, stdio=stdio)
    if python := run(serve(settings, background=background, stdio=stdio, provider=provider)):
        if lock is not None:
            os.set_inheritable(lock, True)
        os.execv(python, serve_command(python, settings.file, lock, background))
