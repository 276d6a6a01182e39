"""An interrupt ends a turn, but not the commands that it started. They are found by a mark that they inherit."""

from evex.core.messages import digest
from evex.core.missions import Child
from evex.openhands.client import OpenHandsClient
from evex.openhands.commands import program, run_python

_END_PROCESSES = program("end_processes")


def mark_of(child: Child) -> dict[str, str]:
    # Not the id itself: an ACP agent gets this as a secret, and OpenHands masks those wherever they appear.
    return {"EVEX_CHILD_MARK": digest("mark", child.id)}


async def end_processes(client: OpenHandsClient, child: Child) -> None:
    [mark] = map("=".join, mark_of(child).items())
    await run_python(client, _END_PROCESSES, mark, str(child.worktree.start), purpose="end the Child's processes")
