"""Missions, and the Mains and Children that they bind."""

from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import PurePosixPath
from typing import Annotated, Literal, Self
from uuid import UUID, uuid5

from pydantic import Field, model_validator

from evex.core.errors import EvexError
from evex.core.inputs import Inputs
from evex.core.messages import Facts, Key, Kind, Message, digest
from evex.core.model import Model
from evex.core.roles import READ_ONLY_ROLES, RUNTIME_ROLES, WRITING_ROLES, Role
from evex.core.sandbox import Sandbox
from evex.core.worktrees import Worktree

Lines = Annotated[tuple[Annotated[str, Field(min_length=1, max_length=2000)], ...], Field(max_length=100)]
TaskKey = Annotated[str, Field(min_length=1, max_length=128, pattern=r"^[^\x00-\x1f\x7f]+$")]


class Checkout(Model):
    repository: str = Field(
        "", max_length=4096, description="owner/name. A local Main may give a folder; default: its project"
    )
    branch: str | None = Field(None, max_length=255)
    head_sha: str | None = Field(None, max_length=64, description="Full commit id. With a path, default HEAD")
    include_edits: bool = Field(False, description="Start from the user's uncommitted work")


class Mission(Model):
    immediate_task: str = Field(min_length=1, max_length=100_000, pattern=r"\S")
    checkout: Checkout = Field(default_factory=Checkout)
    links: Facts | None = None
    allowed_mutations: Lines = Field((), description="What it may change. Required of writing roles only")
    allowed_paths: Lines = ()
    prohibitions: Lines = ()
    skills: Lines = ()
    evidence: Lines = Field((), description="What it must show")
    checks: Lines = Field((), description="Names of checks to run on its commit")


class ChildRequest(Inputs):
    task_key: TaskKey
    role: Role
    mission: Mission
    agent: str | None = Field(None, max_length=64, description="openhands, codex, claude or gemini")
    model: Key | None = None
    capabilities: tuple[Literal["runtime_environment"], ...] = ()

    @model_validator(mode="after")
    def _fits_the_role(self) -> Self:
        if self.role in WRITING_ROLES and not self.mission.allowed_mutations:
            raise ValueError(f"a {self.role} writes, so mission.allowed_mutations must say what it may change")
        if self.role in READ_ONLY_ROLES and self.mission.allowed_mutations:
            raise ValueError(f"a {self.role} is read-only, so mission.allowed_mutations must be left out")
        if self.capabilities and self.role not in RUNTIME_ROLES:
            raise ValueError("only qa and repair may ask for the runtime_environment capability")
        return self

    @property
    def digest(self) -> str:
        return digest(self.model_dump(mode="json", exclude_defaults=True))


class Child(Inputs):
    """What never changes about a Child."""

    id: str
    main_id: str
    root_id: str
    task_key: str
    role: Role
    agent: str
    provider: str  # where it lives
    inbox: str  # where its Main lives
    request_digest: str
    created_at: float
    worktree: Worktree
    model: str | None = None
    runtime_environment: bool = False
    allowed_paths: tuple[str, ...] = ()
    checks: tuple[str, ...] = ()
    ceiling: Sandbox | None = None  # its Main's
    main_is_local: bool = False

    @property
    def read_only(self) -> bool:
        return self.role not in WRITING_ROLES

    def message(self, kind: Kind, key: str, /, **fields: object) -> Message:
        given = {name: value for name, value in fields.items() if value is not None}
        now = datetime.now(UTC).isoformat(timespec="milliseconds")
        return Message(sent_at=now, kind=kind, child_id=self.id, task_key=self.task_key, message_key=key, fields=given)


@dataclass(frozen=True, kw_only=True)
class Main:
    """A creator of Children, and the most that it can pass on to them."""

    id: str
    root_id: str
    inbox: str
    is_local: bool = False  # only then may it name a repository by path
    ceiling: Sandbox | None = None  # for local Children; with None it may have none
    deputy: Child | None = None
    repository: str | None = None  # for a Mission that names none
    is_default: bool = False  # that is only `defaults.cwd`, where a host from outside the roots lands


def child_id(main_id: str, task_key: str) -> str:
    return str(uuid5(UUID(main_id), task_key))


def narrow(request: ChildRequest, main: Main) -> ChildRequest:
    """The request as it stands under the Main's own limits, or a refusal if it reaches past them."""
    mission = request.mission
    if not mission.checkout.repository:
        if not main.repository:
            raise EvexError("INVALID_CHECKOUT", "mission.checkout names no repository. Give it as owner/name.")
        if main.is_default and request.role not in READ_ONLY_ROLES:
            raise EvexError(
                "CWD_REQUIRED", "Your directory is outside the allowed roots. Name mission.checkout.repository."
            )
        checkout = mission.checkout.model_copy(update={"repository": main.repository})
        mission = mission.model_copy(update={"checkout": checkout})
        request = request.model_copy(update={"mission": mission})
    if mission.checkout.repository.startswith(("/", "~")) and not main.is_local:
        raise EvexError("REPOSITORY_DENIED", "Only a local Main may name a repository by path. Use owner/name.")
    if main.deputy or not main.is_local:
        request.require_within(main.deputy or Inputs())
    if main.deputy is None:
        return request
    if request.role == "deputy":
        raise EvexError("ROLE_DENIED", "A deputy cannot create deputies. Choose another role.")
    if request.role in WRITING_ROLES and main.deputy.ceiling == "read-only" and main.deputy.main_is_local:
        raise EvexError("SANDBOX_AUTHORITY_DENIED", "Your own Main is read-only. Choose a role that does not write.")
    granted = main.deputy.allowed_paths
    if granted and (outside := [path for path in mission.allowed_paths if not _within(path, granted)]):
        raise EvexError(
            "PATHS_DENIED", f"{outside[0]!r} is not within your own allowed_paths. Choose among {list(granted)}."
        )
    inheriting = mission.model_copy(update={"allowed_paths": mission.allowed_paths or granted})
    return request.model_copy(update={"mission": inheriting})


def _within(path: str, granted: tuple[str, ...]) -> bool:
    candidate = PurePosixPath(path)
    return ".." not in candidate.parts and any(candidate.is_relative_to(grant) for grant in granted)
