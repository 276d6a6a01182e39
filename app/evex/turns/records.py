"""What is asked for, what is stored, and what callers are shown of it."""

import hashlib
import json
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from datetime import UTC, datetime
from pathlib import Path
from typing import Literal

from evex.core.backend import USAGE_FIELDS, Counts, McpServer
from evex.core.errors import EvexError
from evex.core.host import Host
from evex.core.inputs import Inputs
from evex.core.model import Json, read_stored
from evex.core.sandbox import Environment, Sandbox
from evex.system.database import Connection

TurnStatus = Literal["queued", "running", "completed", "failed", "timed_out", "canceled", "interrupted", "waiting"]
Continuity = Literal["new", "native-resume", "context-replay"]
TextField = Literal["prompt", "output", "stderr"]


@dataclass(frozen=True, kw_only=True)
class ApprovedRequest:
    """Makes a turn remote. What it sends was fixed when it was approved, and its work outlasts the daemon."""

    continuity: Continuity
    permit: Callable[[], Awaitable[None]]
    commit: Callable[[Connection, "Turn"], None] | None = None  # joins the transaction that stores the turn
    fingerprint: str = ""  # of the request as the caller made it, before its defaults were filled in


@dataclass(frozen=True, kw_only=True)
class TurnRequest:
    prompt: str = field(repr=False)
    project: str
    agent: str | None = None  # by default, that of the session's last turn
    cwd: Path | None = None  # by default, the session's
    names_cwd: bool = False  # whether a host gave `cwd` itself
    session_id: str | None = None
    key: str | None = None  # starts one turn, however often it is sent
    host: Host | None = None  # to whom the end of the turn is news
    owner: str | None = None  # a Child or a workboard, which vouches for `cwd` and keeps hosts out of the session
    sandbox: Sandbox | None = None
    ceiling: Sandbox = "full-access"  # the host's own
    model: str | None = None
    inputs: Inputs = field(default_factory=Inputs)
    diff: str | None = None  # as the caller named it
    attached: str = field(default="", repr=False)  # that diff, which may have changed when the request is repeated
    details: Json = field(default_factory=dict)  # joins the result
    provider: str = ""  # the digest of its host's provider variables, if it has any
    timeout_sec: float | None = None
    extras: bool = True  # whether extraArgs and extraEnv apply
    mcp: McpServer | None = None
    environment: Environment | None = None
    approved: ApprovedRequest | None = None

    @property
    def text(self) -> str:
        return f"{self.prompt}\n\n{self.attached}" if self.attached else self.prompt

    @property
    def terms(self) -> Json:
        """What its stored turn lacks, and the next daemon would need to run it."""
        plain = {"provider": self.provider, "timeout_sec": self.timeout_sec, "extras": self.extras}
        needs = "capability" if self.mcp else "worktree" if self.environment else "nothing"  # from its owner
        return plain | {"needs": needs, "details": self.details, "inputs": self.inputs.given_inputs}

    @classmethod
    def of_waiting(cls, turn: "Turn", prompt: str) -> "TurnRequest":
        assert turn.waiting
        terms = {name: turn.waiting[name] for name in ("provider", "timeout_sec", "extras", "details")}
        inputs = read_stored(Inputs, json.dumps(turn.waiting["inputs"]))
        return cls(prompt=prompt, project=turn.project, owner=turn.owner, inputs=inputs, **terms)

    @property
    def fingerprint(self) -> str:
        if self.approved:
            return self.approved.fingerprint
        asked = [self.prompt, self.agent, str(self.cwd), self.session_id, self.sandbox, self.model]
        more = self.inputs.given_inputs | ({"diff": self.diff} if self.diff else {})
        return hashlib.sha256(json.dumps([*asked, more] if more else asked).encode()).hexdigest()


@dataclass(frozen=True, kw_only=True)
class Draft:
    """The turn that a request would become now."""

    session_id: str  # empty for a new session
    index: int
    agent: str
    cwd: Path
    sandbox: Sandbox
    model: str | None


@dataclass(frozen=True, kw_only=True)
class Session:
    id: str
    title: str
    cwd: Path
    owner: str | None
    created_at: float
    updated_at: float
    turns: int
    revision: int
    agents: list[str]

    def as_json(self) -> Json:
        return {
            "session_id": self.id,
            "title": self.title,
            "cwd": str(self.cwd),
            "updated_at": datetime.fromtimestamp(self.updated_at, UTC).isoformat(timespec="seconds"),
            "revision": self.revision,
            "turns": self.turns,
            "agents": self.agents,
            **({"owner": self.owner} if self.owner else {}),
        }


@dataclass(frozen=True, kw_only=True)
class Turn:
    session_id: str
    index: int
    project: str
    owner: str | None
    reader: str | None
    key: str | None
    fingerprint: str
    agent: str
    cwd: Path
    sandbox: Sandbox
    model: str | None
    status: TurnStatus
    mark: int
    created_at: float
    prompt_chars: int
    continuity: Continuity | None = None
    native_id: str | None = field(default=None, repr=False)
    started_at: float | None = None
    ended_at: float | None = None
    exit_code: int | None = None
    error: Json | None = None
    usage: Counts | None = None
    totals: Counts | None = None
    details: Json | None = None
    waiting: Json | None = None  # its request's terms, while it is certain that it has not begun
    output_chars: int = 0
    stderr_chars: int = 0

    @property
    def id(self) -> tuple[str, int]:
        return self.session_id, self.index

    @property
    def ended(self) -> bool:
        return self.ended_at is not None

    @property
    def end_key(self) -> str:
        """Of the event that tells of its end."""
        return f"turn-{self.index}"

    def length_of(self, text: TextField) -> int:
        return {"prompt": self.prompt_chars, "output": self.output_chars, "stderr": self.stderr_chars}[text]

    def as_json(self, output: str = "") -> Json:
        """`output` is as much of the start of its output as there is room for."""
        shown: Json = {"session_id": self.session_id, "turn": self.index, "agent": self.agent, "status": self.status}
        shown |= {"sandbox": self.sandbox, "cwd": str(self.cwd)}
        if self.ended_at is None:
            return shown
        shown |= {
            "continuity": self.continuity,
            "duration_ms": round((self.ended_at - (self.started_at or self.ended_at)) * 1000),
            "usage": {name: (self.usage or {}).get(name, "unknown") for name in USAGE_FIELDS},
            "output": output,
            **(self.details or {}),
        }
        if len(output) < self.output_chars:
            shown |= {"output_chars": self.output_chars, "next_offset": len(output)}
        if self.error:
            shown |= {"error": self.error, "exit_code": self.exit_code}
        return shown


@dataclass(frozen=True)
class Outcome:
    """How a turn ended, for the Child, board or collection that it ran for."""

    turn: Turn
    reply: str

    @property
    def was_cut_short(self) -> bool:
        """From outside, through no fault of the agent's."""
        return self.turn.status in ("interrupted", "canceled")

    @property
    def failure(self) -> EvexError | None:
        if self.turn.status == "completed":
            return None
        unfinished = {"code": "TURN_UNFINISHED", "message": f"The turn ended as {self.turn.status}."}
        return EvexError(**self.turn.error or unfinished)
