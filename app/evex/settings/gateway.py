"""Settings of Missions and of the OpenHands path."""

from typing import Self

from pydantic import Field, model_validator

from evex.core.model import Json
from evex.core.sandbox import Sandbox
from evex.settings.section import HttpUrl, Section


class OpenHandsSection(Section):
    url: HttpUrl | None = None
    """The agent server. Also `OPENHANDS_URL`. Without it the OpenHands path is off."""
    public_url: HttpUrl | None = None
    """The base of links for people. Also `OPENHANDS_PUBLIC_URL`."""
    agent_profile: str | None = None
    """The name of the agent profile that Children run. By default, the server's active profile."""
    agent: Json | None = Field(None, repr=False)
    """An agent object to pass through, in place of a profile."""
    runtime_environment: Json | None = Field(None, repr=False)
    """The MCP server that the `runtime_environment` capability grants, such as `{"url": ...}`."""

    max_iterations: int = Field(500, ge=1)
    """How many steps a Child may take in one turn."""
    local_children: Sandbox | None = None
    """Lets an OpenHands Main have local Children, with at most this sandbox."""

    @model_validator(mode="after")
    def _one_agent(self) -> Self:
        if self.agent and self.agent_profile:
            raise ValueError("agent and agentProfile are both set; keep one")
        return self


class MissionLimits(Section):
    max_body_bytes: int = Field(8 * 2**20, ge=2**16)
    """The largest HTTP request body."""
    max_children_per_main: int = Field(64, ge=1)
    """How many Children one Main may have at work or queued."""
    max_capability_lifetime_sec: int = Field(7 * 86400, ge=1)
    """How long after it was issued a capability can be kept alive by renewals."""
    child_capability_sec: int = Field(86400, ge=1)
    """How long a Child's capability lasts after it starts or is resumed."""
    child_turn_sec: int = Field(7200, ge=1)
    """How long one turn of a Child on OpenHands may run."""
    local_child_turn_sec: int = Field(7200, ge=1)
    """How long one turn of a local Child may run."""
    child_start_sec: int = Field(3600, ge=1)
    """How long a queued Child may wait to start before its Main is told that it could not."""
