"""The objects of Missions, on whichever Providers the settings turn on."""

import asyncio
from collections.abc import Callable
from pathlib import Path
from typing import Any

from evex.core.errors import EvexError
from evex.core.missions import ChildRequest, Main
from evex.core.ports import Inbox, Provider
from evex.core.sandbox import lowest
from evex.missions.authority import Authority
from evex.missions.control import Control
from evex.missions.service import Missions
from evex.providers.local.inbox import HostInbox
from evex.providers.local.provider import LocalChildren
from evex.service.local import Local
from evex.sessions.places import default_cwd, named_inputs
from evex.settings import CurrentSettings, Settings
from evex.tools.caller import Caller, Host
from evex.tools.check_names import hosts_checkout
from evex.tools.missions import child_tools, main_tools
from evex.tools.table import Tool
from evex.worktrees import Worktrees

# The names of Providers and Inboxes, as each Child's record keeps them.
OPENHANDS, LOCAL, HOST = "openhands", "local", "host"


class Gateway:
    def __init__(
        self,
        settings: CurrentSettings,
        *,
        url: Callable[[], str],
        control: Control,
        authority: Authority,
        worktrees: Worktrees,
        local: Local | None,
        remote: Provider | None,
        remote_inbox: Inbox | None,
    ) -> None:
        self._settings = settings
        self._local = local
        self._providers: dict[str, Provider] = {OPENHANDS: remote} if remote else {}
        inboxes: dict[str, Inbox] = {OPENHANDS: remote_inbox} if remote_inbox else {}
        if local:
            self._providers[LOCAL] = LocalChildren(settings, local.database, local.sessions, worktrees)
            inboxes[HOST] = HostInbox(local.database, local.events)
        self._inboxes = {**self._providers, **inboxes}
        self.missions = Missions(
            settings=settings,
            url=url,
            control=control,
            authority=authority,
            worktrees=worktrees,
            providers=self._providers,
            inboxes=self._inboxes,
            choose_agent=self._choose_agent,
        )
        if local:
            local.news.sources.append(self.missions.pending)
            self.missions.listeners.append(lambda child: local.events.wake())
        self.tools: list[Tool[Any]] = [
            *main_tools(self.missions, self._main_of, self._follow, self._with_inputs),
            *child_tools(self.missions),
        ]

    async def _main_of(self, caller: Caller) -> Main:
        settings = self._settings()
        if isinstance(caller, Host):
            assert self._local
            project = await self._local.news.project(caller)
            checkout, is_default = await asyncio.to_thread(_default_of, settings, caller)
            return Main(
                id=project,
                root_id=project,
                inbox=HOST,
                is_local=True,
                ceiling=settings.policy.sandbox_ceiling,
                repository=str(checkout),
                is_default=is_default,
            )
        if caller.child_id is None:
            return Main(
                id=caller.main_id, root_id=caller.root_id, inbox=OPENHANDS, ceiling=settings.openhands.local_children
            )
        deputy = await self.missions.holder(caller)
        # A deputy on OpenHands is an OpenHands Main, whoever created it.
        is_local = deputy.main_is_local and deputy.provider == LOCAL
        ceilings = [deputy.ceiling] if is_local else [deputy.ceiling, settings.openhands.local_children]
        ceiling = lowest(*filter(None, ceilings)) if all(ceilings) else None
        return Main(
            id=deputy.id,
            root_id=deputy.root_id,
            inbox=deputy.provider,
            is_local=is_local,
            ceiling=ceiling,
            deputy=deputy,
            repository=deputy.worktree.project,
        )

    async def _follow(self, caller: Caller, child_id: str) -> None:
        if self._local and isinstance(caller, Host):
            await self._local.news.follow(caller, child_id)
            await self._local.sessions.providers.choose(
                await self._local.news.project(caller), caller.provider_variables
            )

    async def _with_inputs(self, caller: Caller, request: ChildRequest) -> ChildRequest:
        if self._local and isinstance(caller, Host):
            await self._local.sessions.checked_inputs(request := named_inputs(caller.cwd, request))
        return request

    def _choose_agent(self, agent: str | None, main: Main) -> tuple[str, str]:
        if main.inbox not in self._inboxes:
            raise EvexError(
                "NO_INBOX", "A minted capability's Main lives in OpenHands, which is off. Set OPENHANDS_URL."
            )
        local = dict.fromkeys(self._local.sessions.agents.local, LOCAL) if self._local and main.ceiling else {}
        remote = {OPENHANDS: OPENHANDS} if OPENHANDS in self._providers else {}
        offered = local | remote if main.is_local else remote | local
        agent = agent or (main.deputy.agent if main.deputy else next(iter(offered), None))
        if agent not in offered:
            raise EvexError(
                "AGENT_UNAVAILABLE",
                f"You cannot have a Child on {agent!r}. Choose among {list(offered)}, or have the user enable it: "
                "agents.<name>.enabled, and for a Main in OpenHands also openhands.localChildren.",
            )
        return agent, offered[agent]


def _default_of(settings: Settings, host: Host) -> tuple[Path, bool]:
    return hosts_checkout(settings, host), default_cwd(settings, host.cwd) != host.cwd
