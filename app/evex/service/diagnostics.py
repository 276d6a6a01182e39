"""The tools with which a host asks how EVEX itself is doing. They show paths, and no secret."""

import asyncio
import sys
from collections import Counter
from collections.abc import Iterable
from dataclasses import asdict
from functools import partial
from importlib.metadata import version
from typing import Any

from evex.core.model import Json
from evex.service.findings import Finding, agent_findings, board_findings, local_findings, spending_findings
from evex.service.local import Local
from evex.settings import CurrentSettings, Settings
from evex.tools.caller import Call
from evex.tools.table import NoArguments, Tool
from evex.workboards.store import BoardStore

_RECENT_SESSIONS = 10
_RECENT_BOARDS = 5
_MAX_ACTIONS = 8


def diagnostic_tools(local: Local, settings: CurrentSettings) -> list[Tool[Any]]:
    async def status(call: Call, asked: NoArguments) -> Json:
        return await overview(settings(), local)

    async def diagnose(call: Call, asked: NoArguments) -> Json:
        agents = await local.sessions.agents.probe(provider=call.host.provider_variables)
        return {**await _report(settings(), local, agent_findings(agents)), "health_checked": True, "agents": agents}

    tool = partial(Tool[Any], arguments=NoArguments, toolset="diagnostics", read_only=True)
    return [
        tool(
            name="get_creator_status", description="Show EVEX's state and recent work. Starts nothing.", handler=status
        ),
        tool(name="diagnose_install", description="Check EVEX and each agent, and name the fixes.", handler=diagnose),
    ]


async def overview(settings: Settings, local: Local) -> Json:
    """Starts no process and makes no request."""
    store = local.sessions.store
    recent = [
        {**session.as_json(), "status": (await store.turn(session.id, session.turns - 1)).status}
        for session in await store.sessions(limit=_RECENT_SESSIONS, offset=0)
    ]
    boards = await BoardStore(local.database, local.events).summaries("active", limit=_RECENT_BOARDS, offset=0)
    return {
        **await _report(settings, local, board_findings(boards)),
        "health_checked": False,
        "configured_backends": local.sessions.agents.enabled,
        "sessions": {**await store.counts(), "recent": recent},
        "workboards": boards,
    }


async def _report(settings: Settings, local: Local, more: Iterable[Finding] = ()) -> Json:
    findings = [*await asyncio.to_thread(list, local_findings(settings)), *more]
    spending: Json = {}
    if settings.agents.manus.enabled:
        budget, approvals = await local.approvals.budget(), await local.approvals.open()
        findings += spending_findings(budget, approvals)
        spending = {"budget": budget, "approvals": dict(Counter(entry["state"] for entry in approvals))}
    faults, warnings = ([found.detail for found in findings if found.status == kind] for kind in ("fault", "warning"))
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
