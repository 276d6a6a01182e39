"""Missions, and the Children that carry them out."""

from datetime import UTC, datetime
from typing import Annotated, Literal, Self
from uuid import UUID, uuid5

from pydantic import Field, model_validator

from evex.core.inputs import Inputs
from evex.core.messages import Facts, Key, Kind, Message, digest
from evex.core.model import Model
from evex.core.roles import READ_ONLY_ROLES, RUNTIME_ROLES, WRITING_ROLES, Role
from evex.core.sandbox import Sandbox
from evex.core.worktrees import Worktree

# The names of Providers and Inboxes, as each Child's record keeps them.
OPENHANDS, LOCAL, HOST = "openhands", "local", "host"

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
    allowed_mutations: Lines = Field((), description="What it, or a deputy's Children, may change")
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
    # Only a deputy's are kept, to hold its own Children to.
    allowed_mutations: tuple[str, ...] = ()
    prohibitions: tuple[str, ...] = ()

    @property
    def read_only(self) -> bool:
        return self.role not in WRITING_ROLES

    @property
    def has_deputy_as_main(self) -> bool:
        return self.main_id != self.root_id

    @property
    def as_request(self) -> ChildRequest:
        """What it holds, in the form in which a grant judges it."""
        mission = Mission.model_construct(
            immediate_task="",
            checkout=Checkout(repository=self.worktree.project),
            allowed_mutations=self.allowed_mutations if self.read_only else ("its worktree",),
            allowed_paths=self.allowed_paths,
        )
        terms = {"task_key": self.task_key, "role": self.role, "agent": self.agent, **self.given_inputs}
        return ChildRequest.model_construct(mission=mission, **terms)

    def message(self, kind: Kind, key: str, /, **fields: object) -> Message:
        given = {name: value for name, value in fields.items() if value is not None}
        now = datetime.now(UTC).isoformat(timespec="milliseconds")
        return Message(sent_at=now, kind=kind, child_id=self.id, task_key=self.task_key, message_key=key, fields=given)


def child_id(main_id: str, task_key: str) -> str:
    return str(uuid5(UUID(main_id), task_key))
