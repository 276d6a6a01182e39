"""The objects of the local path."""

import asyncio
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager
from typing import Any

from evex.agents import Agents
from evex.core.backend import Backend
from evex.sessions import Sessions
from evex.sessions.news import News
from evex.sessions.store import Store
from evex.settings import CurrentSettings
from evex.system.database import Database
from evex.system.events import Events
from evex.system.trees import descends_from_turn
from evex.tools.sessions import SessionTools
from evex.tools.table import Tool
from evex.tools.wait import wait_tool


class Local:
    def __init__(self, settings: CurrentSettings, backends: Mapping[str, Backend] | None = None) -> None:
        self._settings = settings
        self.database = Database()
        self.events = Events(self.database)
        self.sessions = Sessions(settings, Agents(settings, backends), Store(self.database, self.events))
        self.news = News(settings, self.database, self.events)
        self.news.sources.append(self.sessions.store.pending)
        self.tools: list[Tool[Any]] = [
            *SessionTools(settings, self.sessions, self.news).table(),
            wait_tool(self.news, self.sessions.progress),
        ]

    @property
    def busy(self) -> bool:
        return self.sessions.busy

    async def descends_from_turn(self, pid: int) -> bool:
        return await asyncio.to_thread(descends_from_turn, pid)

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        async with self.database.opened(self._settings().state_dir), self.news.running(), self.sessions.running():
            yield
