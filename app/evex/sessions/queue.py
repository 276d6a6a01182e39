"""Decides which turns may run now."""

import asyncio
import os
from collections.abc import Callable
from dataclasses import dataclass, field

from evex.sessions.records import Turn


@dataclass(frozen=True, eq=False)
class Ticket:
    session_id: str
    writes_in: str | None  # ends in a separator, so that a prefix is a parent
    is_owned: bool
    admitted: asyncio.Event = field(default_factory=asyncio.Event)

    def clashes_with(self, other: "Ticket") -> bool:
        mine, theirs = self.writes_in, other.writes_in
        overlap = bool(mine and theirs and (mine.startswith(theirs) or theirs.startswith(mine)))
        return overlap or self.session_id == other.session_id


class Queue:
    """First come, first served, except that a turn which must wait for its session or directory holds up no other."""

    def __init__(self, limit: Callable[[], int]) -> None:
        self._limit = limit
        self._tickets: list[Ticket] = []

    @property
    def waiting(self) -> int:
        return sum(not ticket.admitted.is_set() for ticket in self._tickets)

    @property
    def waiting_for_hosts(self) -> int:
        return sum(not (ticket.is_owned or ticket.admitted.is_set()) for ticket in self._tickets)

    def join(self, turn: Turn) -> Ticket:
        writes_in = None if turn.sandbox == "read-only" else os.path.join(turn.cwd, "")
        ticket = Ticket(turn.session_id, writes_in, is_owned=turn.owner is not None)
        self._tickets.append(ticket)
        self._admit()
        return ticket

    def leave(self, ticket: Ticket) -> None:
        self._tickets.remove(ticket)
        self._admit()

    def _admit(self) -> None:
        free = self._limit() - (len(self._tickets) - self.waiting)
        for place, ticket in enumerate(self._tickets):
            if free <= 0:
                break
            if not (ticket.admitted.is_set() or any(map(ticket.clashes_with, self._tickets[:place]))):
                ticket.admitted.set()
                free -= 1
