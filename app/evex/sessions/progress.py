"""What agents are doing right now, for callers who are waiting. None of it is stored."""

import asyncio
from collections.abc import Awaitable, Callable, Container, Iterator
from contextlib import contextmanager, suppress

from evex.sessions.records import Turn


class Progress:
    def __init__(self) -> None:
        self._watchers: dict[asyncio.Queue[str], Container[str]] = {}

    def publish(self, turn: Turn, activity: str) -> None:
        for lines, subjects in self._watchers.items():
            if turn.session_id in subjects or (turn.owner and turn.owner in subjects):
                with suppress(asyncio.QueueFull):  # a slow caller holds up nobody
                    lines.put_nowait(f"{turn.agent}: {activity}")

    @contextmanager
    def relayed(self, subjects: Container[str], send: Callable[[str], Awaitable[None]]) -> Iterator[None]:
        """Inside the block, send the progress of these sessions, and of the sessions that these subjects own."""
        lines: asyncio.Queue[str] = asyncio.Queue(32)

        async def relay() -> None:
            with suppress(Exception):  # the caller has gone, which its call will find out for itself
                while True:
                    await send(await lines.get())

        self._watchers[lines] = subjects
        task = asyncio.create_task(relay())
        try:
            yield
        finally:
            del self._watchers[lines]
            task.cancel()
