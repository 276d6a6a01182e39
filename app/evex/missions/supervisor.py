"""Moves each Child on. It alone begins a Child's turns.

Tools, hooks, the event stream and recovery all do the same thing: they ask for a pass over one Child. A pass holds the
Child's lock, reads how things stand and takes the step of that state, so a repeated or lost trigger changes nothing.
"""

import logging
from collections.abc import Mapping
from dataclasses import dataclass, replace
from uuid import uuid4

from evex.core.errors import EvexError, Unavailable
from evex.core.missions import Child
from evex.core.ports import Provider
from evex.core.wakes import DELETED, SUSPENDED, Ending
from evex.missions.checkouts import ChildCheckouts
from evex.missions.endings import TurnEndings
from evex.missions.queue import MessageQueue, PendingMessage
from evex.missions.rules import states
from evex.missions.rules.briefing import cancel_message
from evex.missions.rules.states import ChildState, OrderKind, Situation, state_of
from evex.missions.sender import Sender
from evex.missions.signed_files import SignedFiles
from evex.missions.starter import Starter
from evex.missions.store import ChildStore
from evex.missions.task_keys import with_mission
from evex.missions.tokens import Tokens
from evex.system.reconciler import Reconciler
from evex.system.signals import Signal

log = logging.getLogger(__name__)


