"""Accounts for the end of each turn: the Main has heard from the Child, or is woken."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace

from evex.core.missions import Child
from evex.core.ports import Provider, Sighting
from evex.core.wakes import SUSPENDED, Ending, Turn, is_waiting_for_children, owed_wake
from evex.missions.authority import Authority
from evex.missions.courier import Courier
from evex.missions.inspector import Inspector
from evex.missions.roster import Roster
from evex.missions.spool import Letter, Spool


@dataclass
class Accounts:
    providers: Mapping[str, Provider]
    roster: Roster
    orders: Spool
    courier: Courier
    inspector: Inspector
    authority: Authority

    async def settle(self, child: Child, ending: Ending) -> bool:
        """Do what the ending calls for. True if that was to wake the Main."""
        await self.inspector.secure(child, ending.response)
        report = await self.roster.report(child)
        state_at_result = report and report.checkout_state
        turn = Turn(
            reported=report is not None,
            changed_after_result=bool(state_at_result) and state_at_result != await self.inspector.state(child),
            children_at_work=child.role == "deputy" and bool(await self.at_work(child.id)),
        )
        if is_waiting_for_children(ending, turn):
            return False  # left open, and looked at again as each of its Children settles
        provider = self.providers[child.provider]
        if child.role == "deputy" and await provider.observe(child) != ending:
            return False  # its last Child's message has just begun another turn
        if wake := owed_wake(child, ending, turn):
            await self.courier.accept(child, wake)
        await provider.settle(child, ending)
        if ending.status not in SUSPENDED:
            await self.roster.forget_report(child)
        return wake is not None

    async def sightings(self, main_id: str, *, chosen: Callable[[list[Child]], list[Child]] = list) -> list[Sighting]:
        """Each of a Main's Children, oldest first. One is settled once its Main has nothing more to expect of it."""
        # Read in the order in which work moves, so that none slips between two looks.
        orders = [order for order in await self.orders.all_letters() if order.child.main_id == main_id]
        return await self._sight(orders, chosen(await self.roster.children_of(main_id)))

    async def at_work(self, main_id: str) -> list[Child]:
        return [sighting.child for sighting in await self.sightings(main_id) if not sighting.settled]

    async def look_at(self, children: Sequence[Child] | None) -> list[Sighting]:
        """These Children, or those of every Main."""
        if children is None:
            orders = await self.orders.all_letters()
            admitted = [
                one for main_id in await self.roster.main_ids() for one in await self.roster.children_of(main_id)
            ]
        else:
            orders = [order for child in children for order in await self.orders.letters(child.id)]
            admitted = [one for child in children if (one := await self.roster.get(child.main_id, child.id))]
        return await self._sight(orders, admitted)

    async def _sight(self, orders: Sequence[Letter], admitted: Sequence[Child]) -> list[Sighting]:
        seen = {sighting.child.id: sighting for sighting in await self._survey(admitted)}
        for child in (order.child for order in orders):
            sighting = seen.setdefault(child.id, Sighting(child=child, status="queued", settled=False))
            if sighting.status != "running":
                seen[child.id] = replace(sighting, status="queued", settled=False)
        resuming = {order.child.id for order in orders if order.message.kind == "RESUME_MISSION"}
        for child_id in (await self.authority.canceled_ids() - resuming) & seen.keys():
            seen[child_id] = replace(seen[child_id], status="canceled", settled=True)
        for child_id in set(await self.courier.outbox.child_ids()) & seen.keys():
            seen[child_id] = replace(seen[child_id], settled=False)
        return sorted(seen.values(), key=lambda sighting: sighting.child.created_at)

    async def _survey(self, children: Sequence[Child]) -> list[Sighting]:
        return [
            sighting
            for name, provider in self.providers.items()
            if (hosted := [child for child in children if child.provider == name])
            for sighting in await provider.survey(hosted)
        ]
