from collections.abc import Callable
from typing import Generic, TypeVar

T = TypeVar("T")


class Signal(Generic[T]):
    """Tells whoever has connected that something changed. A listener only takes note, and must not block or raise."""

    def __init__(self) -> None:
        self._listeners: list[Callable[[T], object]] = []

    def connect(self, listener: Callable[[T], object]) -> None:
        self._listeners.append(listener)

    def send(self, subject: T) -> None:
        for listener in self._listeners:
            listener(subject)
