"""The whole service, as every entrance gets it."""

import asyncio
import os
from collections.abc import AsyncIterator, Mapping
from contextlib import AsyncExitStack, asynccontextmanager
from functools import partial

from evex.agents.registry import ListedAgent
from evex.api.diagnostics import Diagnostics
from evex.api.people import ChildActions, LocalActions
from evex.api.snapshot import LocalWork, SnapshotCache
from evex.api.table import OperationTable
from evex.core.backend import Backend
from evex.core.capabilities import Capability
from evex.core.errors import EvexError
from evex.core.missions import OPENHANDS
from evex.core.ports import Inbox, Provider
from evex.missions.check_names import check_names
from evex.missions.service import Missions
from evex.missions.tools import child_tools, main_tools
from evex.settings import Settings
from evex.system.database import Database
from evex.upkeep.children import ChildPruner
from evex.upkeep.history import prune_history
from evex.upkeep.housekeeping import Housekeeping, Pruner
from evex.wiring.agents import build_agents
from evex.wiring.keys import open_control, openhands_client
from evex.wiring.local import Local
from evex.wiring.missions import build_missions
from evex.wiring.workboards import Planning
from evex.worktrees.service import Worktrees


class Service:
    def __init__(
        self,
        settings: Settings,
        *,
        provider: Provider | None = None,
        inbox: Inbox | None = None,
        backends: Mapping[str, Backend] | None = None,
    ) -> None:
        if not (provider or settings.openhands.url or settings.allowed_roots):
            raise EvexError(
                "NOT_CONFIGURED",
                "EVEX has nothing to serve. For local agents run `evex setup --root DIR`. "
                "For OpenHands set OPENHANDS_URL, OPENHANDS_API_KEY and EVEX_MESSAGING_SECRET.",
            )
        self.settings = settings  # replaced when the config is reloaded
        # Where agents reach us. Whoever binds the port sets it if the system picked one.
        self.url = (settings.server.url or f"http://127.0.0.1:{settings.server.port}").rstrip("/")
        current = self._current_settings
        self.files, self.tokens = open_control(current)
        self._openhands = None if provider else openhands_client(settings)
        if self._openhands:
            from evex.openhands.provider import OpenHands

            provider = OpenHands(self._openhands, current)
        check = self._openhands.require_usable if self._openhands else None
        server = ListedAgent(id=OPENHANDS, kind=OPENHANDS, place="server", check=check) if provider else None
        database = Database()
        agents, manus = build_agents(current, database, backends, server)
        self.local = Local(current, database, agents, manus) if settings.allowed_roots else None
        self.worktrees = Worktrees(current, agents.can_mount)
        self.missions = build_missions(
            current,
            url=lambda: self.url,
            files=self.files,
            tokens=self.tokens,
            worktrees=self.worktrees,
            agents=agents,
            local=self.local,
            remote=provider,
            remote_inbox=inbox,
        )
        self.planning = Planning(current, self.local, self.worktrees) if self.local else None
        self._parts: list[Local | Planning | Missions] = [
            part for part in (self.local, self.planning, self.missions) if part
        ]
        self.local_work = _local_work(self.local, self.planning)
        self.snapshots = SnapshotCache(self.missions, self.local_work)
        self.diagnostics = Diagnostics(current, self.snapshots, self.local_work) if self.local_work else None
        self.operations = OperationTable(current, self.missions.mains, partial(check_names, current, self.worktrees))
        if self.local and self.planning and self.diagnostics:
            self.operations.add([*self.local.tools, *self.diagnostics.table(), *self.planning.tools])
            self.operations.add(LocalActions(self.diagnostics.local).table())
        self.operations.add([*main_tools(self.missions, current), *child_tools(self.missions)])
        self.operations.add(ChildActions(self.missions, self.snapshots).table())
        self.housekeeping = Housekeeping(current, self._pruners(database))

    async def authenticate(self, token: str) -> Capability:
        """The capability that a bearer token holds, if it is in force now."""
        return await self.tokens.authenticate(token)

    @property
    def busy(self) -> bool:
        """Whether stopping now would cut work short or leave it unwatched."""
        return any(part.busy for part in self._parts)

    async def require_ready(self) -> None:
        if not await asyncio.to_thread(os.access, self.files.root, os.W_OK):
            raise EvexError("WORKSPACE_UNWRITABLE", "The workspace cannot be written. Check its mount.")
        if self._openhands:
            await self._openhands.require_usable()

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        async with AsyncExitStack() as stack:
            await stack.enter_async_context(self.worktrees.running())
            for part in self._parts:
                await stack.enter_async_context(part.running())
            await stack.enter_async_context(self.housekeeping.running())
            yield

    def _pruners(self, database: Database) -> list[Pruner]:
        children = ChildPruner(self.missions, database if self.local else None).prune
        return [children, partial(prune_history, database)] if self.local else [children]

    def _current_settings(self) -> Settings:
        return self.settings


def _local_work(local: Local | None, planning: Planning | None) -> LocalWork | None:
    if not (local and planning):
        return None
    return LocalWork(events=local.events, turns=local.turns, boards=planning.boards, approvals=local.approvals)
