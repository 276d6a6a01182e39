"""Tells a Main which checks it can name, in the descriptions of the tools that take them."""

import asyncio
from contextlib import suppress
from pathlib import Path

from evex.core.errors import EvexError
from evex.core.host import Host
from evex.core.operations import Caller
from evex.settings import CurrentSettings, Settings
from evex.system.cwd import default_cwd
from evex.system.git import top_of
from evex.worktrees.service import Worktrees

_MAX_CHARS = 300
_PATIENCE_SEC = 0.5  # Codex goes on without a server whose tools take a second


async def check_names(current: CurrentSettings, worktrees: Worktrees, caller: Caller) -> str:
    settings = current()
    if isinstance(caller, Host):
        with suppress(EvexError, OSError):
            async with asyncio.timeout(_PATIENCE_SEC):
                project = await worktrees.project_in(await asyncio.to_thread(hosts_checkout, settings, caller))
            return f"This project's checks: {', '.join(project.checks) or 'none'}."[:_MAX_CHARS]
    shared = [*settings.checks] if "test" in settings.checks else [*settings.checks, "test (where EVEX finds tests)"]
    mirrored = {name: entry.checks for name, entry in settings.projects.items() if not name.startswith("/")}
    own = "".join(f" For {name}: {', '.join(checks)}." for name, checks in mirrored.items() if checks)
    return f"Checks: {', '.join(shared)}.{own}"[:_MAX_CHARS]


def hosts_checkout(settings: Settings, host: Host) -> Path:
    """Blocks."""
    return top_of(default_cwd(settings, host.cwd))
