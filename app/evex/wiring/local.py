"""The objects of the local path."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any

from evex.agents.registry import Agents
from evex.core.host import Host
from evex.core.operations import Operation
from evex.inbox.events import Events
from evex.inbox.hosts import HostInbox
from evex.inbox.left_receipts import take_left_receipts
from evex.inbox.tools import wait_tool
from evex.manus.approvals.service import Approvals
from evex.manus.approvals.tools import ApprovalTools
from evex.manus.backend import Manus
from evex.manus.tools import ManusTools
from evex.manus.turns import ManusTurns
from evex.settings import CurrentSettings
from evex.system import surroundings
from evex.system.database import Database
from evex.turns.followers import HostFollower
from evex.turns.service import Turns
from evex.turns.store import TurnStore
from evex.turns.tools import TurnTools


class Local:
    def __init__(self, settings: CurrentSettings, database: Database, agents: Agents, manus: Manus) -> None:
        self._settings = settings
        self.database = database
        self.events = Events(self.database)
        self.turns = Turns(settings, agents, TurnStore(self.database, self.events))
        self.approvals = Approvals(
            self.database,
            self.events,
            state_dir=settings().state_dir,
            cap=lambda: settings().policy.cumulative_remote_cost,
        )
        self.remote = ManusTurns(settings, self.turns, self.approvals, manus)
        self.inbox = HostInbox(settings, self.database, self.events)
        self.inbox.sources.append(self.turns.store.pending)
        turn_tools = TurnTools(settings, self.turns, self.remote, self.inbox)
        self.approval_tools = ApprovalTools(settings, self.approvals, self.remote)
        self.tools: list[Operation[Any]] = [
            *turn_tools.table(),
            wait_tool(self.inbox, self.turns.progress),
            *self.approval_tools.table(),
            *ManusTools(self.turns, self.remote, turn_tools, self.approval_tools).table(),
        ]

    @property
    def busy(self) -> bool:
        return self.turns.busy

    async def meet(self, host: Host) -> None:
        await take_left_receipts(self.inbox, self._settings().state_dir)
        if host.pid:
            host.provider_variables = surroundings.learn(await asyncio.to_thread(surroundings.of_host, host.pid))
            self.turns.providers.remember(host.provider_variables)

    def follower_of(self, host: Host) -> HostFollower:
        return HostFollower(host, self.inbox, self.turns.providers)

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        async with (
            self.database.opened(self._settings().state_dir),
            self.turns.running(self.remote.resume_after_restart),
        ):
            await take_left_receipts(self.inbox, self._settings().state_dir)
            yield
