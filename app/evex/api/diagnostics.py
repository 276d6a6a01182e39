"""How EVEX itself is doing, for hosts and for the terminal. It shows paths, and no secret."""

import asyncio
import sys
from collections import Counter
from collections.abc import Iterable
from dataclasses import asdict, dataclass
from datetime import UTC, datetime
from functools import partial
from importlib.metadata import version
from typing import Any

from evex.api.findings import Finding, agent_findings, board_findings, local_findings, spending_findings
from evex.api.snapshot import LocalWork, Snapshot, SnapshotCache
from evex.core.errors import EvexError
from evex.core.model import Json
from evex.core.operations import Call, NoArguments, Operation
from evex.core.sizes import fitting_items
from evex.settings import CurrentSettings
from evex.workboards import views

_RECENT_SESSIONS = 10
_RECENT_BOARDS = 5  # of each status
_RECENT_CHILDREN, _CHILDREN_IN_TERMINAL = 20, 100  # and any older one at work
_CHILDREN_BYTES = 12_000
_MAX_ACTIONS = 8


@dataclass(frozen=True)
class Diagnostics:
    settings: CurrentSettings
    snapshots: SnapshotCache
    local: LocalWork

    def table(self) -> list[Operation[Any]]:
        tool = partial(Operation[Any], arguments=NoArguments, toolsets=("diagnostics",), read_only=True)
        return [
            tool(
                name="get_creator_status",
                description="Show EVEX's state and recent work. Starts nothing.",
                handler=self._status,
            ),
            tool(
                name="diagnose_install",
                description="Check EVEX and each agent, and name the fixes.",
                handler=self._diagnose,
            ),
            Operation(name="probe_agents", audience=("operator",), arguments=NoArguments, handler=self._probe),
        ]

    async def for_terminal(self, call: Call) -> Json:
        """With more Children, and each open board's items."""
        snapshot = await self.snapshots.current()
        status = await self._status_in(snapshot, call)
        boards = [board for state in ("active", "paused") for board in _latest(snapshot.workboards, state)]
        children = _children_of(call.main.id, snapshot.children, _CHILDREN_IN_TERMINAL)[::-1]
        return status | {"children": children, "workboards": [await self._with_items(board) for board in boards]}

    async def _status(self, call: Call, asked: NoArguments) -> Json:
        return await self._status_in(await self.snapshots.current(), call)

    async def _status_in(self, snapshot: Snapshot, call: Call) -> Json:
        boards = _latest(snapshot.workboards, "active")
        recent = list(map(_session_row, snapshot.sessions[:_RECENT_SESSIONS]))
        newest_first = _children_of(call.main.id, snapshot.children, _RECENT_CHILDREN)
        faults = [Finding("children", "warning", snapshot.fault["message"])] if snapshot.fault else []
        return {
            **await self._report([*board_findings(boards), *faults]),
            "health_checked": False,
            "configured_backends": self.local.turns.agents.enabled,
            "sessions": {**await self.local.turns.store.counts(), "recent": recent},
            "children": fitting_items(newest_first, _CHILDREN_BYTES)[::-1],
            "workboards": boards,
        }

    async def _diagnose(self, call: Call, asked: NoArguments) -> Json:
        agents = await self.local.turns.agents.probe(provider=call.host.provider_variables)
        return {**await self._report(agent_findings(agents)), "health_checked": True, "agents": agents}

    async def _probe(self, call: Call, asked: NoArguments) -> Json:
        return {"agents": await self.local.turns.agents.probe()}

    async def _with_items(self, summary: Json) -> Json:
        try:
            return views.overview(await self.local.boards.get(summary["workboard_id"]))
        except EvexError as fault:
            return {**summary, "items": [], "error": str(fault)}

    async def _report(self, more: Iterable[Finding]) -> Json:
        settings = self.settings()
        findings = [*await asyncio.to_thread(list, local_findings(settings)), *more]
        spending: Json = {}
        if self.local.turns.agents.has_remote:
            budget, approvals = await self.local.approvals.budget(), await self.local.approvals.open()
            findings += spending_findings(budget, approvals)
            spending = {"budget": budget, "approvals": dict(Counter(entry["state"] for entry in approvals))}
        faults = [found.detail for found in findings if found.status == "fault"]
        warnings = [found.detail for found in findings if found.status == "warning"]
        return {
            "status": "blocked" if faults else "needs-attention" if warnings else "ready",
            "next_safe_actions": [*faults, *warnings][:_MAX_ACTIONS],
            **spending,
            "diagnostics": {
                "version": version("evex-gateway"),
                "python": sys.executable,
                "config": settings.file and str(settings.file),
                "findings": list(map(asdict, findings)),
            },
        }


def _latest(boards: list[Json], status: str) -> list[Json]:
    return [_without(board, "id", "decisions") for board in boards if board["status"] == status][:_RECENT_BOARDS]


def _session_row(row: Json) -> Json:
    updated_at = datetime.fromtimestamp(row["updated_at"], UTC).isoformat(timespec="seconds")
    return _without(row, "id", "error", "usage") | {"updated_at": updated_at}


def _children_of(main_id: str, newest_first: list[Json], recent: int) -> list[Json]:
    own = [row for row in newest_first if row["main_id"] == main_id]
    return [_child_row(row) for place, row in enumerate(own) if place < recent or not row["settled"]]


def _child_row(row: Json) -> Json:
    return {"child_id": row["id"], "task_key": row["task_key"], "role": row["role"], "status": row["status"]}


def _without(row: Json, *keys: str) -> Json:
    return {key: value for key, value in row.items() if key not in keys}
