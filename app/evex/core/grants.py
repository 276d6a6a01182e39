"""The most that a Main can hand on, and the one rule by which a request is held to it."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import PurePosixPath
from typing import Literal, Protocol

from evex.core.errors import EvexError
from evex.core.inputs import Inputs
from evex.core.missions import LOCAL, ChildRequest, Mission
from evex.core.roles import WRITING_ROLES
from evex.core.sandbox import Sandbox, choose_sandbox

# Which of the hosts on a project hears of a Child.
Hearer = Literal["this host", "no live host", "another host"]


@dataclass(frozen=True, kw_only=True)
class Grant:
    agents: Mapping[str, str] = field(default_factory=dict)  # each with its Provider; the first is the default
    ceiling: Sandbox | None = None  # for local agents; with None it may use none
    why_read_only: str | None = None  # if nothing below it may write, on any agent
    is_local: bool = False  # only then may it name a repository by path
    inputs: Inputs | None = field(default_factory=Inputs)  # None: whatever the config allows
    may_create_deputies: bool = True
    # What a deputy was held to. Empty means no limit.
    project: str = ""
    paths: tuple[str, ...] = ()
    prohibitions: tuple[str, ...] = ()
    checks: tuple[str, ...] = ()

    def require_writing(self) -> None:
        if self.why_read_only:
            raise EvexError("SANDBOX_AUTHORITY_DENIED", self.why_read_only)


class Follower(Protocol):
    """One of the hosts that share a project's Main."""

    @property
    def id(self) -> str: ...

    async def follow(self, subject: str) -> None:
        """From now on, news of the subject is for this host."""

    async def hearer_of(self, subject: str) -> Hearer: ...

    async def has_unread(self, subject: str) -> bool: ...


@dataclass(frozen=True, kw_only=True)
class Main:
    """Whoever hands work out: a project's host, a conversation or a deputy."""

    id: str
    root_id: str
    inbox: str
    grant: Grant
    follower: Follower | None = None

    async def hearer_of(self, subject: str) -> Hearer:
        return await self.follower.hearer_of(subject) if self.follower else "this host"


def narrow(request: ChildRequest, grant: Grant) -> ChildRequest:
    """The request with all that it inherits, or a refusal if it reaches past the grant."""
    if request.role == "deputy" and not grant.may_create_deputies:
        raise EvexError("ROLE_DENIED", "A deputy cannot create deputies. Choose another role.")
    if request.mission.allowed_mutations:
        grant.require_writing()
    if grant.inputs is not None:
        request.require_within(grant.inputs)
    mission = _narrow_mission(request.mission, grant, writes=request.role in WRITING_ROLES)
    return request.model_copy(update={"mission": mission, "agent": _narrow_agent(request, grant)})


def _narrow_agent(request: ChildRequest, grant: Grant) -> str:
    agent = request.agent or next(iter(grant.agents), "")
    if agent not in grant.agents:
        raise EvexError(
            "AGENT_UNAVAILABLE",
            f"You cannot have a Child on {agent!r}. Choose among {list(grant.agents)}, or have the user enable it: "
            "agents.<name>.enabled, and for a Main in OpenHands also openhands.localChildren.",
        )
    if grant.agents[agent] == LOCAL and request.role in WRITING_ROLES:
        choose_sandbox("workspace-write", default="read-only", ceiling=grant.ceiling or "read-only")
    return agent


def _narrow_mission(mission: Mission, grant: Grant, *, writes: bool) -> Mission:
    if grant.paths and (outside := [path for path in mission.allowed_paths if not _within(path, grant.paths)]):
        raise EvexError(
            "PATHS_DENIED", f"{outside[0]!r} is not within your own allowed_paths. Choose among {list(grant.paths)}."
        )
    repository = _narrow_repository(mission.checkout.repository, grant)
    return mission.model_copy(
        update={
            "checkout": mission.checkout.model_copy(update={"repository": repository}),
            "allowed_paths": mission.allowed_paths or grant.paths,
            "prohibitions": tuple(dict.fromkeys([*grant.prohibitions, *mission.prohibitions])),
            "checks": tuple(dict.fromkeys([*(grant.checks if writes else ()), *mission.checks])),
        }
    )


def _narrow_repository(named: str, grant: Grant) -> str:
    repository = named or grant.project
    if not repository:
        raise EvexError("INVALID_CHECKOUT", "mission.checkout names no repository. Give it as owner/name.")
    if grant.project and not _within(repository, (grant.project,)):
        raise outside_project(grant.project)
    if repository.startswith(("/", "~")) and not (grant.is_local or grant.project):
        raise EvexError("REPOSITORY_DENIED", "Only a local Main may name a repository by path. Use owner/name.")
    return repository


def outside_project(project: str) -> EvexError:
    return EvexError(
        "REPOSITORY_DENIED", f"Your Children work in {project}, as you do. Leave mission.checkout.repository out."
    )


def _within(path: str, granted: tuple[str, ...]) -> bool:
    candidate = PurePosixPath(path)
    return ".." not in candidate.parts and any(candidate.is_relative_to(grant) for grant in granted)
