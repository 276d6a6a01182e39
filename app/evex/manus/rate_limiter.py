"""Keeps all tasks together inside Manus's rate limits."""

import asyncio
import time
from collections import deque
from collections.abc import Awaitable, Callable

WINDOW_SEC = 61  # a minute, and the time by which one request may overtake another
LONGEST_PAUSE_SEC = 60
LONGEST_RETRY_AFTER_SEC = 3600

PER_MINUTE = {
    "task.create": 10,
    "task.sendMessage": 10,
    "task.confirmAction": 40,
    "task.stop": 40,
    "task.detail": 100,
    "task.list": 100,
    "task.listMessages": 100,
}


class RateLimiter:
    """Of one endpoint. Callers are served in the order in which they came."""

    def __init__(
        self,
        per_minute: int,
        clock: Callable[[], float] = time.monotonic,
        sleep: Callable[[float], Awaitable[object]] = asyncio.sleep,
    ) -> None:
        self._clock = clock
        self._sleep = sleep
        self._sent: deque[float] = deque(maxlen=per_minute)
        self._line = asyncio.Lock()
        self._held_until = 0.0
        self._pause = 0.0

    async def slot(self) -> None:
        async with self._line:
            free_at = self._sent[0] + WINDOW_SEC if len(self._sent) == self._sent.maxlen else 0
            while (seconds := max(free_at, self._held_until) - self._clock()) > 0:
                await self._sleep(seconds)
            self._sent.append(self._clock())

    def back_off(self, first_sec: float, retry_after: float = 0) -> None:
        self._pause = min(LONGEST_PAUSE_SEC, self._pause * 2 or first_sec)
        seconds = max(self._pause, min(retry_after, LONGEST_RETRY_AFTER_SEC))
        self._held_until = max(self._held_until, self._clock() + seconds)

    def recover(self) -> None:
        self._pause = 0
