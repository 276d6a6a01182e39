"""Settings of the local path."""

from pathlib import Path

from pydantic import Field

from evex.core.sandbox import Sandbox
from evex.settings.section import AbsolutePath, Section


class Defaults(Section):
    timeout_sec: int = Field(600, ge=1, le=7200)
    """How long a turn may run."""
    sandbox: Sandbox = "read-only"
    """The sandbox of a turn that asks for none."""
    cwd: AbsolutePath | None = None
    """Where a turn runs if it names no directory."""


class Policy(Section):
    sandbox_ceiling: Sandbox = "workspace-write"
    """The most access that any turn may have."""


class LocalLimits(Section):
    max_concurrent_turns: int = Field(8, ge=1)
    """How many turns run at once; the rest queue."""


class LocalSettings(Section):
    allowed_roots: tuple[AbsolutePath, ...] = ()
    """The directories that local agents may work in. Without any, the local path is off."""
    state_dir: AbsolutePath = Field(Path("~/.agent-bridge"), validate_default=True)
    """Holds the database and the keys of the local path."""
    defaults: Defaults = Field(default_factory=Defaults)
    policy: Policy = Field(default_factory=Policy)
