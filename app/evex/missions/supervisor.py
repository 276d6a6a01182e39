"""Moves each Child on: starts it, stops it, resumes it, and notices the end of its turns.

Tools, hooks, the event stream and recovery all do the same thing: they ask for a pass over one Child. A pass holds the
Child's lock, reads how things stand and does what is due, so a repeated or lost trigger changes nothing.
"""

import logging
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass

from evex.core.errors import EvexError, Unavailable
from evex.core.messages import Kind
from evex.core.missions import Child
from evex.core.ports import Provider
from evex.core.wakes import FAILED_TO_START, Ending, wake_message
from evex.missions.accounts import Accounts
from evex.missions.authority import Authority
from evex.missions.control import Control
from evex.missions.courier import Courier
from evex.missions.inspector import Inspector
from evex.missions.roster import Roster
from evex.missions.spool import Letter, Spool
from evex.settings import CurrentSettings
from evex.system.workers import Workers
from evex.worktrees import Worktrees

log = logging.getLogger(__name__)


@dataclass(kw_only=True)
class Supervisor:
    settings: CurrentSettings
    control: Control
    providers: Mapping[str, Provider]
    worktrees: Worktrees
    roster: Roster
    authority: Authority
    inspector: Inspector
    courier: Courier
    on_rest: Callable[[Child], None]

    def __post_init__(self) -> None:
        self.orders = Spool(self.control, "orders")
        self.accounts = Accounts(self.providers, self.roster, self.orders, self.courier, self.inspector, self.authority)
        self.workers: Workers[Child] = Workers(self._run_pass, self.on_rest)
        self.at_work: dict[str, Child] = {}  # Children whose Provider will tell us when they stop
        self.courier.emptied = self._outbox_emptied

    def changed(self, child: Child) -> None:
        self.at_work.pop(child.id, None)
        self.workers.kick(child.id, child)

    def _outbox_emptied(self, child: Child) -> None:
        if child.id not in self.at_work:
            self.changed(child)

    async def _run_pass(self, child: Child) -> None:
        async with self.control.lock(f"child-{child.id}"):
            orders = await self.orders.take_up(child.id)
            try:
                # A start that was refused may since have been asked for anew, with another Mission.
                child = orders[0].child if orders else await self.roster.get(child.main_id, child.id) or child
                await self._advance(child, orders)
            except Unavailable:
                for order in orders:
                    self.orders.answer(order.message, "queued")
                raise
        if child.root_id != child.main_id and child.id not in self.at_work:
            await self._look_at_deputy(child)

    async def _advance(self, child: Child, orders: list[Letter]) -> None:
        if cancel := _first(orders, "CANCEL_MISSION"):
            await self._cancel(cancel, orders)
            return self.changed(child)
        mission, resume = _first(orders, "MISSION"), _first(orders, "RESUME_MISSION")
        canceled = await self.authority.is_canceled(child)
        if canceled and not resume:
            self.at_work.pop(child.id, None)
            return None
        if mission:
            if canceled:
                await self.authority.resume(child)
            await self._start(mission)
            return self.changed(child)
        if resume and resume.tried:
            return await self._resume(resume)
        if not await self.roster.get(child.main_id, child.id):
            return None
        if await self._account_for_turn(child, canceled=canceled) and resume:
            return await self._resume(resume)
        for order in orders:
            self.orders.answer(order.message, "queued")
        return None

    async def _account_for_turn(self, child: Child, *, canceled: bool) -> bool:
        """True if the Child's turn is over and its Main has heard all there is to hear of it."""
        self.at_work[child.id] = child  # first, so that a change during the look is not overwritten
        ending = await self.providers[child.provider].observe(child)
        if ending is None:
            return False
        self.at_work.pop(child.id, None)
        # Only delivery shows whether a message was a new report, and its evidence must be of this turn.
        if await self.courier.outbox.letters(child.id):
            self.courier.workers.kick(child.id, child)
            return False
        return canceled or ending.settled or not await self.accounts.settle(child, ending)

    async def _start(self, order: Letter) -> None:
        child, provider = order.child, self.providers[order.child.provider]
        try:
            await self.authority.require_unrevoked(child.root_id, child.main_id)
            # Once admitted it may be at work, and its checkout is no longer ours to verify.
            if not await self.roster.get(child.main_id, child.id):
                await provider.start(child)
                await self.worktrees.restore(child.worktree)
                furnished = await self._furnish(order)
                if not furnished or await self.authority.is_canceled(child):
                    return
                order = furnished
                await self.roster.admit(child)
            if order.tried or not await provider.holds(child.id, order.message):
                await self._send(order)
        except EvexError as error:
            patient = time.time() < order.accepted_at + self.settings().limits.child_start_sec
            if isinstance(error, Unavailable) and patient:
                raise
            if not order.tried:
                await self.roster.dismiss(child)
            await self._refuse(order, error)
        else:
            await self.orders.close(order, "started")

    async def _resume(self, order: Letter) -> None:
        try:
            if outcome := await self._send_resume(order):
                await self.orders.close(order, outcome)
        except Unavailable:
            raise
        except EvexError as error:
            await self._refuse(order, error)
        self.changed(order.child)

    async def _send_resume(self, order: Letter) -> str | None:
        """None if a new cancel came while its dependencies were being installed."""
        child = order.child
        if not order.tried:
            if await self.providers[child.provider].holds(child.id, order.message):
                return "duplicate"
            await self.roster.forget_report(child)
            await self.roster.forget_question(child)
            await self.authority.resume(child)
            if not (furnished := await self._furnish(order)):
                return None
            order = furnished
        await self._send(order)
        return "resumed"

    async def _send(self, order: Letter) -> None:
        if not order.tried:
            await self.orders.mark_tried(order)
        await self.providers[order.child.provider].send(order.child, order.message, again=order.tried)

    async def _furnish(self, order: Letter) -> Letter | None:
        """The order with what the Child has to work with, stored so that a second try says the same."""
        if not (message := await self.inspector.furnish(order.child, order.message)):
            return None
        await self.orders.update(order := order.model_copy(update={"message": message}))
        return order

    async def _refuse(self, order: Letter, error: EvexError) -> None:
        """Tell the Main in the answer to its call if it still waits there, and else with a wake."""
        log.warning("could not start", extra={"child_id": order.child.id, "code": error.code})
        if not self.orders.answer(order.message, error):
            ending = Ending(key=f"start:{order.accepted_at}", status=FAILED_TO_START, error=str(error))
            await self.courier.accept(order.child, wake_message(order.child, ending))
        await self.orders.close(order, "dropped")

    async def _cancel(self, cancel: Letter, orders: list[Letter]) -> None:
        child = cancel.child
        await self.authority.cancel(child)
        for order in orders[: orders.index(cancel)]:
            if order.message.kind == "RESUME_MISSION":
                await self.orders.close(order, "dropped")
            else:
                self.orders.answer(order.message, "queued")  # the Mission stays, for a resume to start
        if await self.roster.get(child.main_id, child.id):
            await self.providers[child.provider].stop(child, cancel.message)
            await self.inspector.secure(child, f"Unfinished work on {child.task_key}")
        await self.orders.close(cancel, "canceled")

    async def _look_at_deputy(self, child: Child) -> None:
        if deputy := await self.roster.get(child.root_id, child.main_id):
            self.changed(deputy)


def _first(orders: list[Letter], kind: Kind) -> Letter | None:
    return next((order for order in orders if order.message.kind == kind), None)
