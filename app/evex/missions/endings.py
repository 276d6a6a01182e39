"""Accounts for the end of each turn: the Main has heard from the Child, or is woken."""

from collections.abc import Mapping
from dataclasses import dataclass

from evex.core.missions import Child
from evex.core.ports import Provider
from evex.core.wakes import SUSPENDED, Ending, owed_wake
from evex.missions.checkouts import ChildCheckouts
from evex.missions.queue import MessageQueue
from evex.missions.sender import Sender
from evex.missions.statuses import Statuses
from evex.missions.store import ChildStore


@dataclass(frozen=True, kw_only=True)
class TurnEndings:
    providers: Mapping[str, Provider]
    store: ChildStore
    orders: MessageQueue
    sender: Sender
    checkouts: ChildCheckouts
    statuses: Statuses

    async def expects_children(self, child: Child, ending: Ending) -> bool:
        """Whether it is a deputy that has only ended its turn to hear from its Children."""
        if child.role != "deputy" or ending.status != "finished" or await self.store.report(child):
            return False
        if await self.statuses.at_work(child.id):
            return True
        # Read last, since a Child's message is here by the time that the Child is at rest.
        return any(order.is_mail for order in await self.orders.pending(child.id))

    async def account_for(self, child: Child, ending: Ending) -> bool:
        """Commit its work, and wake its Main if that is owed. Returns whether it was."""
        report = await self.store.report(child)
        if report or ending.status == "canceled":  # else a wake is certain, and gathering its evidence commits
            await self.checkouts.commit_and_publish(child, ending.response)
        state_at_result = report.checkout_state if report else None
        changed = state_at_result is not None and state_at_result != await self.checkouts.state(child)
        wake = owed_wake(child, ending, reported=report is not None, changed_after_result=changed)
        if wake:
            await self.sender.accept(child, wake)
        if wake and ending.status not in SUSPENDED:
            await self.store.close_turn(child)  # at once, so that a Main which has the wake sees the turn as over
        await self.close(child, ending)
        return wake is not None

    async def close(self, child: Child, ending: Ending) -> None:
        """Its Main is owed nothing more for this ending."""
        await self.providers[child.provider].settle(child, ending)
        if ending.status not in SUSPENDED:
            await self.store.close_turn(child)
