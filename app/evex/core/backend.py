"""What EVEX asks of anything that runs a turn."""

from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal, Protocol

from evex.core.model import Json
from evex.core.sandbox import Environment, Sandbox

Auth = Literal["authenticated", "unauthenticated", "unknown"]
Counts = dict[str, float]  # some of USAGE_FIELDS; one that is absent is unknown

USAGE_FIELDS = ("input_tokens", "cached_input_tokens", "output_tokens", "cost_usd")


class ResumeFailed(Exception):
    """The agent no longer has its own record of the session. Nothing ran, so the turn can start afresh."""


@dataclass(frozen=True, kw_only=True)
class Health:
    path: str | None = None
    version: str | None = None
    auth: Auth = "unknown"
    problem: str | None = None  # why no turn can run, and the fix
    sandboxes: tuple[Sandbox, ...] = ()
    limits: tuple[str, ...] = ()  # what it cannot enforce


@dataclass(frozen=True, kw_only=True)
class McpServer:
    """EVEX's own server, through which a Child reports. The agent knows it as `evex`."""

    url: str
    token: str = field(repr=False)


@dataclass(frozen=True, kw_only=True)
class Job:
    session_id: str
    turn: int = 0
    prompt: str
    cwd: Path
    sandbox: Sandbox
    mark: int  # for every process of the turn to carry
    model: str | None = None
    reasoning_effort: str | None = None
    add_dirs: Sequence[Path] = ()  # to read
    images: Sequence[Path] = ()
    mcp_servers: Sequence[str] = ()  # names under policy.mcpServers
    provider_variables: Mapping[str, str] = field(default_factory=dict, repr=False)  # of the host that asked
    extras: bool = True  # whether extraArgs and extraEnv apply
    mcp: McpServer | None = None
    environment: Environment | None = None  # of a turn in a worktree of EVEX's
    native_id: str | None = None  # the agent's own session to resume
    totals: Counts = field(default_factory=dict)  # as that session's last turn left them
    permit: Callable[[], Awaitable[None]] | None = None  # of an approved turn: raises if it may no longer send


@dataclass(kw_only=True)
class Report:
    """Filled in as the turn goes, so that one which is cut short keeps what it had."""

    progress: Callable[[str], None]
    remember: Callable[[str], Awaitable[None]]  # starts to store the native id; await it to be sure that it is stored
    output: str = ""
    stderr: str = ""
    exit_code: int | None = None
    usage: Counts = field(default_factory=dict)
    totals: Counts = field(default_factory=dict)  # for an agent that counts from the start of its session
    details: Json = field(default_factory=dict)  # joins the turn's result
    stopped_as: Literal["canceled", "interrupted"] | None = None  # why the task is cancelled, unless for its time-out


class Backend(Protocol):
    max_prompt_chars: int

    async def probe(self) -> Health:
        """Find out whether it can work, without calling a model."""

    async def admit(self, cwd: Path, sandbox: Sandbox) -> None:
        """Raise `EvexError` if it cannot run there or cannot enforce that level."""

    async def run(self, job: Job, report: Report) -> Literal["completed", "waiting"]:
        """Raise `EvexError` if the turn fails. Cancelling the task cancels the turn, and must leave nothing running."""
