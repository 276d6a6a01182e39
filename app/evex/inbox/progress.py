"""What agents are doing right now, for callers who are waiting. None of it is stored."""

import asyncio
from collections.abc import Awaitable, Callable, Collection, Container, Iterator
from contextlib import contextmanager, suppress


class Progress:
    def __init__(self) -> None:
        self._watchers: dict[asyncio.Queue[str], Container[str]] = {}

    def publish(self, about: Collection[str], line: str) -> None:
        for lines, subjects in self._watchers.items():
            if any(subject in subjects for subject in about):
                with suppress(asyncio.QueueFull):  # a slow caller holds up nobody
                    lines.put_nowait(line)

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
