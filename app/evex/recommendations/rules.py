"""Validates, merges and ranks the recommendations of several agents."""

import json
import re
import unicodedata
from collections.abc import Mapping, Sequence
from typing import Annotated, Literal, Self

from pydantic import Field, StringConstraints, ValidationError, WithJsonSchema, model_validator
from pydantic.json_schema import SkipJsonSchema

from evex.core.consent import Consent
from evex.core.errors import EvexError, describe_faults
from evex.core.fields import INTEGER, Folder, Name, Prose
from evex.core.inputs import Inputs
from evex.core.model import Json, Model
from evex.core.prompts import quote, section, sections

MAX_ENTRIES = 20

_Paragraph = Annotated[str, StringConstraints(strip_whitespace=True, min_length=1, max_length=10_000)]
_Line = Annotated[str, StringConstraints(strip_whitespace=True, min_length=1, max_length=2000)]


class Target(Consent):
    agent: Name
    model: Name | None = None


_TARGETS = {
    "type": "array",
    "items": {"type": "object", "properties": {"agent": {"type": "string"}, "model": {"type": "string"}}},
}


class Question(Inputs):
    objective: Prose
    targets: Annotated[tuple[Target, ...], WithJsonSchema(_TARGETS)]
    scope: Literal["workspace", "brief"] = "workspace"
    brief: Prose | None = Field(
        None,
        description="With scope brief: all that the one target, manus, sees. Give that target allow_remote_egress, "
        "data_classification and estimated_cost",
    )
    cwd: Folder | None = None
    timeout_sec: Annotated[int, Field(ge=1, le=7200), INTEGER] | None = None
    max_parallel: SkipJsonSchema[Annotated[int, Field(ge=1, le=4)]] = 4

    @model_validator(mode="after")
    def _independent(self) -> Self:
        if self.brief and self.given_inputs:
            raise ValueError(f"{min(self.given_inputs)} is for local agents; leave it out")
        if (self.scope == "brief") != bool(self.brief):
            raise ValueError("the scope brief needs a brief, and the scope workspace takes none")
        if self.brief and len(self.targets) != 1:
            raise ValueError("a brief goes to one target, manus; local agents take the scope workspace")
        if not self.brief and not 2 <= len({target.agent for target in self.targets}) == len(self.targets) <= 4:
            raise ValueError("targets takes 2 to 4 different agents; to ask one, use delegate_task")
        return self


class Recommendation(Model):
    title: Annotated[str, StringConstraints(strip_whitespace=True, min_length=1, max_length=500)]
    priority: Literal["P0", "P1", "P2", "P3"]
    rationale: _Paragraph
    proposed_change: _Paragraph
    evidence: tuple[_Line, ...] = Field(min_length=1, max_length=MAX_ENTRIES)
    acceptance_tests: tuple[_Line, ...] = Field(min_length=1, max_length=MAX_ENTRIES)


def read_recommendations(reply: str) -> tuple[list[Recommendation], list[str]]:
    """The sound entries, and what is wrong with each of the others. Prose or a fence may surround the JSON."""
    start = re.search(r'\{\s*"recommendations"\s*:', reply)
    try:
        entries = json.JSONDecoder().raw_decode(reply, start.start())[0]["recommendations"] if start else None
    except (ValueError, RecursionError):
        entries = None
    if not isinstance(entries, list):
        raise EvexError("RECOMMENDATION_FORMAT_INVALID", 'The reply holds no JSON object {"recommendations": [...]}.')
    sound, faults = [], []
    for number, entry in enumerate(entries[:MAX_ENTRIES], 1):
        try:
            sound.append(Recommendation.model_validate(entry))
        except ValidationError as error:
            faults.append(f"entry {number}: {describe_faults(error)}"[:200])
    if len(entries) > MAX_ENTRIES:
        faults.append(f"{len(entries) - MAX_ENTRIES} entries past the first {MAX_ENTRIES}")
    return sound, faults


def rank(by_agent: Mapping[str, Sequence[Recommendation]]) -> list[Json]:
    """Entries with the same title and change become one. The most urgent come first, then the most agreed."""
    groups: dict[tuple[str, str], list[tuple[str, Recommendation]]] = {}
    for agent, entries in by_agent.items():
        for entry in entries:
            groups.setdefault((_plain(entry.title), _plain(entry.proposed_change)), []).append((agent, entry))
    merged = [
        {
            **min((entry for _, entry in group), key=lambda entry: entry.priority).model_dump(),
            "evidence": _united([line for _, entry in group for line in entry.evidence]),
            "acceptance_tests": _united([line for _, entry in group for line in entry.acceptance_tests]),
            "sources": _united([agent for agent, _ in group]),
        }
        for group in groups.values()
    ]
    return sorted(merged, key=lambda entry: (entry["priority"], -len(entry["sources"]), _plain(entry["title"])))


def _plain(text: str) -> str:
    folded = unicodedata.normalize("NFKC", text).casefold()
    return " ".join("".join(" " if unicodedata.category(c)[0] == "P" else c for c in folded).split())


def _united(lines: Sequence[str]) -> list[str]:
    return list(dict.fromkeys(lines))[:MAX_ENTRIES]


def recommendation_prompt(objective: str, brief: str | None = None) -> str:
    entry = {
        "title": "...",
        "priority": "P0 (blocker), P1 (high), P2 (useful) or P3 (polish), as its two characters",
        "rationale": "...",
        "proposed_change": "...",
        "evidence": ["a file and line, or another fact that you checked"],
        "acceptance_tests": ["how to tell that it is done"],
    }
    source = "the brief below" if brief else "the files in your working directory"
    return sections(
        f"Study {source} and give your own recommendations. Change nothing.",
        section("Objective", objective),
        section("Brief", quote((brief or "").strip())),
        section("Your reply", "Only this JSON, with 1 to 20 entries:", json.dumps({"recommendations": [entry]})),
    )
