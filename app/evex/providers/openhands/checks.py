import shlex
from collections.abc import Sequence
from pathlib import Path

from evex.core.worktrees import CheckRun
from evex.providers.openhands.client import Client

_KEPT_BYTES = 65_536
_KILLED = -1  # what OpenHands reports for a command that it ended


async def run_check(client: Client, argv: Sequence[str], cwd: Path, timeout_sec: int) -> CheckRun:
    """Run a check on the OpenHands server, where the Child could have run that code itself."""
    # OpenHands stores all output, so it is cut there; pipefail keeps the check's own exit code.
    bounded = f"{shlex.join(argv)} </dev/null 2>&1 | tail -c {_KEPT_BYTES}"
    command = f"cd {shlex.quote(str(cwd))} && exec bash -o pipefail -c {shlex.quote(bounded)}"
    body = {"command": command, "timeout": timeout_sec}
    result = (await client.request("POST", "/api/bash/execute_bash_command", body, patient=True)).json()
    timed_out = result["exit_code"] == _KILLED
    output = (result["stdout"] or "") + (result["stderr"] or "")
    return CheckRun(exit_code=None if timed_out else result["exit_code"], output=output, timed_out=timed_out)
