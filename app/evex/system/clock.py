"""Time-outs that leave out the time for which the machine was asleep.

No clock does that everywhere. On Linux asyncio and uvloop read CLOCK_MONOTONIC, which stops in sleep. On macOS asyncio
reads `mach_absolute_time`, which stops too, but uvloop's libuv reads `mach_continuous_time`, which does not. So time is
counted in short steps, and a step counts for its planned length however late it ends.
"""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

_STEP_SEC = 1.0  # the most that one sleep can cost


@asynccontextmanager
async def awake_timeout(seconds: float | None) -> AsyncIterator[None]:
    """Like `asyncio.timeout`, for work that sleeps when the machine does."""
    loop = asyncio.get_running_loop()
    timer: asyncio.TimerHandle | None = None

    def count_down(left: float) -> None:
        nonlocal timer
        if left > 0:
            timer = loop.call_later(min(left, _STEP_SEC), count_down, left - _STEP_SEC)
        else:
            limit.reschedule(loop.time())

    async with asyncio.timeout(None) as limit:
        try:
            if seconds is not None:
                count_down(seconds)
            yield
        finally:
            if timer:
                timer.cancel()
