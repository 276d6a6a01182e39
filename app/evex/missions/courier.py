"""Carries messages up to Mains, once each."""

import asyncio
import logging
import time
from collections import Counter
from collections.abc import Mapping
from weakref import WeakValueDictionary

from evex.core.errors import EvexError, Unavailable, Unsaved
from evex.core.messages import REPORTS, Message
from evex.core.missions import Child
from evex.core.ports import RECIPIENT_MISSING, Inbox
from evex.missions.control import Control
from evex.missions.inspector import Inspector
from evex.missions.questions import Questions
from evex.missions.roster import Roster
from evex.missions.spool import Letter, Spool
from evex.system.files import storage_fault
from evex.system.signals import Signal
from evex.system.workers import Workers

log = logging.getLogger(__name__)

_CHILD_PATIENCE_SEC = 0.7  # a Child hears `queued` rather than being held inside its call
_KEPT_FOR_MISSING_SEC = 7 * 86400  # its conversation may only be on a volume that is not mounted yet
_TRIES_IN_TURN = 5  # after which a message that is refused no longer holds up those behind it
_PASSING = (Unavailable, ConnectionError, TimeoutError)
_WITH_EVIDENCE = ("RESULT", "RECOVERY_WAKE")


class Courier:
    def __init__(
        self,
        *,
        control: Control,
        roster: Roster,
        questions: Questions,
        inspector: Inspector,
        inboxes: Mapping[str, Inbox],
        outbox: Spool,
        orders: Spool,
    ) -> None:
        self.rested: Signal[Child] = Signal()  # whether or not all went out
        self.emptied: Signal[Child] = Signal()
        self.mailed: Signal[Child] = Signal()  # a deputy has a new message
        self.faults: dict[str, str] = {}  # by Child: why its Main refuses its messages
        self.workers: Workers[Child] = Workers(self._empty_outbox, self.rested.send)
        self._control = control
        self._roster = roster
        self._questions = questions
        self._inspector = inspector
        self._inboxes = inboxes
        self._outbox = outbox
        self._orders = orders
        self._posting: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()
        self._refusals: Counter[str] = Counter()  # by message

    async def send(self, child: Child, message: Message) -> str:
        """`delivered`, `queued` or `duplicate`. Whichever it is, the Main will hold the message exactly once."""
        with self._outbox.expecting(message) as outcome:
            is_new = await self.accept(child, message)
            return await outcome(_CHILD_PATIENCE_SEC) if is_new else "duplicate"

    async def accept(self, child: Child, message: Message) -> bool:
        return await self._accept(Letter(child=child, message=message))

    def look_at(self, child: Child) -> None:
        self.workers.kick(child.id, child)

    async def _accept(self, letter: Letter) -> bool:
        try:
            return await self._outbox.put(letter)
        finally:
            self.look_at(letter.child)

    async def _empty_outbox(self, child: Child) -> None:
        left_over: Exception | None = None  # why the pass must be repeated
        async with self._control.lock(f"outbox-{child.id}"):
            for letter in await self._outbox.letters(child.id):
                try:
                    await self._deliver(letter)
                except Unsaved as error:
                    left_over = error  # the next letter need not wait for this one
                    self._outbox.answer(letter.message, "delivered")
                except _PASSING:
                    raise
                except Exception as error:
                    await self._step_over(letter, error)
                    left_over = error
                else:
                    del self._refusals[letter.message.id]
        if left_over:
            raise left_over
        self.faults.pop(child.id, None)
        self.emptied.send(child)

    async def _step_over(self, letter: Letter, error: Exception) -> None:
        """Let later letters pass one that was refused, or raise the error if they should wait behind it."""
        child, message = letter.child, letter.message
        if passing := storage_fault(error):
            raise passing
        if isinstance(error, EvexError) and error.code == RECIPIENT_MISSING:
            if time.time() < letter.accepted_at + _KEPT_FOR_MISSING_SEC:
                self.faults[child.id] = str(error)
                raise error
            await self._outbox.close(letter, "dropped")
            return
        self._refusals[message.id] += 1
        if self._refusals[message.id] < _TRIES_IN_TURN:
            raise error
        cause = str(error) if isinstance(error, EvexError) else "EVEX failed unexpectedly; its log has the cause."
        self.faults[child.id] = cause
        if self._refusals[message.id] == _TRIES_IN_TURN and not letter.stands_in_for:
            log.error("message refused", extra={"message_id": message.id, "child_id": child.id}, exc_info=error)
            # If this short one gets through, the fault is the message's and not the Main's.
            await self._accept(self._outbox.stand_in_for(letter, cause))

    async def _deliver(self, letter: Letter) -> None:
        child, refused = letter.child, None
        if letter.stands_in_for:
            waiting = await self._outbox.letters(child.id)
            refused = next((other for other in waiting if other.message.id == letter.stands_in_for), None)
            if refused is None:
                await self._outbox.close(letter, "dropped")
                return
        if not letter.tried and await self._has_arrived(letter):
            # Not a report: a turn that only repeats an old key has told its Main nothing, and is owed a wake.
            await self._outbox.close(letter, "duplicate")
            return
        if letter.message.kind in _WITH_EVIDENCE and not (refused or "evidence" in letter.message.fields):
            letter = await self._inspector.with_evidence(letter)
            await self._outbox.update(letter)
        if letter.message.kind == "NEEDS_INPUT" and not letter.tried:
            await self._questions.ask(child, letter.message)  # before anyone can answer it
        await self._post(letter)
        if refused:
            await self._try_a_last_time(refused)

        def note_report() -> None:
            if letter.message.kind in REPORTS:
                self._roster.note_report(child, letter.checkout_state)

        await self._outbox.close(letter, "delivered", first=note_report)

    async def _try_a_last_time(self, refused: Letter) -> None:
        """Its stand-in got through, but the Main may only have come back between the two."""
        try:
            await self._deliver(refused)
        except _PASSING:
            raise
        except Exception:
            await self._outbox.set_aside(refused)
        del self._refusals[refused.message.id]

    async def _has_arrived(self, letter: Letter) -> bool:
        child = letter.child
        mail = await self._orders.letters(child.main_id) if child.has_deputy_as_main else []
        if any(other.message.id == letter.message.id for other in mail):
            return True
        return await self._inboxes[child.inbox].holds(child.main_id, letter.message)

    async def _post(self, letter: Letter) -> None:
        child = letter.child
        if not child.has_deputy_as_main:
            # One post at a time for each Main: several that are blocked would stall its whole server.
            async with self._posting.setdefault(child.main_id, asyncio.Lock()):
                await self._outbox.mark_tried(letter)
                await self._inboxes[child.inbox].deliver(child.main_id, letter.message, again=letter.tried)
        elif deputy := await self._roster.get(child.root_id, child.main_id):
            # It begins a turn, so it waits with the deputy's orders until the turn before is accounted for.
            await self._outbox.mark_tried(letter)
            await self._orders.put(Letter(child=deputy, message=letter.message))
            self.mailed.send(deputy)
        else:
            raise EvexError(RECIPIENT_MISSING, f"There is no deputy {child.main_id}.")
