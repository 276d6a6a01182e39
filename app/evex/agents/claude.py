"""Anthropic's Claude Code."""

import json
import os
import shutil
import sys
from collections.abc import Sequence
from pathlib import Path
from tempfile import TemporaryDirectory

from evex.agents.claude_config import Restrictions, absolute_pattern, restrictions, users_provider
from evex.agents.cli import (
    MCP_NAME,
    MCP_TOKEN_VARIABLE,
    Cli,
    GiveUp,
    Launch,
    Reader,
    common_arguments,
    http_server,
    out_of_sight,
)
from evex.agents.confinement import AGENT_CONFIGS, SHELL_READS_OUTSIDE, allowed_hosts, secret_paths
from evex.core.backend import Auth, Job
from evex.core.errors import EvexError
from evex.core.model import Json
from evex.core.sandbox import Sandbox
from evex.settings.local import CliAgent

_FLAGS: dict[Sandbox, tuple[str, ...]] = {
    "read-only": ("--restricted", "--permission-mode=dontAsk"),
    "workspace-write": ("--restricted", "--permission-mode=acceptEdits"),
    "full-access": ("--setting-sources=", "--permission-mode=bypassPermissions"),
}
# It retries any HTTP error for three minutes. That is right for an outage, but not for these. A login that can be
# refreshed is by the second attempt, and it waits as long as a rate limit's Retry-After says.
_LAST_ATTEMPT = {401: 2, 403: 2, 429: 4}
_LOGIN_VARIABLE = "CLAUDE_CODE_OAUTH_TOKEN"


class _Reader(Reader):
    def read(self, event: Json) -> None:
        match event:
            case {"type": "system", "subtype": "init", "session_id": str(native_id)}:
                self.begin(native_id)
            case {"type": "system", "subtype": "api_retry", "attempt": int(attempt), "error_status": status}:
                said = f"status {status} ({event.get('error')})"
                if attempt >= _LAST_ATTEMPT.get(status, attempt + 1):
                    raise GiveUp(said)
                self.tell(f"retrying after {said}")
            case {"type": "assistant", "message": {"content": list(blocks)}} if not event.get("error"):
                for block in blocks:
                    if block["type"] == "text":
                        self.say(block["text"])
                    elif block["type"] == "tool_use":
                        target = block["input"].get("command") or block["input"].get("file_path") or ""
                        self.tell(f"{block['name']} {target}")
            case {"type": "result", "is_error": failed}:
                self._finish(event, failed)

    def _finish(self, event: Json, failed: bool) -> None:
        self.succeeded = not failed
        if failed:
            status = f" (status {event['api_error_status']})" if event.get("api_error_status") else ""
            self.error = f"{event.get('result') or '; '.join(event.get('errors', []))}{status}"
        elif event.get("result"):
            self.say(event["result"])
        usage = event["usage"]
        cached = usage.get("cache_read_input_tokens", 0)
        counts = {
            "input_tokens": usage["input_tokens"] + usage.get("cache_creation_input_tokens", 0) + cached,
            "cached_input_tokens": cached,
            "output_tokens": usage["output_tokens"],
            "cost_usd": event.get("total_cost_usd"),
        }
        self.count(counts, cumulative=("cost_usd",))


