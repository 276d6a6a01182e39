import asyncio
import shlex
from collections.abc import Sequence
from contextlib import aclosing, suppress
from datetime import UTC, datetime, timedelta
from pathlib import Path
from urllib.parse import urlencode

from evex.core.errors import EvexError
from evex.core.worktrees import CheckRun
from evex.openhands.client import OpenHandsClient

_KEPT_BYTES = 65_536
_STOP_SEC = 10
_CLOCKS_DIFFER = timedelta(minutes=5)
_KILLED = -1  # what OpenHands reports for a command that it ended


async def run_check(client: OpenHandsClient, argv: Sequence[str], cwd: Path, timeout_sec: int) -> CheckRun:
    """Run a check on the OpenHands server, where the Child could have run that code itself."""
    # OpenHands stores all output, so it is cut there; pipefail keeps the check's own exit code.
    bounded = f"{shlex.join(argv)} </dev/null 2>&1 | tail -c {_KEPT_BYTES}"
    command = f"cd {shlex.quote(str(cwd))} && exec bash -o pipefail -c {shlex.quote(bounded)}"
    body = {"command": command, "timeout": timeout_sec}
    since = datetime.now(UTC) - _CLOCKS_DIFFER
    try:
        result = (await client.request("POST", "/api/bash/execute_bash_command", body, patient=True)).json()
    except asyncio.CancelledError:
        with suppress(EvexError, TimeoutError):
            await asyncio.wait_for(_stop(client, command, since), _STOP_SEC)
        raise
    timed_out = result["exit_code"] == _KILLED
    output = (result["stdout"] or "") + (result["stderr"] or "")
    return CheckRun(exit_code=None if timed_out else result["exit_code"], output=output, timed_out=timed_out)


async def _stop(client: OpenHandsClient, command: str, since: datetime) -> None:
    """The command goes on when its request is dropped, and only its answer would have given its id."""
    query = urlencode({"kind__eq": "BashCommand", "sort_order": "TIMESTAMP_DESC", "timestamp__gte": since.isoformat()})
    async with aclosing(client.pages(f"/api/bash/bash_events/search?{query}")) as started:
        async for event in started:
            if event["command"] == command:  # it names a folder that one run has at a time
                await client.request("POST", f"/api/bash/bash_commands/{event['id']}/stop", expect=(404,))
                return
