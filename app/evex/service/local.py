"""The objects of the local path."""

import asyncio
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager
from typing import Any

from evex.agents import Agents
from evex.approvals import Approvals
from evex.core.backend import Backend
from evex.core.host import Host
from evex.sessions import Sessions
from evex.sessions.news import News
from evex.sessions.remote import Remote
from evex.sessions.store import Store
from evex.settings import CurrentSettings
from evex.system import surroundings
from evex.system.database import Database
from evex.system.events import Events
from evex.system.trees import descends_from_turn
from evex.tools.approvals import ApprovalTools
from evex.tools.manus import ManusTools
from evex.tools.sessions import SessionTools
from evex.tools.table import Tool
from evex.tools.wait import wait_tool


class Local:
    def __init__(self, settings: CurrentSettings, backends: Mapping[str, Backend] | None = None) -> None:
        self._settings = settings
        self.database = Database()
        self.events = Events(self.database)
        self.sessions = Sessions(settings, Agents(settings, backends, self.database), Store(self.database, self.events))
        self.approvals = Approvals(
            self.database,
            self.events,
            state_dir=settings().state_dir,
            cap=lambda: settings().policy.cumulative_remote_cost,
        )
        self.remote = Remote(settings, self.sessions, self.approvals)
        self.news = News(settings, self.database, self.events)
        self.news.sources.append(self.sessions.store.pending)
        turns = SessionTools(settings, self.sessions, self.remote, self.news)
        self.approval_tools = ApprovalTools(settings, self.approvals, self.remote, self.news)
        self.tools: list[Tool[Any]] = [
            *turns.table(),
            wait_tool(self.news, self.sessions.progress),
            *self.approval_tools.table(),
            *ManusTools(self.sessions, self.remote, self.news, turns, self.approval_tools).table(),
        ]

    @property
    def busy(self) -> bool:
        return self.sessions.busy

    async def meet(self, host: Host) -> None:
        if host.pid:
            host.provider_variables = surroundings.learn(await asyncio.to_thread(surroundings.of_host, host.pid))
            self.sessions.providers.remember(host.provider_variables)

    async def descends_from_turn(self, pid: int) -> bool:
        return await asyncio.to_thread(descends_from_turn, pid)

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        async with self.database.opened(self._settings().state_dir), self.sessions.running():
            yield
