"""Follows Children on OpenHands' event stream, one socket each."""

import asyncio
import json
from collections.abc import Container
from contextlib import AsyncExitStack
from dataclasses import dataclass, field

from websockets.asyncio.client import connect
from websockets.exceptions import WebSocketException

from evex.core.errors import Unavailable
from evex.core.missions import Child
from evex.core.ports import Listener
from evex.providers.openhands.client import Client
from evex.providers.openhands.log import status_in
from evex.providers.openhands.posts import Posts
from evex.system.metrics import WATCHED
from evex.system.tasks import Background

_RECONNECT_SEC = 1
_MAX_FRAME_BYTES = 2**24


@dataclass
class Stream:
    task: asyncio.Task[None] = field(init=False)
    opened: asyncio.Event = field(default_factory=asyncio.Event)  # or failed to
    stirred: asyncio.Event = field(default_factory=asyncio.Event)
    run_asked: bool = False  # and the status does not show it yet


class Streams:
    def __init__(self, client: Client, posts: Posts, listener: Listener) -> None:
        self._client = client
        self._posts = posts
        self._listener = listener
        self._streams: dict[str, Stream] = {}
        self._background = Background()
        # Subscribing to an agent that is inside a tool holds a server thread until the tool ends.
        self._slow_opening = asyncio.Semaphore(1)
        WATCHED.set_function(lambda: len(self._streams))

    def follow(self, child: Child, *, may_block: bool = False) -> Stream:
        """The listener hears when the socket is open, since it may have missed a change until then."""
        if child.id not in self._streams:
            stream = self._streams[child.id] = Stream()
            stream.task = self._background.start(self._follow(child, stream, may_block))
        return self._streams[child.id]

    async def run(self, child: Child, statuses: Container[str]) -> Stream:
        """Start the Child's turn if it is in one of these states, with its socket open first."""
        stream = self.follow(child)
        try:
            await asyncio.wait_for(stream.opened.wait(), 10)
        except TimeoutError:
            raise Unavailable("OPENHANDS_BUSY", "OpenHands did not open the Child's event stream.") from None
        stream.run_asked, started = True, False  # set first, since the event that clears it can outrun the answer
        try:
            started = await self._posts.run(child.id, statuses) is None
        finally:
            stream.run_asked &= started
        if not started:
            self._stir(child, stream)
        return stream

    def drop(self, child: Child) -> None:
        """A subscriber keeps a conversation in the server's memory."""
        if stream := self._streams.pop(child.id, None):
            stream.task.cancel()

    async def close(self) -> None:
        await self._background.close()

    async def _follow(self, child: Child, stream: Stream, may_block: bool) -> None:
        url = f"ws{self._client.url.removeprefix('http')}/sockets/session/{child.id}"
        try:
            async with AsyncExitStack() as slow:
                if may_block:
                    await asyncio.wait_for(slow.enter_async_context(self._slow_opening), 5)
                async with connect(
                    url,
                    proxy=None,
                    compression=None,
                    max_size=_MAX_FRAME_BYTES,
                    ping_timeout=120,
                    close_timeout=1,
                ) as socket:
                    if self._client.api_key:
                        await socket.send(json.dumps({"type": "auth", "session_api_key": self._client.api_key}))
                    await socket.recv()  # `sync`: from here on nothing is missed
                    await slow.aclose()
                    stream.opened.set()
                    self._stir(child, stream)
                    while True:
                        self._read(await socket.recv(decode=False), child, stream)
        except (OSError, WebSocketException):
            if stream.opened.is_set():
                self._listener.lost_track()
        stream.opened.set()
        await asyncio.sleep(_RECONNECT_SEC)
        del self._streams[child.id]
        self._stir(child, stream)  # the look that follows opens a new socket, once OpenHands answers

    def _read(self, frame: bytes, child: Child, stream: Stream) -> None:
        # Most frames are tokens and tool output, and not worth parsing.
        if b'"execution_status"' not in frame and b'"ConversationErrorEvent"' not in frame:
            return
        event = json.loads(frame).get("event", {})
        status = status_in(event)
        if status == "idle":
            self._stir(child, stream)
        elif status or event.get("kind") == "ConversationErrorEvent":
            stream.run_asked = False
            if status != "running":
                self._stir(child, stream)

    def _stir(self, child: Child, stream: Stream) -> None:
        stream.stirred.set()
        self._listener.changed(child)
