"""Tells a fault that passes from a recipient's refusal of one message."""

import time
from collections import Counter

from evex.core.errors import RequestFailed, Unavailable
from evex.core.messages import Message
from evex.system.files import storage_fault

TRIES = 5  # after which a message that is refused no longer holds up those behind it
OUTAGE_SEC = 120  # after which a fault that should have passed is taken seriously


class Refusals:
    def __init__(self) -> None:
        self._counts: Counter[str] = Counter()
        self._failing_since: dict[str, float] = {}

    def count(self, message: Message, error: Exception) -> int:
        """Note a failed try. Returns how often the message has been refused, or 0 if this fault is none of its own."""
        if isinstance(error, RequestFailed):
            passes = time.time() < self._failing_since.setdefault(message.id, time.time()) + OUTAGE_SEC
        else:
            passes = isinstance(error, Unavailable | ConnectionError | TimeoutError) or bool(storage_fault(error))
        if passes:
            return 0
        self._counts[message.id] += 1
        return self._counts[message.id]

    def forget(self, message: Message) -> None:
        del self._counts[message.id]
        self._failing_since.pop(message.id, None)
