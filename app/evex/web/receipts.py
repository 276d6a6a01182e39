"""Follows each answer that holds news, until its host has read it or given it up."""

import asyncio
import logging
from collections.abc import Awaitable, Callable

from pydantic import BaseModel, ValidationError

from evex.core.errors import EvexError
from evex.core.host import Host
from evex.core.model import Json
from evex.sessions.news import News, Parcel
from evex.system.tasks import Background
from mcp_bridge import handshake
from mcp_bridge.framing import RequestId, notification

log = logging.getLogger(__name__)

CROSSING_SEC = 2  # a host may read an answer, and throw it away, just before its cancellation goes out

# Waits, and then says whether the host has read what had been written to it by the time of the call.
AwaitReading = Callable[[], Awaitable[bool]]


async def presume_read() -> bool:
    """For a shim of release 0.1.0, which gives no receipts: its connection only has to outlive the answer."""
    await asyncio.sleep(1)
    return True


class _Slip(BaseModel):
    """A receipt as a shim hands it back, perhaps to the successor of the daemon that asked for it."""

    request_id: RequestId
    events: list[tuple[int, str]]
    read: bool


class Receipts:
    """Those of one connection. Without `await_reading`, the peer is asked for each."""

    def __init__(
        self, news: News, host: Host, tell: Callable[[Json], None], await_reading: AwaitReading | None
    ) -> None:
        self._news = news
        self._host = host
        self._tell = tell
        self._await_reading = await_reading
        self._packing: dict[RequestId, Parcel] = {}
        self._sent: dict[RequestId, Parcel] = {}
        self._just_read: dict[RequestId, Parcel] = {}
        self._tasks = Background()

    @property
    def outstanding(self) -> list[RequestId]:
        return list(self._sent)

    def expect(self, request_id: RequestId) -> None:
        self._packing[request_id] = Parcel()

    def parcel_of(self, request_id: RequestId | None) -> Parcel:
        return Parcel(dropped=True) if request_id not in self._packing else self._packing[request_id]

    def answering(self, request_id: RequestId, *, failed: bool) -> None:
        """Call it just before the answer is written, so that no shim has an answer without its receipt."""
        parcel = self._packing.pop(request_id, None)
        if parcel is None or not parcel.events:
            return
        if failed:
            self._news.drop(self._host, parcel)
            return
        self._sent[request_id] = parcel
        if self._await_reading:
            self._tasks.start(self._watch(request_id, self._await_reading))
        else:
            events = list(parcel.events.items())
            self._tell(notification(handshake.RECEIPT, request_id=request_id, events=events, read=False))

    async def take(self, params: object) -> None:
        """A receipt has come back."""
        try:
            slip = _Slip.model_validate(params)
        except ValidationError:
            return  # a notification gets no answer
        if slip.request_id not in self._sent:
            self._sent[slip.request_id] = self._news.pack(self._host, Parcel(), slip.events)
        if slip.read:
            await self._note_read(slip.request_id)

    async def cancelled(self, request_id: RequestId) -> None:
        """The host will take no notice of this answer, wherever it has got to."""
        for stage in (self._packing, self._sent, self._just_read):
            if parcel := stage.pop(request_id, None):
                try:
                    await self._news.take_back(self._host, parcel)
                except EvexError:
                    log.exception("cannot take back a receipt")

    async def goodbye(self) -> None:
        """It stands for the receipts of a peer that is not asked for any."""
        if self._await_reading is presume_read:
            for request_id in self.outstanding:
                await self._note_read(request_id)

    async def close(self) -> None:
        await self._tasks.close()

    async def _watch(self, request_id: RequestId, await_reading: AwaitReading) -> None:
        if await await_reading():
            await self._note_read(request_id)
        else:
            self._sent.pop(request_id, None)

    async def _note_read(self, request_id: RequestId) -> None:
        if not (parcel := self._sent.pop(request_id, None)):
            return
        self._just_read[request_id] = parcel
        asyncio.get_running_loop().call_later(CROSSING_SEC, self._just_read.pop, request_id, None)
        try:
            await self._news.received(self._host, parcel)
        except EvexError:
            log.exception("cannot store a receipt")  # the shim keeps it, and hands it to the next daemon
            return
        if not self._await_reading:
            self._tell(notification(handshake.NOTED, request_id=request_id))
