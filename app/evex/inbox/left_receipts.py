"""Takes in the receipts that shims left on the disk while no daemon ran."""

import asyncio
from contextlib import suppress
from pathlib import Path

from pydantic import BaseModel, ValidationError

from evex.core.errors import Unavailable
from evex.core.host import Host
from evex.inbox.hosts import HostInbox, Parcel
from evex.system.process_tree import was_running_at
from mcp_bridge.handshake import LEFT_RECEIPTS


class _Left(BaseModel):
    connection_id: str
    pid: int
    whole_project: bool = False
    events: list[tuple[int, str]]


async def take_left_receipts(inbox: HostInbox, state_dir: Path) -> None:
    for file, left in await asyncio.to_thread(_of_dead_shims, state_dir / LEFT_RECEIPTS):
        host = Host(cwd=state_dir, connection_id=left.connection_id, whole_project=left.whole_project)
        with suppress(Unavailable):  # a full disk must keep no host out
            await inbox.received(host, Parcel(dict(left.events)))
            await asyncio.to_thread(file.unlink, missing_ok=True)


def _of_dead_shims(folder: Path) -> list[tuple[Path, _Left]]:
    """One that lives hands its receipts over itself, unless its host cancels the call first."""
    found = []
    for file in folder.glob("*.json"):
        with suppress(FileNotFoundError, ValidationError):  # a power cut can leave it empty
            left = _Left.model_validate_json(file.read_bytes())
            if not was_running_at(left.pid, file.stat().st_mtime):
                found.append((file, left))
    return found
