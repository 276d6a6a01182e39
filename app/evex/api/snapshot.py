"""How everything stands, for the dashboard, `evex status` and `get_creator_status`. It is rebuilt only on a change."""

import asyncio
import time
from contextlib import suppress
from dataclasses import asdict, dataclass, field

from evex.core.errors import EvexError
from evex.core.missions import Child
from evex.core.model import Json
from evex.core.ports import Sighting
from evex.inbox.events import Events
from evex.manus.approvals.service import Approvals
from evex.missions.service import Missions
from evex.turns.records import Session
from evex.turns.service import Turns
from evex.workboards.rules.states import BoardStatus
from evex.workboards.service import Workboards

SESSIONS_SHOWN = 20
_BOARDS_SHOWN = 50
_PEER_LOOK_SEC = 2


@dataclass(frozen=True, kw_only=True)
class Snapshot:
    children: list[Json] = field(default_factory=list)
    sessions: list[Json] = field(default_factory=list)
    workboards: list[Json] = field(default_factory=list)
    approvals: list[Json] = field(default_factory=list)
    budget: Json | None = None
    fault: Json | None = None  # why some of it may be out of date


@dataclass(frozen=True, kw_only=True)
class LocalWork:
    """What there is to show, besides Children, while the local path is on."""

    events: Events
    turns: Turns
    boards: Workboards
    approvals: Approvals


class SnapshotCache:
    def __init__(self, missions: Missions, local: LocalWork | None) -> None:
        self._missions = missions
        self._local = local
        self._snapshot = Snapshot()
        self._changes: list[asyncio.Event] = []  # the snapshot holds until one of these is set
        self._built_at = 0.0
        self._child_changed = asyncio.Event()
        self._peers_mark: int | None = None
        self._building = asyncio.Lock()
        missions.changed.connect(self._note)

    async def current(self) -> Snapshot:
        async with self._building:
            await self._notice_peers()
            # Faults pass, and approvals expire, without any event.
            aged = time.monotonic() > self._built_at + _PEER_LOOK_SEC and (
                self._snapshot.fault or self._snapshot.approvals
            )
            if aged or not self._changes or any(change.is_set() for change in self._changes):
                local = self._local
                changes = [self._child_changed, *([local.events.next_change()] if local else [])]
                self._snapshot = await self._build()
                self._changes, self._built_at = changes, time.monotonic()
            return self._snapshot

    async def wait_for_change(self) -> None:
        """Returns every few seconds in any case, since another replica's work raises no event here."""
        waits = [asyncio.create_task(change.wait()) for change in self._changes]
        try:
            await asyncio.wait(waits, timeout=_PEER_LOOK_SEC, return_when=asyncio.FIRST_COMPLETED)
        finally:
            for wait in waits:
                wait.cancel()

    async def sessions(self, *, limit: int, offset: int = 0) -> list[Json]:
        if not (local := self._local):
            return []
        # Those of Children and workboards are reached from their own pages.
        sessions = await local.turns.store.sessions(limit=limit, offset=offset, of_hosts=True)
        return [await self._session_row(session) for session in sessions]

    def _note(self, child: Child | None) -> None:
        self._child_changed.set()
        self._child_changed = asyncio.Event()

    async def _notice_peers(self) -> None:
        mark = await asyncio.to_thread(self._missions.files.shared_activity)
        if mark != self._peers_mark and time.monotonic() > self._built_at + _PEER_LOOK_SEC / 2:
            self._peers_mark = mark
            self._missions.overview.forget()
            self._note(None)

    async def _build(self) -> Snapshot:
        overview, local, fault = self._missions.overview, self._local, None
        for sighting in overview.sightings.values():
            if sighting.status == "queued":  # nothing tells of the moment at which a turn gets its slot
                overview.forget(sighting.child)
        try:
            await overview.refresh()
        except EvexError as error:
            fault = error.as_json()
        children = sorted(overview.sightings.values(), key=lambda one: -one.child.created_at)
        return Snapshot(
            children=[self._child_row(one) for one in children],
            sessions=await self.sessions(limit=SESSIONS_SHOWN),
            workboards=await self._boards(),
            approvals=await local.approvals.open() if local else [],
            budget=await local.approvals.budget() if local and local.turns.agents.has_remote else None,
            fault=fault,
        )

    def _child_row(self, sighting: Sighting) -> Json:
        child, concern = sighting.child, self._missions.overview.concern(sighting)
        return {
            "id": child.id,
            "main_id": child.main_id,
            "root_id": child.root_id,
            "task_key": child.task_key,
            "role": child.role,
            "agent": child.agent,
            "repository": child.worktree.repository,
            "branch": child.worktree.branch,
            "status": sighting.status,
            "settled": sighting.settled,
            "created_at": child.created_at,
            "updated_at": sighting.updated_at or child.created_at,
            "usage": sighting.usage,
            "concern": concern and asdict(concern),
        }

    async def _session_row(self, session: Session) -> Json:
        assert self._local
        latest = await self._local.turns.store.turn(session.id, session.turns - 1)
        facts = {"status": latest.status, "error": latest.error, "usage": latest.usage or {}}
        return {**session.as_json(), **facts, "id": session.id, "updated_at": session.updated_at}

    async def _boards(self) -> list[Json]:
        if not (local := self._local):
            return []
        # An open board is shown however many newer ones there are.
        statuses: tuple[BoardStatus | None, ...] = (None, "active", "paused")
        listed = [each for status in statuses for each in await local.boards.summaries(status, limit=_BOARDS_SHOWN)]
        boards = []
        for summary in {each["workboard_id"]: each for each in listed}.values():
            decisions = []
            if (summary["status"], summary["activity"]) in (("active", "needs_decision"), ("active", "working")):
                with suppress(EvexError):  # a damaged board says so on its own page
                    decisions = [one._asdict() for one in (await local.boards.get(summary["workboard_id"])).decisions()]
            boards.append({**summary, "id": summary["workboard_id"], "decisions": decisions})
        return boards