class Claude(Cli):
    name = "claude"
    login = "run `claude auth login`"
    key_variable = "ANTHROPIC_API_KEY"
    own_variables = ("CLAUDE_CONFIG_DIR", _LOGIN_VARIABLE)
    limits = (
        "Under read-only it has a shell only in a worktree of EVEX's.",
        SHELL_READS_OUTSIDE,
    )
    reader = _Reader
    guarded = (
        *(".bash_profile", ".bashrc", ".profile", ".zprofile", ".zshrc", ".ripgreprc"),
        *(".gitconfig", ".gitmodules", ".idea", ".vscode", *AGENT_CONFIGS),
    )

    def arguments(self, job: Job, launch: Launch) -> list[str]:
        if url := launch.agent.provider.base_url:
            launch.env["ANTHROPIC_BASE_URL"] = url
        launch.env["CLAUDE_CODE_DISABLE_BACKGROUND_TASKS"] = "1"  # it would wait for them after its answer
        arguments = ["--print", "--output-format=stream-json", "--verbose", "--strict-mcp-config", *_FLAGS[job.sandbox]]
        allowed = ["Bash"] if _has_sandboxed_shell(job, launch) else []
        if job.environment:
            launch.env["CLAUDE_ENV_FILE"] = str(job.environment.script)  # it runs before each command
        if job.sandbox != "full-access":
            edits = ["Edit", "Write"] if job.sandbox == "workspace-write" else []
            arguments.append(f"--tools={','.join(['Read', 'Glob', 'Grep', *edits, *allowed])}")
        kept = restrictions(job.cwd)
        arguments.append(f"--settings={self._settings_file(job, launch, kept)}")
        # Its sandbox takes over the rules in a settings file, and not these.
        arguments += [f"--disallowedTools={rule}" for rule in kept.deny_to_tools]
        if job.mcp:
            arguments.append(f"--mcp-config={json.dumps({'mcpServers': http_server(job.mcp.url)})}")
            allowed.append(f"mcp__{MCP_NAME}")
        if (job.cwd / "CLAUDE.md").is_file():  # it goes unread along with the repository's settings
            arguments.append("--append-system-prompt=Read CLAUDE.md in the working directory before you start.")
        options = {"allowedTools": ",".join(allowed), "effort": job.reasoning_effort, "resume": job.native_id}
        arguments += [f"--{name}={value}" for name, value in options.items() if value]
        return [*arguments, *common_arguments(job, launch)]

    def provider_variables(self, agent: CliAgent) -> dict[str, str]:
        return _users_provider(agent)[0]

    def _settings_file(self, job: Job, launch: Launch, kept: Restrictions) -> Path:
        """Not on the command line, since a key helper may spell out its key."""
        settings = _users_provider(launch.agent)[1]
        if job.sandbox != "full-access":
            secrets = secret_paths(launch.settings)
            configs = [job.cwd / name for name in AGENT_CONFIGS]
            protected = job.environment.protected if job.environment else ()
            kept.deny += [*_rules("Read", secrets), *_rules("Edit", [*secrets, *configs, *protected])]
            if _has_sandboxed_shell(job, launch):
                files = {"denyRead": [*kept.deny_read, *secrets], "denyWrite": [*kept.deny_write, *configs]}
                settings["sandbox"] = self._sandbox(job, launch, files)
        settings["permissions"] = {"deny": kept.deny, "ask": kept.ask}
        folder = launch.cleanup.enter_context(TemporaryDirectory(prefix="claude-", dir=launch.settings.state_dir))
        (file := Path(folder, "settings.json")).write_text(json.dumps(settings))
        return file

    def _sandbox(self, job: Job, launch: Launch, files: dict[str, list[Path]]) -> Json:
        if environment := job.environment:
            # Its sandbox opens the working directory unless it is told otherwise.
            is_closed = job.sandbox == "read-only" and environment.top not in environment.writable
            files["denyWrite"] += [*environment.protected, *([job.cwd] if is_closed else [])]
            files["denyRead"] += out_of_sight(environment, launch)
            files["allowWrite"] = list(environment.writable)
        hidden = {self.key_variable, _LOGIN_VARIABLE, MCP_TOKEN_VARIABLE, *launch.secret_variables}
        sandbox: Json = {
            "enabled": True,
            "failIfUnavailable": True,
            "allowUnsandboxedCommands": False,
            "autoAllowBashIfSandboxed": True,
            "filesystem": {rule: list(map(str, paths)) for rule, paths in files.items()},
            "credentials": {"envVars": [{"name": name, "mode": "deny"} for name in sorted(hidden)]},
        }
        if environment:
            sandbox["network"] = {"allowedDomains": allowed_hosts(environment.network), "allowLocalBinding": True}
        return sandbox

    async def auth(self, launch: Launch) -> Auth:
        return "unauthenticated" if (await launch.ask("auth", "status")).returncode else "authenticated"

    def obstacle(self, launch: Launch, sandbox: Sandbox, cwd: Path | None) -> EvexError | None:
        reason = None
        if sys.platform == "win32":
            reason = "it has no sandbox on Windows" if sandbox == "workspace-write" else None
        elif sandbox == "full-access" and os.geteuid() == 0:
            reason = "it refuses full access as root"
        elif sandbox == "workspace-write" and (missing := _missing_for_sandbox(launch)):
            reason = f"its sandbox needs {' and '.join(missing)} to be installed"
        if reason is None:
            return None
        return EvexError(
            "SANDBOX_UNAVAILABLE", f"claude cannot run as {sandbox}: {reason}. Use another level or agent."
        )


def _missing_for_sandbox(launch: Launch) -> list[str]:
    needed = ("bwrap", "socat") if sys.platform == "linux" else ()
    return [tool for tool in needed if not shutil.which(tool, path=launch.env["PATH"])]


def _has_sandboxed_shell(job: Job, launch: Launch) -> bool:
    if job.sandbox == "read-only":
        return bool(job.environment) and not _missing_for_sandbox(launch)
    return job.sandbox == "workspace-write"


def _users_provider(agent: CliAgent) -> tuple[dict[str, str], Json]:
    """An endpoint in our config replaces it whole, so that no key of one goes to the other."""
    return ({}, {}) if agent.provider.base_url else users_provider()


def _rules(tool: str, paths: Sequence[Path]) -> list[str]:
    return [f"{tool}({absolute_pattern(path)})" for path in paths]
