"""Takes in the receipts that shims left on the disk while no daemon ran."""

import asyncio
from contextlib import suppress
from pathlib import Path

from pydantic import BaseModel, ValidationError

from evex.core.errors import Unavailable
from evex.core.host import Host
from evex.inbox.hosts import HostInbox, Parcel
from mcp_bridge.handshake import LEFT_RECEIPTS


class _Left(BaseModel):
    connection_id: str
    whole_project: bool = False
    events: list[tuple[int, str]]


async def take_left_receipts(inbox: HostInbox, state_dir: Path) -> None:
    for file in await asyncio.to_thread(lambda: list((state_dir / LEFT_RECEIPTS).glob("*.json"))):
        with suppress(FileNotFoundError, Unavailable):  # its shim has taken it back, or the disk is full
            with suppress(ValidationError):  # a power cut can leave it empty
                left = _Left.model_validate_json(await asyncio.to_thread(file.read_bytes))
                host = Host(cwd=state_dir, connection_id=left.connection_id, whole_project=left.whole_project)
                await inbox.received(host, Parcel(dict(left.events)))
            await asyncio.to_thread(file.unlink)
