"""`GET /events`: the state, then its changes."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import ExitStack

from sse_starlette import EventSourceResponse
from starlette.requests import Request
from starlette.responses import Response

from evex.api.snapshot import Snapshot
from evex.core.errors import EvexError
from evex.core.model import Json
from evex.core.sizes import to_json
from evex.http.dashboard.sign_in import SignIn
from evex.http.guards import Refusal
from evex.wiring.service import Service

MAX_STREAMS = 100
_GATHER_SEC = 0.1  # a burst of changes goes out as one
_SEND_SEC = 30


class Feed:
    """Each client is sent the difference from what it last got, so nothing queues up for a slow one."""

    def __init__(self, service: Service, sign_in: SignIn) -> None:
        self._service = service
        self._snapshots = service.snapshots
        self._sign_in = sign_in
        self._streams = 0

    async def stream(self, request: Request) -> Response:
        await self._sign_in.require_reader(request)
        if self._streams >= MAX_STREAMS:
            raise Refusal(503, EvexError("TOO_MANY_STREAMS", f"{MAX_STREAMS} streams are open. Close one."))
        return EventSourceResponse(self._events(request), send_timeout=_SEND_SEC)

    async def _events(self, request: Request) -> AsyncIterator[Json]:
        lines: asyncio.Queue[str] = asyncio.Queue(64)
        self._streams += 1
        with ExitStack() as stack:
            stack.callback(self._closed)
            if (subject := request.query_params.get("follow")) and self._service.local:
                stack.enter_context(self._service.local.turns.progress.relayed({subject}, lines.put))
            sent = await self._snapshots.current()
            yield {"event": "snapshot", "data": to_json(vars(sent)), "retry": 1000}
            while True:
                async with asyncio.TaskGroup() as group:
                    line, change = group.create_task(lines.get()), group.create_task(self._snapshots.wait_for_change())
                    await asyncio.wait([line, change], return_when=asyncio.FIRST_COMPLETED)
                    line.cancel()
                    change.cancel()
                if not await self._sign_in.may_read(request):
                    return
                if not line.cancelled():
                    yield {"event": "output", "data": to_json({"id": subject, "text": line.result()})}
                else:
                    await asyncio.sleep(_GATHER_SEC)
                if (snapshot := await self._snapshots.current()) is not sent and (
                    changes := _difference(sent, snapshot)
                ):
                    yield {"event": "change", "data": to_json(changes)}
                sent = snapshot

    def _closed(self) -> None:
        self._streams -= 1


def _difference(old: Snapshot, new: Snapshot) -> Json:
    changes: Json = {}
    for name, value in vars(new).items():
        before = getattr(old, name)
        if value == before:
            continue
        if isinstance(value, list):
            known = {row["id"]: row for row in before}
            changed = [row for row in value if known.pop(row["id"], None) != row]
            changes[name] = {"changed": changed, "removed": list(known)}
        else:
            changes[name] = value
    return changes
