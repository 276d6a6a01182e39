"""Tells a Main which checks it can name, in the descriptions of the tools that take them."""

import asyncio
from contextlib import suppress
from pathlib import Path

from evex.core.errors import EvexError
from evex.sessions.places import default_cwd
from evex.settings import CurrentSettings, Settings
from evex.tools.caller import Caller, Host
from evex.worktrees import Worktrees
from evex.worktrees.sources import top_of

_MAX_CHARS = 300


class CheckNames:
    def __init__(self, settings: CurrentSettings, worktrees: Worktrees) -> None:
        self._settings = settings
        self._worktrees = worktrees

    async def for_caller(self, caller: Caller) -> str:
        settings = self._settings()
        if isinstance(caller, Host):
            with suppress(EvexError, OSError):
                project = await self._worktrees.project_in(await asyncio.to_thread(hosts_checkout, settings, caller))
                return f"This project's checks: {', '.join(project.checks) or 'none'}."[:_MAX_CHARS]
        mirrored = {name: entry.checks for name, entry in settings.projects.items() if not name.startswith("/")}
        own = [f"{name} has {', '.join(checks)}" for name, checks in mirrored.items() if checks]
        shared = ", ".join(
            settings.checks if "test" in settings.checks else [*settings.checks, "test, if it has tests"]
        )
        return f"{'; '.join([f'Checks of a project: {shared}', *own])}."[:_MAX_CHARS]


def hosts_checkout(settings: Settings, host: Host) -> Path:
    """Blocks."""
    return top_of(default_cwd(settings, host.cwd))
