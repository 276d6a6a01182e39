"""How Children stand, for whoever only looks."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from evex.core.errors import Unavailable
from evex.core.messages import REPORTS
from evex.core.missions import Child
from evex.core.ports import Provider, Sighting
from evex.core.wakes import DELETED, SUSPENDED
from evex.missions.queue import MessageQueue, PendingMessage
from evex.missions.rules.states import Situation, is_at_rest, status_of
from evex.missions.store import ChildStore
from evex.missions.task_keys import with_mission
from evex.missions.tokens import Tokens

_UNKNOWN = "unknown"  # its Provider cannot be reached


@dataclass(frozen=True, kw_only=True)
class Statuses:
    """Each sighting that it gives has the status of the Child's state, and is settled if that is one of rest."""

    providers: Mapping[str, Provider]
    store: ChildStore
    orders: MessageQueue
    outbox: MessageQueue
    tokens: Tokens

    async def of_main(self, main_id: str, *, newest: int | None = None) -> tuple[list[Sighting], int]:
        """Its Children, oldest first, and how many are left out: those at rest, but for the newest so many."""
        # Read in the order in which work moves, so that none slips between two looks.
        orders = [order for order in await self.orders.all_pending() if order.child.main_id == main_id]
        children = sorted(await self.store.children_of(main_id), key=lambda child: -child.created_at)
        chosen = children
        if newest is not None:
            working = await self.store.ids_with_open_turns()
            busy = {*(order.child.id for order in orders), *working, *await self.outbox.child_ids()}
            chosen = children[:newest] + [child for child in children[newest:] if child.id in busy]
        return await self._sight(orders, chosen, tolerant=True), len(children) - len(chosen)

    async def at_work(self, main_id: str, *, newest: int | None = None) -> list[Child]:
        sightings, _ = await self.of_main(main_id, newest=newest)
        return [sighting.child for sighting in sightings if not sighting.settled]

    async def most_at_work(self) -> int:
        """A bound on all Mains' Children at work, which costs no look at any of them."""
        ordered, working = await self.orders.child_ids(), await self.store.ids_with_open_turns()
        return len({*ordered, *working, *await self.outbox.child_ids()})

    async def of(self, child: Child) -> Sighting | None:
        return next(iter(await self.of_some([child], tolerant=True)), None)

    async def of_some(self, children: Sequence[Child], *, tolerant: bool = False) -> list[Sighting]:
        orders = [order for child in children for order in await self.orders.pending(child.id)]
        admitted = [one for child in children if (one := await self.store.get(child.main_id, child.id))]
        return await self._sight(orders, admitted, tolerant=tolerant)

    async def of_all(self) -> list[Sighting]:
        orders = await self.orders.all_pending()
        admitted = [one for main_id in await self.store.main_ids() for one in await self.store.children_of(main_id)]
        return await self._sight(orders, admitted, tolerant=False)

    async def _sight(
        self, orders: Sequence[PendingMessage], admitted: Sequence[Child], *, tolerant: bool
    ) -> list[Sighting]:
        waiting = defaultdict(list)
        for order in orders:
            waiting[order.child.id].append(order)
        seen = {child.id: _unseen(child, "queued") for child in map(with_mission, waiting.values()) if child}
        seen |= {sighting.child.id: sighting for sighting in await self._survey(admitted, tolerant=tolerant)}
        working = await self.store.ids_with_open_turns()
        canceled = await self.tokens.canceled_ids()
        unsent = {one: await self.outbox.pending(one) for one in seen.keys() & await self.outbox.child_ids()}

        def judged(one: Sighting) -> Sighting:
            # Its Provider may be ahead of our own record, or know of a turn that a person began.
            is_open = one.child.id in working
            now = Situation(
                orders=frozenset(order.order for order in waiting[one.child.id]),
                canceled=one.child.id in canceled,
                turn_open=is_open,
                turn=one.status,
                accounted=one.status in SUSPENDED or not is_open,
                unsent=one.child.id in unsent,
            )
            status = status_of(_as_its_main_sees_it(now, unsent.get(one.child.id, [])))
            if one.status == _UNKNOWN and status == "running":
                status = _UNKNOWN
            return replace(one, status=status, settled=is_at_rest(now))

        return sorted(map(judged, seen.values()), key=lambda sighting: sighting.child.created_at)

    async def _survey(self, children: Sequence[Child], *, tolerant: bool) -> list[Sighting]:
        sightings = []
        for name, provider in self.providers.items():
            hosted = [child for child in children if child.provider == name]
            try:
                found = {one.child.id: one for one in await provider.survey(hosted)} if hosted else {}
            except Unavailable:
                if not tolerant:
                    raise
                found = {child.id: _unseen(child, _UNKNOWN) for child in hosted}
            sightings += [found.get(child.id) or _unseen(child, DELETED) for child in hosted]
        return sightings


def _as_its_main_sees_it(now: Situation, outbox: Sequence[PendingMessage]) -> Situation:
    """A message that is ready waits only for its Main, which may even have read it. That is no work of the Child's."""
    has_reported = any(entry.message.kind in REPORTS for entry in outbox)
    return replace(now, unsent=any(entry.lacks_evidence for entry in outbox), accounted=now.accounted or has_reported)


def _unseen(child: Child, status: str) -> Sighting:
    return Sighting(child=child, status=status, settled=False)
