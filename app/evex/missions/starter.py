"""The supervisor's steps that lead to a turn. Each runs under the Child's lock, and can be repeated after a crash."""

import logging
import time
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager
from dataclasses import dataclass

from evex.core.errors import EvexError, Unavailable
from evex.core.missions import Child
from evex.core.ports import RECIPIENT_MISSING, Provider
from evex.core.wakes import FAILED_TO_START, Ending, wake_message
from evex.missions.checkouts import ChildCheckouts
from evex.missions.endings import TurnEndings
from evex.missions.mains import Mains
from evex.missions.questions import Questions
from evex.missions.queue import MessageQueue, PendingMessage
from evex.missions.refusals import TRIES
from evex.missions.sender import Sender
from evex.missions.store import ChildStore
from evex.missions.tokens import Tokens
from evex.settings import CurrentSettings

log = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True)
class Starter:
    settings: CurrentSettings
    providers: Mapping[str, Provider]
    store: ChildStore
    tokens: Tokens
    mains: Mains
    questions: Questions
    orders: MessageQueue
    checkouts: ChildCheckouts
    sender: Sender
    endings: TurnEndings

    async def prepare(self, mission: PendingMessage) -> None:
        async with self._starting(mission):
            # A deputy's cancel reaches the Children that it has by then, and this is the check for any later one.
            await self.tokens.require_uncanceled(mission.child.main_id)
            await self.orders.update(await self.checkouts.check_out(mission))

    async def start(self, mission: PendingMessage, *, after_cancel: bool) -> None:
        child, provider = mission.child, self.providers[mission.child.provider]
        async with self._starting(mission):
            if after_cancel:
                await self.tokens.resume(child)
            # Once admitted it may be at work, and its checkout is no longer ours to verify.
            if not await self.store.get(child.main_id, child.id):
                await self._require_allowed(child)
                await provider.start(child)
                await self.checkouts.restore(child)
                furnished = await self._furnish(child, mission)
                if furnished is None or await self.tokens.is_canceled(child):
                    return
                mission = furnished
                await self.store.admit(child)
            if mission.tried or not await provider.holds(child.id, mission.message):
                await self._send(child, mission, "started")
            else:
                await self.orders.close(mission, "started")

    async def resume(
        self, child: Child, orders: list[PendingMessage], begun: PendingMessage | None, ending: Ending | None
    ) -> None:
        """Lay a deputy's mail before it, and begin a turn with a resume or else with the last of that mail."""
        mail = [order for order in orders if order.is_mail]
        order = begun or next((order for order in orders if order.order == "resume"), None)
        if order is None and ending and ending.status == "finished":  # one that failed waits for its Main
            order = mail.pop()
        for entry in [] if begun else mail:
            await self._hand_over(child, entry)
        if order is None:
            return
        try:
            if begun:
                await self._send(child, begun, "resumed")
            else:
                await self._begin(child, order, ending)
        except EvexError as error:
            if self._is_worth_a_retry(order, error):
                raise
            if order.is_mail:
                await self._hand_over(child, order)
            if ending:
                await self.endings.close(child, ending)
            await self.store.close_turn(child)
            await self.refuse(order.model_copy(update={"child": child}), error)

    async def refuse(self, order: PendingMessage, error: EvexError) -> None:
        """Tell the Main in the answer to its call if it still waits there, and else with a wake."""
        log.warning("could not start", extra={"child_id": order.child.id, "code": error.code})
        wake = wake_message(
            order.child, Ending(key=f"start:{order.accepted_at}", status=FAILED_TO_START, error=str(error))
        )
        if not self.orders.is_expected(order.message):
            await self.sender.accept(order.child, wake)
            await self.orders.close(order, "dropped")
            return
        # The order goes before the answer does, so that the Main can try again at once.
        was_answered = await self.orders.close(order, error)
        if not was_answered:
            await self.sender.accept(order.child, wake)

    async def _begin(self, child: Child, order: PendingMessage, ending: Ending | None) -> None:
        if not order.tried and await self.providers[child.provider].holds(child.id, order.message):
            await self.orders.close(order, "duplicate")
            return
        await self._require_allowed(child)
        if ending and not ending.settled and child.role == "deputy":  # it was waiting for its Children
            await self.providers[child.provider].settle(child, ending)
        await self.store.forget_report(child)
        if order.is_mail:
            await self.orders.update(order := order.model_copy(update={"begins_turn": True}))
            await self._send(child, order, "resumed")
        elif made_ready := await self._make_ready(child, order):
            await self._send(child, made_ready, "resumed")

    async def _make_ready(self, child: Child, resume: PendingMessage) -> PendingMessage | None:
        """None if a new cancel came while its dependencies were being installed."""
        if await self.questions.is_open(child.id):  # asked after this resume was given, and overtaken by it
            await self.questions.forget(child)
        await self.tokens.resume(child)
        return await self._furnish(child, resume)

    async def _hand_over(self, deputy: Child, entry: PendingMessage) -> None:
        provider = self.providers[deputy.provider]
        try:
            if entry.tried or not await provider.holds(deputy.id, entry.message):
                await self.orders.mark_tried(entry)
                await provider.deliver(deputy.id, entry.message, again=entry.tried)
        except EvexError as error:
            if error.code == RECIPIENT_MISSING:  # its Main hears that it was deleted, and what its Children changed
                await self.orders.close(entry, "dropped")
            elif entry.stands_in_for or self._is_worth_a_retry(entry, error):
                raise
            else:
                await self.orders.put(self.orders.stand_in_for(entry, str(error)))
                await self.orders.set_aside(entry)
        else:
            await self.orders.close(entry, "delivered")

    def _is_worth_a_retry(self, order: PendingMessage, error: EvexError) -> bool:
        return isinstance(error, Unavailable) and self.orders.refusals.count(order.message, error) < TRIES

    async def _require_allowed(self, child: Child) -> None:
        await self.tokens.require_unrevoked(child.root_id, child.main_id)
        await self.mains.require_in_force(child)

    async def _send(self, child: Child, order: PendingMessage, outcome: str) -> None:
        await self.store.open_turn(child)
        if not order.tried:
            await self.orders.mark_tried(order)
        await self.providers[child.provider].send(child, order.message, again=order.tried)
        await self.orders.close(order, outcome)

    async def _furnish(self, child: Child, order: PendingMessage) -> PendingMessage | None:
        """The order with what the Child has to work with, stored so that a second try says the same."""
        message = await self.checkouts.furnish(child, order.message)
        if message is None:
            return None
        await self.orders.update(order := order.model_copy(update={"message": message}))
        return order

    @asynccontextmanager
    async def _starting(self, mission: PendingMessage) -> AsyncIterator[None]:
        """Turns a fault that lasts into the Mission's refusal."""
        try:
            yield
        except EvexError as error:
            is_patient = time.time() < mission.accepted_at + self.settings().limits.child_start_sec
            if isinstance(error, Unavailable) and is_patient:
                raise
            if not mission.tried:
                await self.store.dismiss(mission.child)
            await self.store.close_turn(mission.child)
            await self.refuse(mission, error)
