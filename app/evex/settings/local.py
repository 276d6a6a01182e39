"""Settings of the local path."""

import re
from pathlib import Path
from typing import Annotated, Literal, Self

from pydantic import AfterValidator, ConfigDict, Field, model_validator

from evex.core.sandbox import Sandbox
from evex.settings.manus import CostCap, ManusAccount, RemoteEgress
from evex.settings.section import AbsolutePath, HttpUrl, Section

MAX_TURN_SEC = 7200

Toolset = Literal["delegation", "missions", "workboards", "diagnostics"]


class Defaults(Section):
    timeout_sec: int = Field(600, ge=1, le=MAX_TURN_SEC)
    """How long a turn may run."""
    sandbox: Sandbox = "read-only"
    """The sandbox of a turn that asks for none."""
    cwd: AbsolutePath | None = None
    """Where a turn runs if it names no directory and its host is outside the allowed roots."""


class SharedServer(Section):
    command: tuple[str, ...] = ()
    """The program and its arguments. It starts in your home folder, outside the sandbox."""
    env: dict[str, str] = Field(default_factory=dict, repr=False)
    """Variables for that program."""
    url: HttpUrl | None = None
    """The address of a server that speaks streamable HTTP."""
    headers: dict[str, str] = Field(default_factory=dict, repr=False)
    """Sent to that address."""

    @model_validator(mode="after")
    def _one_transport(self) -> Self:
        if bool(self.command) == bool(self.url) or (self.env and self.url) or (self.headers and self.command):
            raise ValueError("give either a command, with any env, or a url, with any headers")
        return self


def _plain_name(name: str, *, of: str, reserved: str) -> str:
    if name == reserved or not re.fullmatch(r"[a-z][a-z0-9-]{0,31}", name):
        raise ValueError(f"name {of} with up to 32 lower-case letters, digits and hyphens, and not {reserved}")
    return name


def _server_name(name: str) -> str:
    # The CLIs put it in the names of tools, and split those at underscores.
    return _plain_name(name, of="a server", reserved="evex")


class Policy(Section):
    sandbox_ceiling: Sandbox = "workspace-write"
    """The most access that any turn may have."""
    above_host_sandbox: bool = False
    """Whether a host that reports its own sandbox, as Codex does, may delegate more access than it has."""
    readable: tuple[AbsolutePath, ...] = ()
    """More paths that every sandboxed agent may read."""
    mcp_servers: dict[Annotated[str, AfterValidator(_server_name)], SharedServer] = Field(default_factory=dict)
    """The MCP servers that a call may give its agent, by name."""
    remote_egress: RemoteEgress = Field(default_factory=RemoteEgress)
    cumulative_remote_cost: CostCap | None = None
    """Caps what approved remote calls may add up to."""


class ModelProvider(Section):
    base_url: HttpUrl | None = None
    """A model endpoint to use in place of the vendor's."""
    api_key_env: str | None = None
    """The variable that holds the API key to use in place of the CLI's login."""
    api_key_file: AbsolutePath | None = None
    """A file that holds that key. It is read for each turn."""
    env: dict[str, str] = Field(default_factory=dict, repr=False)
    """Other variables that the provider needs. Unlike `extraEnv`, every turn gets them."""

    @model_validator(mode="after")
    def _one_key(self) -> Self:
        if self.api_key_env and self.api_key_file:
            raise ValueError("apiKeyEnv and apiKeyFile are both set; keep one")
        return self


class Agent(Section):
    enabled: bool = False
    """Whether turns may run on this agent."""
    default_model: str | None = None
    """The model of a turn that names none. By default, the agent's own choice."""
    sandbox_ceiling: Sandbox = "full-access"
    """Lowers `policy.sandboxCeiling` for this agent."""


class CliAgent(Agent):
    kind: str | None = None
    """`codex`, `claude` or `gemini`. An agent with another id than these must name one."""
    bin: str | None = Field(None, min_length=1)
    """The program: a name on PATH or a path. By default, the name of its kind."""
    provider: ModelProvider = Field(default_factory=ModelProvider)
    extra_args: tuple[str, ...] = ()
    """Added to the command line of delegated turns. They can weaken the sandbox."""
    extra_env: dict[str, str] = Field(default_factory=dict, repr=False)
    """Added to the environment of delegated turns."""


class DefaultCliAgent(CliAgent):
    enabled: bool = True
    """Whether turns may run on this agent."""


class ManusAgent(Agent, ManusAccount):
    pass


class AgentSections(Section):
    """Any other id is one more local agent, such as Codex on a second provider."""

    model_config = ConfigDict(extra="allow")
    __pydantic_extra__: dict[str, DefaultCliAgent] = Field(init=False)

    codex: DefaultCliAgent = Field(default_factory=DefaultCliAgent)
    claude: DefaultCliAgent = Field(default_factory=DefaultCliAgent)
    gemini: CliAgent = Field(default_factory=CliAgent)
    manus: ManusAgent = Field(default_factory=ManusAgent)

    @classmethod
    def takes_key(cls, key: object, value: object) -> bool:
        """Without a `kind` it is more likely a slip than another agent."""
        if not (isinstance(value, dict) and value.get("kind")):
            return False
        _plain_name(str(key), of="an agent", reserved="openhands")
        return True

    @model_validator(mode="after")
    def _known_ids_keep_their_kind(self) -> Self:
        for name, kind in self.local_kinds.items():
            if name in AgentSections.model_fields and kind != name:
                raise ValueError(f"{name} is always of the kind {name}; give the {kind} agent another id")
        return self

    @property
    def local_kinds(self) -> dict[str, str]:
        return {name: agent.kind or name for name, agent in self if isinstance(agent, CliAgent)}

    def of(self, name: str) -> Agent:
        """OpenHands, and a backend that an embedding host supplied, have no section and are on."""
        agent: Agent | None = dict(self).get(name)
        return agent or Agent(enabled=True)


class LocalLimits(Section):
    max_concurrent_turns: int = Field(8, ge=1)
    """How many turns run at once; the rest queue."""
    max_queued_turns: int = Field(256, ge=1)
    """How many turns may queue; more are refused."""
    max_output_bytes: int = Field(32 * 2**20, ge=2**16)
    """The longest line that an agent may print, and the longest answer."""


class LocalSettings(Section):
    allowed_roots: tuple[AbsolutePath, ...] = ()
    """The directories that local agents may work in. Without any, the local path is off."""
    state_dir: AbsolutePath = Field(Path("~/.agent-bridge"), validate_default=True)
    """Holds the database and the keys of the local path."""
    defaults: Defaults = Field(default_factory=Defaults)
    policy: Policy = Field(default_factory=Policy)
    agents: AgentSections = Field(default_factory=AgentSections)
    handoff_max_chars: int = Field(24_000, ge=1000, le=1_000_000)
    """The longest transcript that is put in front of a prompt."""
    toolsets: tuple[Toolset, ...] = ("delegation", "missions", "workboards", "diagnostics")
    """The groups of tools that a local host sees."""

    @model_validator(mode="after")
    def _egress_inside_roots(self) -> Self:
        for root in self.policy.remote_egress.allowed_roots:
            if not any(map(root.is_relative_to, self.allowed_roots)):
                raise ValueError(f"policy.remoteEgress.allowedRoots: {root} is outside the top-level allowedRoots")
        return self
