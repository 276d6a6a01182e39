"""Carries messages up to Mains, once each."""

import asyncio
import time
from collections.abc import Callable, Mapping
from weakref import WeakValueDictionary

from evex.core.errors import EvexError, Unsaved
from evex.core.messages import REPORTS, Message
from evex.core.missions import Child
from evex.core.ports import RECIPIENT_MISSING, Inbox
from evex.missions.control import Control
from evex.missions.inspector import Inspector
from evex.missions.roster import Roster
from evex.missions.spool import Letter, Spool
from evex.system.workers import Workers

_CHILD_PATIENCE_SEC = 0.7  # a Child hears `queued` rather than being held inside its call
_KEPT_FOR_MISSING_SEC = 7 * 86400  # its conversation may only be on a volume that is not mounted yet
_WITH_EVIDENCE = ("RESULT", "RECOVERY_WAKE")


class Courier:
    def __init__(
        self,
        control: Control,
        roster: Roster,
        inspector: Inspector,
        inboxes: Mapping[str, Inbox],
        on_rest: Callable[[Child], None],
    ) -> None:
        self._control = control
        self._roster = roster
        self._inspector = inspector
        self._inboxes = inboxes
        self._posting: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()
        self.outbox = Spool(control, "outbox")
        self.workers: Workers[Child] = Workers(self._empty_outbox, on_rest)
        self.emptied: Callable[[Child], None] = lambda child: None

    async def send(self, child: Child, message: Message) -> str:
        """`delivered`, `queued` or `duplicate`. Whichever it is, the Main will hold the message exactly once."""
        with self.outbox.expecting(message) as outcome:
            return await outcome(_CHILD_PATIENCE_SEC) if await self.accept(child, message) else "duplicate"

    async def accept(self, child: Child, message: Message) -> bool:
        try:
            return await self.outbox.put(Letter(child=child, message=message))
        finally:
            self.workers.kick(child.id, child)

    async def _empty_outbox(self, child: Child) -> None:
        unsaved = None
        async with self._control.lock(f"outbox-{child.id}"):
            for letter in await self.outbox.letters(child.id):
                try:
                    await self._deliver(letter)
                except Unsaved as error:
                    unsaved = error  # the next letter need not wait for this one
                    self.outbox.answer(letter.message, "delivered")
                except EvexError as error:
                    if error.code != RECIPIENT_MISSING or time.time() < letter.accepted_at + _KEPT_FOR_MISSING_SEC:
                        raise
                    await self.outbox.close(letter, "dropped")
        if unsaved:
            raise unsaved
        self.emptied(child)

    async def _deliver(self, letter: Letter) -> None:
        child, inbox = letter.child, self._inboxes[letter.child.inbox]
        if not letter.tried and await inbox.holds(child.main_id, letter.message):
            # Not a report: a turn that only repeats an old key has told its Main nothing, and is owed a wake.
            return await self.outbox.close(letter, "duplicate")
        if letter.message.kind in _WITH_EVIDENCE and "evidence" not in letter.message.fields:
            letter = await self._inspector.with_evidence(letter)
            await self.outbox.update(letter)
        # One post at a time for each Main: several that are blocked would stall its whole server.
        async with self._posting.setdefault(child.main_id, asyncio.Lock()):
            await self.outbox.mark_tried(letter)
            await inbox.deliver(child.main_id, letter.message, again=letter.tried)

        def note_report() -> None:
            if letter.message.kind in REPORTS:
                self._roster.note_report(child, letter.checkout_state)
            if letter.message.kind == "NEEDS_INPUT":
                self._roster.note_question(child)

        return await self.outbox.close(letter, "delivered", first=note_report)
