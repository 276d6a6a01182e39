"""Accepts a Mission: all that is checked and made before any Provider is called."""

import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass

from evex.core.briefing import mission_message
from evex.core.errors import EvexError
from evex.core.missions import Child, ChildRequest, Main, child_id, narrow
from evex.core.ports import Provider
from evex.core.roles import WRITING_ROLES
from evex.missions.control import Control
from evex.missions.roster import Roster
from evex.missions.spool import Letter
from evex.missions.supervisor import Supervisor
from evex.settings import CurrentSettings
from evex.worktrees import Worktrees

# The agent that a request means, and the name of the Provider that hosts it.
ChooseAgent = Callable[[str | None, Main], tuple[str, str]]


@dataclass(kw_only=True)
class Creation:
    settings: CurrentSettings
    control: Control
    providers: Mapping[str, Provider]
    choose_agent: ChooseAgent
    worktrees: Worktrees
    roster: Roster
    supervisor: Supervisor

    async def find(self, main_id: str, task_key: str) -> Child | None:
        wanted = child_id(main_id, task_key)
        # Orders first: a Child is admitted before its Mission leaves them.
        orders = await self.supervisor.orders.letters(wanted)
        return orders[0].child if orders else await self.roster.get(main_id, wanted)

    async def accept(self, main: Main, request: ChildRequest) -> tuple[Child, bool]:
        """The Child, and whether it is new. Its Mission is stored; nothing has been asked of its Provider."""
        request = narrow(request, main)
        async with self.control.lock(f"create-{main.id}"):
            if known := await self.find(main.id, request.task_key):
                if known.request_digest != request.digest:
                    raise EvexError(
                        "TASK_KEY_REUSED",
                        f"{request.task_key!r} already names a Child with a different Mission. "
                        "Use a new task_key, or resume_mission to give that Child more facts.",
                    )
                return known, False
            child = await self._prepare(main, request)
            await self.supervisor.orders.put(Letter(child=child, message=mission_message(child, request.mission)))
            return child, True

    async def _prepare(self, main: Main, request: ChildRequest) -> Child:
        mission, identity = request.mission, child_id(main.id, request.task_key)
        agent, provider_name = self.choose_agent(request.agent, main)
        provider = self.providers[provider_name]
        provider.vet(request.model_copy(update={"agent": agent}), main)
        if mission.checks and provider.check_runner is None:
            await self.worktrees.require_sandbox()
        await self._require_room(main)
        worktree = await self.worktrees.prepare(
            f"child-{identity}",
            repository=mission.checkout.repository,
            branch=mission.checkout.branch,
            head_sha=mission.checkout.head_sha,
            read_only=request.role not in WRITING_ROLES,
            new_branch=_new_branch(request.task_key, identity),
            include_edits=mission.checkout.include_edits,
            checks=mission.checks,
        )
        return Child(
            id=identity,
            main_id=main.id,
            root_id=main.root_id,
            task_key=request.task_key,
            role=request.role,
            agent=agent,
            provider=provider_name,
            inbox=main.inbox,
            request_digest=request.digest,
            created_at=time.time(),
            worktree=worktree,
            model=request.model,
            **request.given_inputs,
            runtime_environment=bool(request.capabilities),
            allowed_paths=mission.allowed_paths,
            checks=mission.checks,
            ceiling=main.ceiling,
            main_is_local=main.is_local,
        )

    async def _require_room(self, main: Main) -> None:
        limit = self.settings().limits.max_children_per_main
        at_most = len(await self.roster.ids_of(main.id)) + len(await self.supervisor.orders.child_ids())
        if at_most >= limit and len(await self.supervisor.accounts.at_work(main.id)) >= limit:
            raise EvexError(
                "TOO_MANY_CHILDREN",
                f"You have {limit} Children at work, which is the limit. Wait for one to end, or cancel one.",
            )


def _new_branch(task_key: str, identity: str) -> str:
    words = "".join(letter if letter.isalnum() else " " for letter in task_key[:40]).split()
    return "evex/" + "-".join([*words, identity[:8]])
