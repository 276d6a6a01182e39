"""Accepts a Mission. All that can take long, its checkout included, is left to the supervisor."""

import time
from collections.abc import Collection, Mapping
from dataclasses import dataclass

from evex.core.errors import EvexError
from evex.core.grants import Main
from evex.core.missions import Child, ChildRequest
from evex.core.ports import Provider
from evex.core.worktrees import Worktree
from evex.missions.questions import Questions
from evex.missions.queue import PendingMessage
from evex.missions.rules.briefing import mission_message
from evex.missions.statuses import Statuses
from evex.missions.task_keys import TaskKeys
from evex.settings import CurrentSettings
from evex.worktrees.service import Worktrees


@dataclass(frozen=True, kw_only=True)
class Creation:
    """Its requests are narrowed already, and its caller holds the Main's lock."""

    settings: CurrentSettings
    providers: Mapping[str, Provider]
    inboxes: Collection[str]
    worktrees: Worktrees
    keys: TaskKeys
    statuses: Statuses
    questions: Questions

    async def repeated(self, main: Main, request: ChildRequest, digest: str) -> Child | None:
        """The Child that this very request has made, or a refusal if its key is not free for another."""
        known = await self.keys.children(main, request.task_key)
        for child in known:
            if child.request_digest == digest and (child is known[0] or await self._is_in_use(child)):
                return child
        if known and not await self._may_reuse_key(main, known[0]):
            raise EvexError(
                "TASK_KEY_REUSED",
                f"{request.task_key!r} already names a Child with a different Mission. "
                "Use a new task_key, or resume_mission to give that Child more facts.",
            )
        return None

    async def mission_for(self, main: Main, request: ChildRequest, digest: str) -> PendingMessage:
        assert request.agent
        if main.inbox not in self.inboxes:
            raise EvexError(
                "NO_INBOX", "A minted capability's Main lives in OpenHands, which is off. Set OPENHANDS_URL."
            )
        provider = self.providers[main.grant.agents[request.agent]]
        provider.vet(request, main)
        if request.mission.checks and provider.check_runner is None:
            await self.worktrees.require_sandbox()
        await self._require_room(main)
        identity = await self.keys.new_id(main.id, request.task_key, digest)
        child = self._child(identity, main, request, digest)
        return PendingMessage(
            child=child, message=mission_message(child, request.mission), checkout=request.mission.checkout
        )

    def _child(self, identity: str, main: Main, request: ChildRequest, digest: str) -> Child:
        assert request.agent
        mission, root = request.mission, self.settings().workspace_root
        unmade = Worktree(
            path=root / "delivery" / f"child-{identity}",
            mirror=root / "mirrors",
            repository=mission.checkout.repository,
            branch=mission.checkout.branch or _new_branch(request.task_key, identity),
            base_sha="",
        )
        is_deputy = request.role == "deputy"
        return Child(
            id=identity,
            main_id=main.id,
            root_id=main.root_id,
            task_key=request.task_key,
            role=request.role,
            agent=request.agent,
            provider=main.grant.agents[request.agent],
            inbox=main.inbox,
            request_digest=digest,
            created_at=time.time(),
            worktree=unmade,
            model=request.model,
            **request.given_inputs,
            runtime_environment=bool(request.capabilities),
            allowed_paths=mission.allowed_paths,
            checks=mission.checks,
            ceiling=main.grant.ceiling,
            main_is_local=main.grant.is_local,
            allowed_mutations=mission.allowed_mutations if is_deputy else (),
            prohibitions=mission.prohibitions if is_deputy else (),
        )

    async def _may_reuse_key(self, main: Main, holder: Child) -> bool:
        if main.follower is None:
            return False
        return await main.hearer_of(holder.id) != "this host" or not await self._is_in_use(holder)

    async def _is_in_use(self, child: Child) -> bool:
        sighting = await self.statuses.of(child)
        if sighting is None or sighting.status == "canceled":
            return False
        return not sighting.settled or await self.questions.is_open(child.id)

    async def _require_room(self, main: Main) -> None:
        limit = self.settings().limits.max_children_per_main
        if await self.statuses.most_at_work() >= limit and len(await self.statuses.at_work(main.id, newest=0)) >= limit:
            raise EvexError(
                "TOO_MANY_CHILDREN",
                f"You have {limit} Children at work, which is the limit. Wait for one to end, or cancel one.",
            )


def _new_branch(task_key: str, identity: str) -> str:
    words = "".join(letter if letter.isalnum() else " " for letter in task_key[:40]).split()
    return "evex/" + "-".join([*words, identity[:8]])
