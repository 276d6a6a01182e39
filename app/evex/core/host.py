import time
from dataclasses import dataclass, field
from pathlib import Path
from uuid import uuid4


@dataclass(kw_only=True, eq=False)
class Host:
    """One connection of a local MCP host or a terminal, which acts with the user's own authority."""

    cwd: Path
    # Chosen by the shim, so that it stays the same when the shim reconnects to a restarted daemon.
    connection_id: str = field(default_factory=lambda: uuid4().hex)
    pid: int | None = None  # of the shim: tells a restarted daemon that a host which has not come back yet is alive
    whole_project: bool = False  # watches the news of every host in its project, and takes it from none
    provider_variables: dict[str, str] = field(default_factory=dict, repr=False)  # of a provider that it alone names
    connected: bool = True
    since: float = field(default_factory=time.time)
    project: str | None = None  # worked out on first use
