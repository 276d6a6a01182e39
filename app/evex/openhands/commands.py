"""Runs our own small programs on the OpenHands server, for what its API cannot tell or do."""

import shlex
from pathlib import Path

from evex.core.errors import Unavailable
from evex.openhands.client import OpenHandsClient

_COMMAND_SEC = 25


def program(name: str) -> str:
    """The text of a module in `remote/`."""
    return (Path(__file__).with_name("remote") / f"{name}.py").read_text("utf-8")


def python(source: str, *arguments: str) -> list[str]:
    return ["python3", "-I", "-c", source, *arguments]  # -I: import nothing from the checkout


async def run_python(client: OpenHandsClient, source: str, *arguments: str, purpose: str) -> str:
    """What it printed. It needs no file, and its parent is the server itself."""
    body = {"command": f"exec {shlex.join(python(source, *arguments))}", "cwd": "/", "timeout": _COMMAND_SEC}
    result = (await client.request("POST", "/api/bash/execute_bash_command", body)).json()
    if result["exit_code"] != 0:
        cause = (result["stderr"] or "it took too long").strip()[-300:]
        raise Unavailable("OPENHANDS_FAILED", f"Could not {purpose}: {cause}. Check python3 on the OpenHands server.")
    return str(result["stdout"] or "").strip()
