"""What the overview and the event stream show: one picture, shared by every viewer and redrawn only after a change."""

import asyncio
import time
from contextlib import suppress
from dataclasses import asdict, dataclass, field

from evex.core.errors import EvexError
from evex.core.missions import Child
from evex.core.model import Json
from evex.core.ports import Sighting
from evex.service import Service
from evex.sessions.records import Session

SESSIONS_SHOWN = 20
_BOARDS_SHOWN = 50
_PEER_LOOK_SEC = 2


@dataclass(frozen=True, kw_only=True)
class Picture:
    children: list[Json] = field(default_factory=list)
    sessions: list[Json] = field(default_factory=list)
    workboards: list[Json] = field(default_factory=list)
    approvals: list[Json] = field(default_factory=list)
    budget: Json | None = None
    fault: Json | None = None  # why some of it may be out of date


class State:
    def __init__(self, service: Service) -> None:
        self._service = service
        self._picture = Picture()
        self._drawn_before: list[asyncio.Event] = []  # the picture holds until one of these is set
        self._drawn_at = 0.0
        self._child_changed = asyncio.Event()
        self._peers_mark: int | None = None
        self._drawing = asyncio.Lock()
        service.missions.changed.connect(self._note)

    async def picture(self) -> Picture:
        async with self._drawing:
            await self._notice_peers()
            # Faults pass, and approvals expire, without any event.
            aged = time.monotonic() > self._drawn_at + _PEER_LOOK_SEC and (
                self._picture.fault or self._picture.approvals
            )
            if aged or not self._drawn_before or any(change.is_set() for change in self._drawn_before):
                local = self._service.local
                changes = [self._child_changed, *([local.events.next_change()] if local else [])]
                self._picture = await self._draw()
                self._drawn_before, self._drawn_at = changes, time.monotonic()
            return self._picture

    async def wait_for_change(self) -> None:
        """Returns every few seconds in any case, since another replica's work raises no event here."""
        waits = [asyncio.create_task(change.wait()) for change in self._drawn_before]
        try:
            await asyncio.wait(waits, timeout=_PEER_LOOK_SEC, return_when=asyncio.FIRST_COMPLETED)
        finally:
            for wait in waits:
                wait.cancel()

    async def sessions(self, *, limit: int, offset: int = 0) -> list[Json]:
        if not (local := self._service.local):
            return []
        # Those of Children and workboards are reached from their own pages.
        sessions = await local.sessions.store.sessions(limit=limit, offset=offset, of_hosts=True)
        return [await self._session_row(session) for session in sessions]

    def _note(self, child: Child | None) -> None:
        self._child_changed.set()
        self._child_changed = asyncio.Event()

    async def _notice_peers(self) -> None:
        mark = await asyncio.to_thread(self._service.control.shared_activity)
        if mark != self._peers_mark and time.monotonic() > self._drawn_at + _PEER_LOOK_SEC / 2:
            self._peers_mark = mark
            self._service.missions.overview.forget()
            self._note(None)

    async def _draw(self) -> Picture:
        overview, local, fault = self._service.missions.overview, self._service.local, None
        for sighting in overview.sightings.values():
            if sighting.status == "queued":  # nothing tells of the moment at which a turn gets its slot
                overview.forget(sighting.child)
        try:
            await overview.refresh()
        except EvexError as error:
            fault = error.as_json()
        children = sorted(overview.sightings.values(), key=lambda one: -one.child.created_at)
        return Picture(
            children=[self._child_row(one) for one in children],
            sessions=await self.sessions(limit=SESSIONS_SHOWN),
            workboards=await self._boards(),
            approvals=await local.approvals.open() if local else [],
            budget=await local.approvals.budget() if local and self._service.settings.agents.manus.enabled else None,
            fault=fault,
        )

    def _child_row(self, sighting: Sighting) -> Json:
        child, concern = sighting.child, self._service.missions.overview.concern(sighting)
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
        assert self._service.local
        latest = await self._service.local.sessions.store.turn(session.id, session.turns - 1)
        facts = {"status": latest.status, "error": latest.error, "usage": latest.usage or {}}
        return {**session.as_json(), **facts, "id": session.id, "updated_at": session.updated_at}

    async def _boards(self) -> list[Json]:
        if not (planning := self._service.planning):
            return []
        boards = []
        for summary in await planning.boards.summaries(limit=_BOARDS_SHOWN):
            decisions = []
            if (summary["status"], summary["activity"]) in (("active", "needs_decision"), ("active", "working")):
                with suppress(EvexError):  # a damaged board says so on its own page
                    decisions = [
                        one._asdict() for one in (await planning.boards.get(summary["workboard_id"])).decisions()
                    ]
            boards.append({**summary, "id": summary["workboard_id"], "decisions": decisions})
        return boards
