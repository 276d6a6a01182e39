"""The MCP servers of a turn: ours, and those of `policy.mcpServers` that the caller asked for. Blocks."""

import shlex
from dataclasses import dataclass, field
from pathlib import Path

from evex.agents.launch import MCP_TOKEN_VARIABLE, Launch
from evex.core.backend import Job
from evex.core.model import Json
from evex.settings.local import SharedServer

OURS = "evex"
TIMEOUT_SEC = 600


@dataclass(frozen=True, kw_only=True)
class ToolServer:
    """It holds no secret, so it may stand on a command line."""

    script: Path | None = None  # for /bin/sh
    url: str | None = None
    token_variable: str | None = None
    header_variables: dict[str, str] = field(default_factory=dict)

    def as_json(self) -> Json:
        """As Claude Code and Gemini CLI take it. They fill in the variables."""
        if self.script:
            return {"command": "/bin/sh", "args": [str(self.script)], "timeout": TIMEOUT_SEC * 1000}
        headers = {header: f"${{{variable}}}" for header, variable in self.header_variables.items()}
        headers |= {"Authorization": f"Bearer ${{{self.token_variable}}}"} if self.token_variable else {}
        return {"type": "http", "url": self.url, "timeout": TIMEOUT_SEC * 1000, "headers": headers}


def servers_of(job: Job, launch: Launch) -> dict[str, ToolServer]:
    """Adds the variables that they need to the launch."""
    known = launch.program.settings.policy.mcp_servers
    shared = {name: _shared(f"{number}", known[name], launch) for number, name in enumerate(job.mcp_servers)}
    return shared | ({OURS: ToolServer(url=job.mcp.url, token_variable=MCP_TOKEN_VARIABLE)} if job.mcp else {})


def _shared(label: str, server: SharedServer, launch: Launch) -> ToolServer:
    if server.url:
        carriers = {header: f"EVEX_SERVER_{label}_{number}_SECRET" for number, header in enumerate(server.headers)}
        launch.env |= {carriers[header]: value for header, value in server.headers.items()}
        return ToolServer(url=server.url, header_variables=carriers)
    # It runs outside the sandbox. In the project, `npx` or `python -m` would start what a writer has left there.
    program, *arguments = server.command
    lines = [
        "cd || exit",
        f"unset {' '.join([MCP_TOKEN_VARIABLE, *launch.git_variables, *launch.secret_variables])}",
        *(f"export {shlex.quote(f'{name}={value}')}" for name, value in server.env.items()),
        f"exec {shlex.join([str(Path(program).expanduser()), *arguments])}",
    ]
    (script := launch.private / f"server-{label}.sh").write_text("\n".join(lines), "utf-8")
    return ToolServer(script=script)
