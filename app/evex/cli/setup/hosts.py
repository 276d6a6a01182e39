"""Where each MCP host keeps its list of servers."""

import os
import shutil
import sys
from dataclasses import dataclass
from pathlib import Path

from platformdirs import user_config_path

from evex.cli.setup.documents import look_up
from evex.cli.setup.edits import FileChange, change_of, read_values
from evex.core.errors import EvexError
from evex.core.model import Json
from evex.system.scripts import own_script

SERVER_NAME = "evex"
CODEX_GRACE_MS = 15_000

# The daemon takes its environment from the host that starts it, and some hosts pass on next to nothing.
_LOCATIONS = ("CODEX_HOME", "CLAUDE_CONFIG_DIR", "GEMINI_CLI_HOME", "XDG_DATA_HOME")


@dataclass(frozen=True)
class McpHost:
    name: str
    title: str
    file: Path
    section: str = "mcpServers"

    @property
    def installed(self) -> bool:
        return self.file.parent.is_dir() if self.name == "desktop" else bool(shutil.which(self.name))

    def registration(self) -> Json | None:
        entry = look_up(read_values(self.file), (self.section, SERVER_NAME))
        return entry if isinstance(entry, dict) else None

    def register(self, config: Path) -> FileChange:
        existing = self.registration() or {}
        if existing and "command" not in existing:
            raise EvexError(
                "NAME_TAKEN",
                f"{self.file} has a remote server named {SERVER_NAME}. Rename it, or name other hosts with --host.",
            )
        command, *arguments = _shim()
        folders = dict.fromkeys(folder for folder in os.get_exec_path() if os.path.isabs(folder))
        env = {"PATH": os.pathsep.join(folders)} | {name: os.environ[name] for name in _LOCATIONS if name in os.environ}
        entry = existing | {"command": command, "args": [*arguments, "--config", str(config)]}
        keys = self.section, SERVER_NAME
        wanted: dict[tuple[str, ...], object] = {keys: entry | {"env": (existing.get("env") or {}) | env}}
        if self.name == "codex":
            # Headless Codex goes on without the tools of a server that takes over a second, as a cold daemon can.
            grace = "mcp_optional_startup_grace_ms"
            wanted[grace,] = max(CODEX_GRACE_MS, read_values(self.file).get(grace, 0))
        return change_of(self.file, wanted, ours=keys)


def known_hosts() -> list[McpHost]:
    def folder(variable: str, default: str) -> Path:
        return Path(os.environ.get(variable) or default).expanduser()

    desktop = user_config_path("Claude", appauthor=False, roaming=True)
    return [
        McpHost("claude", "Claude Code", folder("CLAUDE_CONFIG_DIR", "~") / ".claude.json"),
        McpHost("codex", "Codex", folder("CODEX_HOME", "~/.codex") / "config.toml", "mcp_servers"),
        McpHost("gemini", "Gemini CLI", folder("GEMINI_CLI_HOME", "~") / ".gemini/settings.json"),
        McpHost("desktop", "Claude Desktop", desktop / "claude_desktop_config.json"),
    ]


def _shim() -> list[str]:
    return [own_script("evex"), "serve", "--stdio"] if sys.platform == "win32" else [own_script("agent-bridge")]
