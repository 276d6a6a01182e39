"""What a host asks a board to do."""

from collections.abc import Sequence
from graphlib import CycleError, TopologicalSorter
from typing import Annotated, Literal, Self

from pydantic import Field, StringConstraints, model_validator

from evex.core.consent import DataClass
from evex.core.errors import EvexError
from evex.core.fields import INTEGER, OBJECTS, Folder, Name, Prose, trimmed
from evex.core.inputs import Inputs
from evex.core.model import STRING, STRINGS, Model

MAX_ITEMS = 64
# What every agent that can work on a board is capable of.
_CAPABILITIES = (
    "resume",
    "model",
    "sandbox",
    "structuredOutput",
    "offMachineEgress",
    "localFilesystem",
    "independentLocalCodeReview",
)

ItemKey = Annotated[str, StringConstraints(pattern=r"^[A-Za-z0-9][A-Za-z0-9_-]{0,63}$"), STRING]
Title = Annotated[str, trimmed(500), STRING]
Reason = Annotated[str, trimmed(2000), STRING]
Sentence = Annotated[str, trimmed(4000), STRING]
CheckNames = Annotated[tuple[Name, ...], Field(max_length=16), STRINGS]


class Reference(Model):
    """Told to the agents, and never opened by EVEX."""

    id: Name
    kind: Literal["source", "report", "image", "video", "audio", "document", "dataset", "build", "link", "other"]
    data_class: DataClass
    accessibility: Literal["local", "remote", "inline", "unavailable"]
    uri: Annotated[str, trimmed(10_000)] | None = None
    path: Annotated[str, trimmed(10_000)] | None = None
    hash: Annotated[str, trimmed(1000)] | None = None
    media_type: Title | None = None

    @model_validator(mode="after")
    def _says_where(self) -> Self:
        if not (self.uri or self.path or self.accessibility == "unavailable"):
            raise ValueError("a reference needs a uri or a path unless it is unavailable")
        return self


References = Annotated[tuple[Reference, ...], Field(max_length=1000), OBJECTS]


class Requirements(Model):
    data_class: Annotated[DataClass, STRING] = "internal"
    filesystem: Annotated[Literal["none", "metadata-only", "read-only", "workspace-write"], STRING] = "read-only"
    network: Annotated[Literal["none", "restricted", "required"], STRING] = "restricted"
    capabilities: Annotated[tuple[Name, ...], Field(max_length=256), STRINGS] = ()

    @model_validator(mode="after")
    def _can_be_met(self) -> Self:
        if self.filesystem in ("none", "metadata-only") or self.network == "none":
            raise ValueError("every agent reads files and reaches its model, so no agent could run this; leave it out")
        if unmet := set(self.capabilities) - set(_CAPABILITIES):
            raise ValueError(f"no agent on a board has {min(unmet)!r}; they have {', '.join(_CAPABILITIES)}")
        return self


class GatePlan(Model):
    required: bool
    reason: Reason | None = None


class Budget(Model):
    max_attempts: Annotated[int, Field(ge=1, le=10), INTEGER] = 2
    max_wall_sec: Annotated[int, Field(ge=1, le=7200), INTEGER] = 600
    token_budget_hint: Annotated[int, Field(gt=0), INTEGER] | None = None


class ItemPlan(Inputs):
    key: ItemKey
    title: Title
    instructions: Prose
    depends_on: Annotated[tuple[ItemKey, ...], Field(max_length=MAX_ITEMS), STRINGS] = ()
    acceptance_criteria: Annotated[tuple[Sentence, ...], Field(max_length=256), STRINGS] = ()
    sandbox: Literal["read-only", "workspace-write"] | None = None
    allowed_paths: Annotated[tuple[Title, ...], Field(max_length=256), STRINGS] = ()
    checks: CheckNames = ()
    agent: Name | None = None
    model: Name | None = None
    kind: Literal["research", "implementation", "review", "design", "content", "validation", "other"] = "other"
    requirements: Requirements = Field(default_factory=Requirements)
    artifacts: References = Field((), description="Each: id, kind, data_class, accessibility, and uri or path")
    evidence: References = Field((), description="As artifacts")
    approval: GatePlan | None = None
    budget: Budget = Field(default_factory=Budget)

    @property
    def writes(self) -> bool:
        return (self.sandbox or self.requirements.filesystem) == "workspace-write"

    @model_validator(mode="after")
    def _agrees_with_itself(self) -> Self:
        if (self.checks or self.allowed_paths) and not self.writes:
            raise ValueError('checks and allowed_paths are for writing items; add "sandbox": "workspace-write"')
        if self.sandbox == "read-only" and self.requirements.filesystem == "workspace-write":
            raise ValueError("sandbox and requirements.filesystem disagree; keep one")
        if self.model and not self.agent:
            raise ValueError("a model belongs to one agent; name the agent too")
        return self


class BoardPlan(Model):
    title: Title
    objective: Prose
    items: tuple[ItemPlan, ...] = Field(min_length=1, max_length=MAX_ITEMS)
    cwd: Folder | None = None
    max_parallel: Annotated[int, Field(ge=1, le=32), INTEGER] = 3
    checks: CheckNames = ()


def require_sound(plans: Sequence[ItemPlan]) -> None:
    """Refuse repeated keys, unknown dependencies and cycles."""
    if len(plans) > MAX_ITEMS:
        raise _unsound(f"A board holds at most {MAX_ITEMS} items. Split the plan")
    keys = [plan.key for plan in plans]
    folded = [key.lower() for key in keys]  # keys name folders and branches, where case may not count
    for plan in plans:
        if folded.count(plan.key.lower()) > 1:
            raise _unsound(f"Two items have the key {plan.key!r}. Give each its own")
        if unknown := [key for key in plan.depends_on if key not in keys]:
            raise _unsound(f"{plan.key!r} depends on {unknown[0]!r}, which is not an item. Add it or correct the key")
    try:
        TopologicalSorter({plan.key: plan.depends_on for plan in plans}).prepare()
    except CycleError as error:
        raise _unsound(f"The dependencies form a cycle: {' -> '.join(error.args[1])}. Remove one") from None


def _unsound(message: str) -> EvexError:
    return EvexError("WORKBOARD_PLAN_INVALID", f"{message}.")