@dataclass(kw_only=True)
class Supervisor:
    files: SignedFiles
    providers: Mapping[str, Provider]
    store: ChildStore
    tokens: Tokens
    orders: MessageQueue
    outbox: MessageQueue
    checkouts: ChildCheckouts
    sender: Sender
    endings: TurnEndings
    starter: Starter

    def __post_init__(self) -> None:
        self.rested: Signal[Child] = Signal()
        self.reconciler: Reconciler[Child] = Reconciler(self._run_pass, self.rested.send)
        self.at_work: dict[str, Child] = {}  # Children whose Provider will tell us when they stop
        self.sender.emptied.connect(self._outbox_emptied)
        self.sender.mailed.connect(self.changed)

    def changed(self, child: Child) -> None:
        self.at_work.pop(child.id, None)
        self.reconciler.request(child.id, child)

    def _outbox_emptied(self, child: Child) -> None:
        if child.id not in self.at_work:
            self.changed(child)

    async def _run_pass(self, child: Child) -> None:
        async with self.files.lock(f"child-{child.id}"):
            orders = await self.orders.pending_under_lock(child.id)
            try:
                admitted = await self.store.get(child.main_id, child.id)
                # A start that was refused may since have been asked for anew, with another Mission.
                if known := with_mission(orders) or admitted:
                    await self._advance(known, orders, is_admitted=admitted is not None)
                else:
                    await self._drop(child, orders)
            except Unavailable:
                self._keep_waiting(orders)
                raise
        if child.has_deputy_as_main and child.id not in self.at_work:
            await self._look_at_deputy(child)

    async def _advance(self, child: Child, orders: list[PendingMessage], *, is_admitted: bool) -> None:
        await self._tell_main_of_answers(child, orders)
        now = Situation(
            orders=frozenset(order.order for order in orders),
            canceled=await self.tokens.is_canceled(child),
            turn_open=await self.store.has_open_turn(child),
        )
        # The turn that a look would find may be the very one that this order began.
        begun = next((order for order in orders if order.tried and _begins_turn(order)), None)
        ending = None
        if state_of(now) in (states.RESUMING, states.ENDED) and not begun:
            now, ending = await self._look(child, now)
        if ending and state_of(now) is states.REPORTING and not now.unsent:
            _noted(child, states.REPORTING)
            now = await self._account_for(child, ending, now)
        match _noted(child, state_of(now)):
            case states.CANCELING:
                await self._cancel(child, orders, is_admitted=is_admitted)
            case states.PREPARING:
                await self.starter.prepare(_first(orders, "checkout"))
            case states.STARTING:
                await self.starter.start(_first(orders, "mission"), after_cancel=now.canceled)
            case states.RESUMING:
                await self.starter.resume(child, orders, begun, ending)
            case states.REPORTING:
                self.sender.look_at(child)
                return self._keep_waiting(orders)
            case _:
                return self._keep_waiting(orders)
        return self.changed(child)

    async def _look(self, child: Child, now: Situation) -> tuple[Situation, Ending | None]:
        self.at_work[child.id] = child  # first, so that a change during the look is not overwritten
        ending = await self.providers[child.provider].observe(child)
        if ending is None:
            if not (now.turn_open or now.canceled):  # a person can begin one too
                await self.store.open_turn(child)
            return replace(now, turn="running"), None
        self.at_work.pop(child.id, None)
        if ending.status == DELETED:  # its Provider has nowhere left to note anything
            ending = replace(ending, settled=not now.turn_open)
        elif ending.settled and now.turn_open and ending.status not in SUSPENDED:
            await self.store.close_turn(child)  # a crash came between the two records
        # Only delivery shows whether a message was a new report, and its evidence must be of this turn.
        unsent = bool(await self.outbox.pending(child.id))
        is_due = not (ending.settled or unsent or now.canceled)
        expects = is_due and await self.endings.expects_children(child, ending)
        seen = replace(now, turn=ending.status, accounted=ending.settled, unsent=unsent, expects_children=expects)
        return seen, ending

    async def _account_for(self, child: Child, ending: Ending, now: Situation) -> Situation:
        if now.canceled:  # and about to be resumed
            await self.endings.close(child, ending)
            return replace(now, accounted=True)
        is_woken = await self.endings.account_for(child, ending)
        return replace(now, accounted=True, unsent=is_woken)

    async def _cancel(self, child: Child, orders: list[PendingMessage], *, is_admitted: bool) -> None:
        cancel = next((order for order in orders if order.order == "cancel"), None)
        await self.tokens.cancel(child)
        for order in orders[: orders.index(cancel)] if cancel else []:
            if order.order == "resume":
                await self.orders.close(order, "dropped")
            elif order.begins_turn:
                await self.orders.update(order.model_copy(update={"begins_turn": False}))
            else:
                self.orders.answer(order.message, "queued")  # the Mission stays, for a resume to start
        if is_admitted:
            notice = cancel.message if cancel else cancel_message(child, uuid4().hex, None)
            await self.providers[child.provider].stop(child, notice)
            await self.checkouts.commit_and_publish(child, f"Unfinished work on {child.task_key}")
        await self.store.close_turn(child)
        if cancel:
            await self._close_cancel(child, cancel)

    async def _close_cancel(self, child: Child, cancel: PendingMessage) -> None:
        if cancel.notice:
            await self.sender.accept(child, cancel.notice)
        await self.orders.close(cancel, "canceled")

    async def _tell_main_of_answers(self, child: Child, orders: list[PendingMessage]) -> None:
        for place, order in enumerate(orders):
            if order.notice and order.order == "resume":
                await self.sender.accept(child, order.notice)
                orders[place] = order.model_copy(update={"notice": None})
                await self.orders.update(orders[place])

    async def _drop(self, child: Child, orders: list[PendingMessage]) -> None:
        """Its start was refused, as its Main has heard, while these were on their way."""
        for order in orders:
            if order.tried or order.is_mail:
                continue  # it has run, so its record is lost, and recovery will admit it again
            if order.order == "cancel":
                await self._close_cancel(child, order)
            else:
                await self.starter.refuse(order, EvexError("START_FAILED", "It never started. Create it again."))

    def _keep_waiting(self, orders: list[PendingMessage]) -> None:
        for order in orders:
            self.orders.answer(order.message, "queued")

    async def _look_at_deputy(self, child: Child) -> None:
        if deputy := await self.store.get(child.root_id, child.main_id):
            self.changed(deputy)


def _noted(child: Child, state: ChildState) -> ChildState:
    log.debug("state", extra={"child_id": child.id, "state": state.name})
    return state


def _begins_turn(order: PendingMessage) -> bool:
    return order.order == "resume" or order.begins_turn


def _first(orders: list[PendingMessage], kind: OrderKind) -> PendingMessage:
    return next(order for order in orders if order.order == kind)
