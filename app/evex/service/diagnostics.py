"""The tools with which a host asks how EVEX itself is doing. They show paths, and no secret."""

import asyncio
import sys
from collections.abc import Sequence
from dataclasses import asdict
from functools import partial
from importlib.metadata import version
from typing import Any

from evex.core.model import Json
from evex.service.findings import Finding, agent_findings, local_findings
from evex.service.local import Local
from evex.settings import CurrentSettings, Settings
from evex.tools.caller import Call
from evex.tools.sessions import NoArguments
from evex.tools.table import Tool

_RECENT_SESSIONS = 10
_MAX_ACTIONS = 8


def diagnostic_tools(local: Local, settings: CurrentSettings) -> list[Tool[Any]]:
    async def status(call: Call, asked: NoArguments) -> Json:
        return await overview(settings(), local)

    async def diagnose(call: Call, asked: NoArguments) -> Json:
        agents = await local.sessions.agents.probe()
        findings = [*await asyncio.to_thread(list, local_findings(settings())), *agent_findings(agents)]
        return {**_report(settings(), findings), "health_checked": True, "agents": agents}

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
    return {
        **_report(settings, await asyncio.to_thread(list, local_findings(settings))),
        "health_checked": False,
        "configured_backends": local.sessions.agents.enabled,
        "sessions": {**await store.counts(), "recent": recent},
    }


def _report(settings: Settings, findings: Sequence[Finding]) -> Json:
    faults, warnings = ([found.detail for found in findings if found.status == kind] for kind in ("fault", "warning"))
    return {
        "status": "blocked" if faults else "needs-attention" if warnings else "ready",
        "next_safe_actions": [*faults, *warnings][:_MAX_ACTIONS],
        "diagnostics": {
            "version": version("evex-gateway"),
            "python": sys.executable,
            "config": settings.file and str(settings.file),
            "findings": list(map(asdict, findings)),
        },
    }
