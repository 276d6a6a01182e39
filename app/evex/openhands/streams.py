"""Follows Children on OpenHands' event stream, one socket each."""

import asyncio
import json
import logging
from collections.abc import Container
from contextlib import AsyncExitStack, suppress
from dataclasses import dataclass, field

from aiohttp import ClientError, ClientWebSocketResponse, WSMsgType

from evex.core.errors import EvexError, Unavailable
from evex.core.missions import Child
from evex.core.model import Json
from evex.core.ports import Listener
from evex.openhands.client import OpenHandsClient
from evex.openhands.log import is_cancel, status_in
from evex.openhands.posts import Posts
from evex.system.metrics import WATCHED
from evex.system.tasks import Background

log = logging.getLogger(__name__)

_RECONNECT_SEC = 1
_MIN_SILENCE_SEC, _MAX_SILENCE_SEC = 2, 30
_WORTH_PARSING = ('"execution_status"', '"ConversationErrorEvent"', "CANCEL_MISSION")  # most frames are tokens


@dataclass
class Stream:
    task: asyncio.Task[None] = field(init=False)
    opened: asyncio.Event = field(default_factory=asyncio.Event)  # or failed to
    notified: asyncio.Event = field(default_factory=asyncio.Event)
    run_asked: bool = False  # and the status does not show it yet
    is_running: bool = False


class Streams:
    def __init__(self, client: OpenHandsClient, posts: Posts, listener: Listener) -> None:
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
            self._notify(child, stream)
        return stream

    def starting(self) -> set[str]:
        """The Children whose run has been asked for, though their status may not show it yet."""
        return {child_id for child_id, stream in self._streams.items() if stream.run_asked}

    def drop(self, child: Child) -> None:
        """A subscriber keeps a conversation in the server's memory."""
        if stream := self._streams.pop(child.id, None):
            stream.task.cancel()

    async def close(self) -> None:
        await self._background.close()

    async def _follow(self, child: Child, stream: Stream, may_block: bool) -> None:
        try:
            await self._listen(child, stream, may_block)
        except Exception as error:  # whatever it was, it may have hidden a change
            if not isinstance(error, OSError | ClientError | EvexError):
                log.warning("could not read an event", extra={"child_id": child.id, "cause": type(error).__name__})
            if stream.opened.is_set():
                self._listener.lost_track()
            stream.opened.set()
            await asyncio.sleep(_RECONNECT_SEC)
        del self._streams[child.id]
        self._notify(child, stream)  # the look that follows opens a new socket, if there is still a turn to follow

    async def _listen(self, child: Child, stream: Stream, may_block: bool) -> None:
        """Returns when the Child has been deleted or stopped, by whichever replica."""
        async with AsyncExitStack() as slow:
            if may_block:
                await asyncio.wait_for(slow.enter_async_context(self._slow_opening), 5)
            async with self._client.socket(f"/sockets/session/{child.id}") as socket:
                await _frame(socket)  # `sync`: from here on nothing is missed
                await slow.aclose()
                stream.opened.set()
                self._notify(child, stream)
                while (event := await self._next_event(socket, child, stream)) is not None and not is_cancel(event):
                    self._note(event, child, stream)

    async def _next_event(self, socket: ClientWebSocketResponse, child: Child, stream: Stream) -> Json | None:
        """None if the conversation is gone. Deleting it pauses a turn that runs, but is otherwise silent."""
        silence_sec = _MIN_SILENCE_SEC
        while True:
            with suppress(TimeoutError):
                async with asyncio.timeout(None if stream.is_running else silence_sec):
                    return _event_in(await _frame(socket))
            if await self._client.conversation(child.id) is None:
                return None
            silence_sec = min(silence_sec * 2, _MAX_SILENCE_SEC)

    def _note(self, event: Json, child: Child, stream: Stream) -> None:
        if event.get("key") == "full_state":
            stream.is_running = event["value"]["execution_status"] == "running"
        elif status := status_in(event):
            is_expected = stream.run_asked and status == "running"
            stream.is_running = status == "running"
            stream.run_asked &= status == "idle"
            if not is_expected:
                self._notify(child, stream)
        elif event.get("kind") == "ConversationErrorEvent":
            stream.run_asked = False
            self._notify(child, stream)

    def _notify(self, child: Child, stream: Stream) -> None:
        stream.notified.set()
        self._listener.changed(child)


async def _frame(socket: ClientWebSocketResponse) -> str:
    frame = await socket.receive()
    if frame.type != WSMsgType.TEXT:
        raise ConnectionError
    return str(frame.data)


def _event_in(frame: str) -> Json:
    return dict(json.loads(frame).get("event", {})) if any(word in frame for word in _WORTH_PARSING) else {}
