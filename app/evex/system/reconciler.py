import asyncio
import logging
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Generic, TypeVar

from evex.core.errors import EvexError, NotDurableYet
from evex.system.tasks import Background

log = logging.getLogger(__name__)
T = TypeVar("T")

_MIN_DELAY_SEC, _MAX_DELAY_SEC = 0.05, 30


class Reconciler(Generic[T]):
    """Runs one pass at a time for each key, until a pass succeeds and nothing new was asked for meanwhile.

    A pass looks at how things stand and does what is due, so any number of requests fold into one more pass.
    """

    def __init__(
        self, run_pass: Callable[[T], Awaitable[None]], on_idle: Callable[[T], None] = lambda subject: None
    ) -> None:
        self.subjects: dict[str, T] = {}  # those with a pass under way or due
        self._run_pass = run_pass
        self._on_idle = on_idle
        self._asked: dict[str, asyncio.Event] = {}
        self._background = Background()
        self._closed = False

    def request(self, key: str, subject: T) -> None:
        if self._closed:
            return
        if key not in self._asked:
            self._asked[key], self.subjects[key] = asyncio.Event(), subject
            self._background.start(self._work(key, subject))
        self._asked[key].set()

    async def close(self, grace_sec: float = 0) -> None:
        self._closed = True
        await self._background.close(grace_sec)

    async def _work(self, key: str, subject: T) -> None:
        asked, waited = self._asked[key], 0.0
        try:
            while asked.is_set():
                asked.clear()
                if await self._succeeds(key, subject, first_try=not waited):
                    waited = 0
                elif not self._closed:
                    self._on_idle(subject)
                    # The delay grows with the outage, so recovery never takes long compared with the outage itself.
                    began = time.monotonic()
                    with suppress(TimeoutError):
                        await asyncio.wait_for(asked.wait(), min(max(waited / 4, _MIN_DELAY_SEC), _MAX_DELAY_SEC))
                    waited += time.monotonic() - began
                    asked.set()
        finally:
            del self._asked[key], self.subjects[key]
            self._on_idle(subject)

    async def _succeeds(self, key: str, subject: T, *, first_try: bool) -> bool:
        level = logging.WARNING if first_try else logging.DEBUG
        try:
            await self._run_pass(subject)
        except NotDurableYet:
            pass  # routine
        except EvexError as error:
            log.log(level, "will try again", extra={"key": key, "code": error.code})
        except Exception:
            log.log(level, "failed, and will try again", extra={"key": key}, exc_info=True)
        else:
            return True
        return False
