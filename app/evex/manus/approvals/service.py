"""Single-use approvals that only a person can give, and the cap on what they may add up to."""

import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import groupby, islice
from pathlib import Path
from typing import TypeVar
from uuid import uuid4

from evex.core.consent import Ask, Cost, Verdict
from evex.core.errors import EvexError
from evex.core.model import Json
from evex.inbox.events import Events
from evex.manus.approvals import store, views
from evex.manus.approvals.ledger import Ledger
from evex.manus.rules.approvals import (
    DEFAULT_LIFETIME_SEC,
    PAID,
    Approval,
    Proposal,
    Transition,
    refuse_secrets,
    require_sufficient,
)
from evex.settings.manus import CostCap
from evex.system.database import Connection, Database

T = TypeVar("T")

MAX_OPEN = 200


class Approvals:
    def __init__(
        self,
        database: Database,
        events: Events,
        *,
        state_dir: Path,
        cap: Callable[[], CostCap | None],
        clock: Callable[[], float] = time.time,
    ) -> None:
        self._database = database
        self._events = events
        self._ledger = Ledger(state_dir)
        self._cap = cap
        self._clock = clock

    async def request(
        self,
        proposal: Proposal,
        *,
        project: str,
        by: str,
        reason: str,
        lifetime_sec: float = DEFAULT_LIFETIME_SEC,
    ) -> list[Approval]:
        """File a new request for each of the proposal's categories."""
        return await self._write(lambda db: self._file(db, proposal, project, by, reason, lifetime_sec))

    async def find_or_request(self, proposal: Proposal, *, project: str) -> list[Approval]:
        """The open approvals of exactly this proposal, or else new requests. Nobody is asked for what cannot run."""
        costs = {True: (proposal.cost,), False: (proposal.cost, None)}  # by whether an approval is the one that pays

        def find(db: Connection) -> list[Approval]:
            self._affordable(db, proposal, proposal.cost)
            alike = store.select(db, f"{store.OPEN} AND digest = ?", proposal.scope.payload_sha256)
            fitting = [each for each in alike if each.covers(proposal) and each.cost in costs[each.category == PAID]]
            best = {each.category: each for each in sorted(fitting, key=lambda each: each.state == "approved")}
            if best.keys() >= set(proposal.categories):
                return [best[category] for category in proposal.categories]
            return self._file(db, proposal, project, "evex", "A call needs it.", DEFAULT_LIFETIME_SEC)

        return await self._write(find)

    async def get(self, approval_id: str) -> Approval:
        return await self._write(lambda db: store.one(db, approval_id))

    async def show(self, approval_id: str) -> Json:
        return views.for_person(await self._write(lambda db: store.bundle_of(db, approval_id)))

    async def open(self) -> list[Json]:
        """What waits for a decision or can still be revoked, oldest first, as a person may be shown it."""

        def shown(db: Connection) -> list[Json]:
            bundles = groupby(store.select(db, store.OPEN), key=lambda each: each.bundle)
            return [views.for_person(list(bundle)) for _, bundle in bundles]

        return await self._write(shown)

    async def search(self, filters: Mapping[str, str], *, limit: int, offset: int = 0) -> list[Approval]:
        """Newest first. The filters are state, category, subject and agent."""
        columns = {"state": "state", "category": "json_extract(record, '$.category')"}
        tests = [columns.get(name, f"json_extract(record, '$.scope.{name}')") + " = ?" for name in filters]

        def page(db: Connection) -> list[Approval]:
            found = store.select(db, " AND ".join(tests) or "1", *filters.values(), newest_first=True)
            return list(islice(found, offset, offset + limit))

        return await self._write(page)

    async def decide(self, approval_id: str, verdict: Verdict, *, by: str) -> Json:
        """Record what a person said of this approval and the rest of its bundle. The caller vouches that one did."""

        def decide(db: Connection) -> list[Approval]:
            decided = self._move(db, store.bundle_of(db, approval_id), verdict, by)
            if verdict == "approve":
                self._ledger.seal(db)
            elif not self._ledger.fault(db):
                self._ledger.seal(db)
                self._ledger.add(db, verdict)  # so that an older copy, in which it is still open, is known as one
            return decided

        decided = await self._write(decide)
        await self._write(lambda db: None)  # seals that entry
        return views.for_person(decided)

    async def ask(self, approval_id: str, ask: Ask) -> None:
        """Put a request to the person at the host, if it is still pending."""
        if (shown := await self.show(approval_id))["state"] == "pending":
            verdict = await ask(shown["id"], shown["summary"])
            # It may have been decided elsewhere meanwhile. A no still counts then.
            state = (await self.show(approval_id))["state"]
            if verdict and state == "pending":
                await self.decide(approval_id, verdict, by="host")
            elif verdict == "deny" and state == "approved":
                await self.decide(approval_id, "revoke", by="host")

    async def check(self, approval_ids: Sequence[str], proposal: Proposal) -> None:
        """Raise what `spend` would, and change nothing."""
        await self._write(lambda db: self._checked(db, approval_ids, proposal))

    def spend(self, db: Connection, approval_ids: Sequence[str], proposal: Proposal) -> None:
        """Reserve the approved maximum and use the approvals up, in the caller's transaction."""
        self._expire(db)
        approvals, cents = self._checked(db, approval_ids, proposal)
        payer = next((each for each in approvals if each.category == PAID), approvals[0])
        self._ledger.add(db, "spend", cents=cents, approval_id=payer.id)
        self._move(db, approvals, "consume", "evex")
        if cents:
            self._budget_changed(db)

    async def seal_departure(self) -> None:
        """Await this just before a request goes out. No older copy of the database can then unspend or resend it."""

        def note(db: Connection) -> None:
            self._ledger.seal(db)
            self._ledger.add(db, "send")

        await self._database.write(note)
        await self._database.read(self._ledger.seal)

    async def budget(self) -> Json:
        return await self._write(self._budget)

    async def ledger(self) -> Json:
        """What a repair would keep, and what is wrong, if anything is."""

        def look(db: Connection) -> Json:
            fault = self._ledger.fault(db)
            return {"committed_cents": self._ledger.totals(db).committed_cents, "error": fault and fault.as_json()}

        return await self._write(look)

    async def repair_ledger(self, *, by: str) -> None:
        """Go on from the highest total that is known. Only a person may ask for this."""

        def repair(db: Connection) -> None:
            self._move(db, store.select(db, store.OPEN), "revoke", by)
            self._ledger.add(db, "repair")
            self._budget_changed(db)

        await self._write(repair)
        await self._database.read(self._ledger.reseal)

    async def _write(self, change: Callable[[Connection], T]) -> T:
        """Bring the states up to date first, in a transaction of its own, which a refusal does not take back."""

        def catch_up(db: Connection) -> None:
            self._expire(db)
            if self._ledger.fault(db):
                self._move(db, store.select(db, store.OPEN), "revoke", "evex")  # any of them may have been spent
            elif self._ledger.totals(db).number:
                self._ledger.seal(db)

        await self._database.write(catch_up)
        return await self._database.write(change)

    def _file(
        self, db: Connection, proposal: Proposal, project: str, by: str, reason: str, lifetime_sec: float
    ) -> list[Approval]:
        scope, now = proposal.scope, self._clock()
        refuse_secrets(proposal.envelope.text, scope.subject, scope.action, scope.agent, by, reason)
        self._ledger.seal(db)
        if db.execute(f"SELECT count(*) FROM approvals WHERE {store.OPEN}").fetchone()[0] >= MAX_OPEN:
            raise EvexError("APPROVAL_LIMIT", f"{MAX_OPEN} approvals are open. Have the user run `evex approve`.")
        ids = [str(uuid4()) for _ in proposal.categories]
        filed = [
            Approval(
                id=id,
                bundle=ids[0],
                project=project,
                category=category,
                state="pending",
                scope=scope,
                envelope=proposal.envelope,
                cost=proposal.cost if category == PAID or proposal.cost.amount is not None else None,
                requested_by=by,
                reason=reason,
                expires_at=now + lifetime_sec,
                history=(Transition(type="requested", at=now, actor=by),),
            )
            for id, category in zip(ids, proposal.categories, strict=True)
        ]
        store.save(db, self._events, filed)
        return filed

    def _checked(self, db: Connection, ids: Sequence[str], proposal: Proposal) -> tuple[list[Approval], int]:
        self._ledger.seal(db)
        approvals = [store.one(db, id) for id in ids]
        return approvals, self._affordable(db, proposal, require_sufficient(approvals, proposal))

    def _affordable(self, db: Connection, proposal: Proposal, maximum: Cost) -> int:
        """The cents to reserve."""
        self._ledger.seal(db)
        if not (proposal.charged and (cap := self._cap())):
            return 0
        cents, left = maximum.cents(), cap.max_reserved_cents - self._ledger.totals(db).committed_cents
        if cents > left:
            raise EvexError(
                "CUMULATIVE_BUDGET_EXHAUSTED",
                f"This would reserve {cents} cents, and {max(0, left)} are left under the cap. Use a local agent, "
                "or have the user raise policy.cumulativeRemoteCost.maxReservedCents.",
            )
        return cents

    def _budget(self, db: Connection) -> Json:
        budget: Json = {"enabled": False}
        if cap := self._cap():
            totals = self._ledger.totals(db)
            left = max(0, cap.max_reserved_cents - totals.committed_cents)
            budget = {"enabled": True, **cap.model_dump(), **totals.model_dump(exclude={"number"})}
            budget["remaining_cents"] = left
        return {**budget, "error": fault.as_json()} if (fault := self._ledger.fault(db)) else budget

    def _budget_changed(self, db: Connection) -> None:
        self._events.append(db, project="", subject="budget", kind="BUDGET_CHANGED", data={}, news=False)

    def _expire(self, db: Connection) -> None:
        self._move(db, store.select(db, f"{store.OPEN} AND expires_at <= ?", self._clock()), "expire", "evex")

    def _move(self, db: Connection, approvals: Iterable[Approval], move: str, actor: str) -> list[Approval]:
        moved = [each.after(move, at=self._clock(), actor=actor) for each in approvals]
        store.save(db, self._events, moved)
        return moved
