"""Works out what `evex setup` would change, and changes nothing."""

import os
import shutil
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from evex.cli.setup.documents import look_up
from evex.cli.setup.edits import FileChange, change_of
from evex.cli.setup.hosts import known_hosts
from evex.core.errors import EvexError
from evex.settings.load import settings_from
from evex.settings.local import AgentSections, CliAgent
from mcp_bridge.config import ConfigSource


@dataclass(frozen=True)
class SetupPlan:
    changes: list[FileChange]
    notes: list[str]


def make_plan(config: Path, roots: Sequence[Path], hosts: Sequence[str], enable: Sequence[str]) -> SetupPlan:
    values = ConfigSource(config).read() if config.exists() else {}
    settings = settings_from(values, config)
    added = dict.fromkeys(root.expanduser().resolve() for root in roots)
    if missing := [root for root in added if not root.is_dir()]:
        raise EvexError("ROOT_MISSING", f"{missing[0]} is not a directory. Give --root a folder of your projects.")
    written = [*values.get("allowedRoots", []), *(str(root) for root in added if root not in settings.allowed_roots)]
    if not written:
        raise EvexError("ROOT_MISSING", "Agents need a folder to work in. Name one with --root DIR.")

    wanted: dict[tuple[str, ...], object] = {("allowedRoots",): written}
    if settings.defaults.cwd is None:  # Claude Desktop starts its servers in no particular directory
        wanted["defaults", "cwd"] = written[0]
    notes = []
    agents = {
        name: agent for name in AgentSections.model_fields if isinstance(agent := settings.agents.of(name), CliAgent)
    }
    _require_known("--enable", enable, list(agents))
    for name, agent in agents.items():
        configured = shutil.which(os.path.expanduser(agent.bin)) if agent.bin else None
        if found := configured or shutil.which(name):
            if not (configured and agent.bin and os.sep in agent.bin):
                wanted["agents", name, "bin"] = os.path.abspath(found)  # links stay: updates replace their targets
            if name in enable:
                wanted["agents", name, "enabled"] = True
            elif not agent.enabled:
                notes.append(f"{name} is installed but off as an agent. Turn it on with --enable {name}.")
        elif name in enable:
            raise EvexError("AGENT_NOT_FOUND", f"{name} is not on PATH. Install it, then run this again.")
        else:
            notes.append(f"{name} is not on PATH. Once it is, run `evex setup --enable {name}`.")
            if agent.enabled and look_up(values, ("agents", name, "enabled")) is None:
                wanted["agents", name, "enabled"] = False

    _require_known("--host", hosts, [host.name for host in known_hosts()])
    chosen = [host for host in known_hosts() if (host.name in hosts if hosts else host.installed)]
    if not chosen:
        notes.append("No MCP host was found. Name one with --host.")
    changes = [change_of(config, wanted), *(host.register(config) for host in chosen)]
    return SetupPlan([change for change in changes if change.edits], notes)


def _require_known(option: str, given: Sequence[str], known: list[str]) -> None:
    if unknown := [name for name in given if name not in known]:
        raise EvexError("INVALID_ARGUMENTS", f"{option} does not take {unknown[0]!r}. Use {', '.join(known)}.")
