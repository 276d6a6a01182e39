import asyncio
from collections.abc import AsyncIterator
from contextlib import ExitStack, asynccontextmanager


class ConcurrencyLimit:
    """Lets a few in at a time. One that stays long is waiting rather than working, and gives up its place."""

    def __init__(self, places: int, *, long_sec: float) -> None:
        self._places = asyncio.Semaphore(places)
        self._long_sec = long_sec

    @asynccontextmanager
    async def passage(self) -> AsyncIterator[None]:
        await self._places.acquire()
        with ExitStack() as place:
            place.callback(self._places.release)
            place.callback(asyncio.get_running_loop().call_later(self._long_sec, place.close).cancel)
            yield
