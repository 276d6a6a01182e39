"""Who is calling a tool, and over what."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from pathlib import Path
from uuid import uuid4

from evex.core.capabilities import Capability


@dataclass(kw_only=True)
class Host:
    """A local MCP host or terminal, which acts with the user's own authority."""

    cwd: Path
    # Chosen by the shim, so that it stays the same when the shim reconnects to a restarted daemon.
    connection_id: str = field(default_factory=lambda: uuid4().hex)


Caller = Capability | Host


async def _no_progress(message: str) -> None:
    """For a caller that listens to none."""


@dataclass(frozen=True, kw_only=True)
class Call:
    caller: Caller
    progress: Callable[[str], Awaitable[None]] = _no_progress
