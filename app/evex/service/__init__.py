"""The one place that builds the object graph from the settings."""

import asyncio
import os
from collections.abc import AsyncIterator, Mapping
from contextlib import AsyncExitStack, asynccontextmanager
from functools import partial

from evex.core.backend import Backend
from evex.core.capabilities import Capability
from evex.core.errors import EvexError
from evex.core.ports import Inbox, Provider
from evex.missions.service import Missions
from evex.service.diagnostics import diagnostic_tools
from evex.service.history import prune_history
from evex.service.housekeeping import Housekeeping
from evex.service.keys import open_control, openhands_client
from evex.service.local import Local
from evex.service.missions import build_missions
from evex.service.workboards import Planning
from evex.settings import Settings
from evex.tools.check_names import check_names
from evex.tools.missions import child_tools, main_tools
from evex.tools.table import ToolTable
from evex.worktrees import Worktrees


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
        self.control, self.authority = open_control(current)
        self._openhands = None if provider else openhands_client(settings)
        if self._openhands:
            from evex.providers.openhands.provider import OpenHands

            provider = OpenHands(self._openhands, current)
        self.local = Local(current, backends) if settings.allowed_roots else None
        self.worktrees = Worktrees(current, self.local.sessions.agents.can_mount) if self.local else Worktrees(current)
        self.missions = build_missions(
            current,
            url=lambda: self.url,
            control=self.control,
            authority=self.authority,
            worktrees=self.worktrees,
            local=self.local,
            remote=provider,
            remote_inbox=inbox,
        )
        mission_tools = [
            *main_tools(
                self.missions,
                current,
                self.local.sessions if self.local else None,
                self.local.news if self.local else None,
            ),
            *child_tools(self.missions),
        ]
        self.planning = Planning(current, self.local, self.worktrees) if self.local else None
        local_tools = [*self.local.tools, *diagnostic_tools(self.local, current)] if self.local else []
        local_tools += self.planning.tools if self.planning else []
        self._parts: list[Local | Planning | Missions] = [
            part for part in (self.local, self.planning, self.missions) if part
        ]
        self.tools = ToolTable([*local_tools, *mission_tools], current, partial(check_names, current, self.worktrees))
        self.housekeeping = Housekeeping(current, [partial(prune_history, self.local.database)] if self.local else [])

    async def authenticate(self, token: str) -> Capability:
        """The capability that a bearer token holds, if it is in force now."""
        return await self.authority.authenticate(token)

    @property
    def busy(self) -> bool:
        """Whether stopping now would cut work short or leave it unwatched."""
        return any(part.busy for part in self._parts)

    async def require_ready(self) -> None:
        if not await asyncio.to_thread(os.access, self.control.root, os.W_OK):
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

    def _current_settings(self) -> Settings:
        return self.settings
