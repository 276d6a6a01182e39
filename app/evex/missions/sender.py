"""Carries messages up to Mains, once each."""

import logging
import time
from collections.abc import Mapping

from evex.core.errors import EvexError, NotDurableYet
from evex.core.messages import REPORTS, Message
from evex.core.missions import Child
from evex.core.ports import RECIPIENT_MISSING, Inbox
from evex.missions.checkouts import ChildCheckouts
from evex.missions.questions import Questions
from evex.missions.queue import MessageQueue, PendingMessage
from evex.missions.refusals import OUTAGE_SEC, TRIES
from evex.missions.signed_files import SignedFiles
from evex.missions.store import ChildStore
from evex.system.locks import KeyedLocks
from evex.system.reconciler import Reconciler
from evex.system.signals import Signal

log = logging.getLogger(__name__)

_CHILD_PATIENCE_SEC = 0.7  # a Child hears `queued` rather than being held inside its call
_KEPT_FOR_MISSING_SEC = 7 * 86400  # its conversation may only be on a volume that is not mounted yet


class Sender:
    def __init__(
        self,
        *,
        files: SignedFiles,
        store: ChildStore,
        questions: Questions,
        checkouts: ChildCheckouts,
        inboxes: Mapping[str, Inbox],
        outbox: MessageQueue,
        orders: MessageQueue,
    ) -> None:
        self.rested: Signal[Child] = Signal()  # whether or not all went out
        self.emptied: Signal[Child] = Signal()
        self.mailed: Signal[Child] = Signal()  # a deputy has a new message
        self.faults: dict[str, str] = {}  # by Child: why its Main refuses its messages
        self.reconciler: Reconciler[Child] = Reconciler(self._empty_outbox, self.rested.send)
        self._files = files
        self._store = store
        self._questions = questions
        self._checkouts = checkouts
        self._inboxes = inboxes
        self._outbox = outbox
        self._orders = orders
        self._posting = KeyedLocks()

    async def send(self, child: Child, message: Message) -> str:
        """`delivered`, `queued` or `duplicate`. Whichever it is, the Main will hold the message exactly once."""
        with self._outbox.expecting(message) as outcome:
            is_new = await self.accept(child, message)
            return await outcome(_CHILD_PATIENCE_SEC) if is_new else "duplicate"

    async def accept(self, child: Child, message: Message) -> bool:
        return await self._accept(PendingMessage(child=child, message=message))

    def look_at(self, child: Child) -> None:
        self.reconciler.request(child.id, child)

    async def _accept(self, entry: PendingMessage) -> bool:
        try:
            return await self._outbox.put(entry)
        finally:
            self.look_at(entry.child)

    async def _empty_outbox(self, child: Child) -> None:
        left_over: Exception | None = None  # why the pass must be repeated
        async with self._files.lock(f"outbox-{child.id}"):
            for entry in await self._outbox.pending(child.id):
                try:
                    await self._deliver(entry)
                except NotDurableYet as error:
                    left_over = error  # the next message need not wait for this one
                    self._outbox.answer(entry.message, "delivered")
                except Exception as error:
                    await self._step_over(entry, error)
                    left_over = error
        if left_over:
            raise left_over
        self.faults.pop(child.id, None)
        self.emptied.send(child)

    async def _step_over(self, entry: PendingMessage, error: Exception) -> None:
        """Let later messages pass one that was refused, or raise the error if they should wait behind it."""
        child, message = entry.child, entry.message
        cause = str(error) if isinstance(error, EvexError) else f"{type(error).__name__}; EVEX's log has the cause."
        refusals = self._outbox.refusals.count(message, error)
        if not refusals:
            if time.time() > entry.accepted_at + OUTAGE_SEC:
                self.faults[child.id] = cause
            raise error
        if isinstance(error, EvexError) and error.code == RECIPIENT_MISSING:
            if time.time() < entry.accepted_at + _KEPT_FOR_MISSING_SEC:
                self.faults[child.id] = cause
                raise error
            await self._outbox.close(entry, "dropped")
            return
        if refusals < TRIES:
            raise error
        self.faults[child.id] = cause
        if refusals == TRIES and not entry.stands_in_for:
            log.error("message refused", extra={"message_id": message.id, "child_id": child.id}, exc_info=error)
            # If this short one gets through, the fault is the message's and not the Main's.
            await self._accept(self._outbox.stand_in_for(entry, cause))

    async def _deliver(self, entry: PendingMessage) -> None:
        child, refused = entry.child, None
        if entry.stands_in_for:
            waiting = await self._outbox.pending(child.id)
            refused = next((other for other in waiting if other.message.id == entry.stands_in_for), None)
            if refused is None:
                await self._outbox.close(entry, "dropped")
                return
        if not entry.tried and await self._has_arrived(entry):
            # Not a report: a turn that only repeats an old key has told its Main nothing, and is owed a wake.
            await self._outbox.close(entry, "duplicate")
            return
        if entry.lacks_evidence:
            entry = await self._checkouts.with_evidence(entry)
            await self._outbox.update(entry)
        if entry.message.kind == "NEEDS_INPUT" and not entry.tried:
            await self._questions.ask(child, entry.message)  # before anyone can answer it
        await self._post(entry)
        if refused:
            await self._try_a_last_time(refused)

        def note_report() -> None:
            if entry.message.kind in REPORTS:
                self._store.note_report(child, entry.checkout_state)

        await self._outbox.close(entry, "delivered", first=note_report)

    async def _try_a_last_time(self, refused: PendingMessage) -> None:
        """Its stand-in got through, but the Main may only have come back between the two."""
        try:
            await self._deliver(refused)
        except Exception as error:
            if not self._outbox.refusals.count(refused.message, error):
                raise
            await self._outbox.set_aside(refused)

    async def _has_arrived(self, entry: PendingMessage) -> bool:
        child = entry.child
        mail = await self._orders.pending(child.main_id) if child.has_deputy_as_main else []
        if any(other.message.id == entry.message.id for other in mail):
            return True
        return await self._inboxes[child.inbox].holds(child.main_id, entry.message)

    async def _post(self, entry: PendingMessage) -> None:
        child = entry.child
        if not child.has_deputy_as_main:
            # One post at a time for each Main: several that are blocked would stall its whole server.
            async with self._posting[child.main_id]:
                await self._outbox.mark_tried(entry)
                await self._inboxes[child.inbox].deliver(child.main_id, entry.message, again=entry.tried)
        elif deputy := await self._store.get(child.root_id, child.main_id):
            # It begins a turn, so it waits with the deputy's orders until the turn before is accounted for.
            await self._outbox.mark_tried(entry)
            await self._orders.put(PendingMessage(child=deputy, message=entry.message))
            self.mailed.send(deputy)
        else:
            raise EvexError(RECIPIENT_MISSING, f"There is no deputy {child.main_id}.")
