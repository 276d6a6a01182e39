"""Everything that a user can set."""

from collections.abc import Callable
from pathlib import Path

from platformdirs import user_data_path
from pydantic import Field, PrivateAttr

from evex.settings.gateway import MissionLimits, OpenHands
from evex.settings.local import LocalLimits, LocalSettings
from evex.settings.secrets import Secrets
from evex.settings.server import Server
from evex.settings.workspace import Check, ProjectEntry, ProjectName, Workspace
from mcp_bridge.address import Address


class Limits(MissionLimits, LocalLimits):
    """Sizes and concurrency."""

    max_concurrent_checks: int = Field(4, ge=1)
    """How many checks and set-ups run at once; the rest wait."""
    keep_days: int | None = Field(None, ge=1, le=36_500)
    """How long finished history stays in the database; by default, for ever."""


class Settings(LocalSettings):
    server: Server = Field(default_factory=Server)
    workspace: Workspace = Field(default_factory=Workspace)
    openhands: OpenHands = Field(default_factory=OpenHands)
    checks: dict[str, Check] = Field(default_factory=dict)
    """Commands that Missions and work items may ask for by name, in any project."""
    projects: dict[ProjectName, ProjectEntry] = Field(default_factory=dict)
    """By path or `owner/name`: what to use in place of what EVEX derives from a project's files."""
    limits: Limits = Field(default_factory=Limits)

    # Private, so that no config file can set them and no dump shows them.
    _secrets: Secrets = PrivateAttr(default_factory=Secrets)
    _file: Path | None = PrivateAttr(None)

    @property
    def secrets(self) -> Secrets:
        return self._secrets

    @property
    def file(self) -> Path | None:
        """The config file that these settings came from."""
        return self._file

    @property
    def workspace_root(self) -> Path:
        default = Path("/home/openhands/workspace") if self.openhands.url else user_data_path("evex")
        return self.workspace.root or default

    @property
    def address(self) -> Address | None:
        """Where shims find the service. With only the OpenHands path there is no socket unless one is named."""
        state_dir = str(self.state_dir) if self.allowed_roots else None
        socket = str(self.server.socket) if self.server.socket else None
        return Address(state_dir, socket) if state_dir or socket else None

    def with_sources(self, *, secrets: Secrets, file: Path | None = None) -> "Settings":
        settings = self.model_copy()
        settings._secrets, settings._file = secrets, file
        return settings


# The config can be reloaded in place, so long-lived objects ask for it each time.
CurrentSettings = Callable[[], Settings]
