"""OpenAI's Codex CLI."""

import asyncio
import json
import os
import re
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory

from evex.agents.cli import (
    MCP_NAME,
    MCP_TIMEOUT_SEC,
    MCP_TOKEN_VARIABLE,
    Cli,
    Launch,
    Reader,
    common_arguments,
    out_of_sight,
)
from evex.agents.codex_config import UserConfig
from evex.agents.confinement import (
    AGENT_CONFIGS,
    SHELL_READS_OUTSIDE,
    allowed_hosts,
    secret_paths,
)
from evex.core.backend import Auth, Job
from evex.core.errors import EvexError
from evex.core.model import Json
from evex.core.sandbox import Sandbox

_DISABLED_FEATURES = ("hooks", "apps", "plugins", "unbounded_connection_retries")


class _Reader(Reader):
    def read(self, event: Json) -> None:
        match event:
            case {"type": "thread.started", "thread_id": str(native_id)}:
                self.begin(native_id)
            case {"type": "item.completed", "item": {"type": "agent_message", "text": str(text)}}:
                self.say(text)
            case {"type": "item.started", "item": {"type": str(kind)} as item}:
                self.tell(item.get("command") or item.get("tool") or kind)
            case {"type": "error", "message": str(message)}:
                self.tell(message)
            case {"type": "turn.failed"}:
                self.error = str(event["error"]["message"])
            case {"type": "turn.completed"}:
                self.succeeded = True
                names = ("input_tokens", "cached_input_tokens", "output_tokens")
                self.count({name: event["usage"].get(name) for name in names}, cumulative=names)


class Codex(Cli):
    name = "codex"
    login = "run `codex login`"
    key_variable = "CODEX_API_KEY"
    own_variables = ("CODEX_HOME",)
    limits = (
        SHELL_READS_OUTSIDE,
        "Under workspace-write it can create a .mcp.json where there is none, which Claude Code would offer to run.",
    )
    reader = _Reader
    max_prompt_chars = 2**20 - 1

    def arguments(self, job: Job, launch: Launch) -> list[str]:
        provider, variables = self._provider(launch)
        launch.env |= variables
        config: Json = {
            **UserConfig.read().preferences,
            **provider,
            "approval_policy": "never",
            "web_search": "disabled",
            "analytics.enabled": False,
            "shell_environment_policy.exclude": sorted(
                {self.key_variable, MCP_TOKEN_VARIABLE, *launch.secret_variables, *variables}
            ),
            **_permissions(job, launch),
        }
        if job.reasoning_effort:
            config["model_reasoning_effort"] = job.reasoning_effort
        if job.mcp:
            config[f"mcp_servers.{MCP_NAME}"] = {
                "url": job.mcp.url,
                "bearer_token_env_var": MCP_TOKEN_VARIABLE,
                "default_tools_approval_mode": "approve",
                "tool_timeout_sec": MCP_TIMEOUT_SEC,
                "required": True,
            }
        return [
            *("exec", "--json", "--skip-git-repo-check", "--ignore-user-config", "--ignore-rules"),
            f"--cd={job.cwd}",
            *(f"--disable={feature}" for feature in _DISABLED_FEATURES),
            *(f"--config={key}={_toml(value)}" for key, value in config.items()),
            *common_arguments(job, launch),
            *(["resume", job.native_id] if job.native_id else []),
            "-",
        ]

    def _provider(self, launch: Launch) -> tuple[Json, dict[str, str]]:
        """Its config and its variables. An endpoint in our config replaces the user's whole."""
        if not (url := launch.agent.provider.base_url):
            return UserConfig.read().provider(launch.key)
        key = {"env_key": self.key_variable} if launch.key else {}
        table = {"name": "evex", "base_url": url, "wire_api": "responses", **key}
        return {"model_provider": "evex", "model_providers.evex": table}, {}

    async def auth(self, launch: Launch) -> Auth:
        if launch.agent.provider.base_url or (await asyncio.to_thread(UserConfig.read)).model_provider != "openai":
            return "unknown"  # a local model server needs no login
        return "unauthenticated" if (await launch.ask("login", "status")).returncode else "authenticated"

    def obstacle(self, launch: Launch, sandbox: Sandbox, cwd: Path | None) -> EvexError | None:
        try:
            self._provider(launch)
        except EvexError as error:
            return error
        for path in secret_paths(launch.settings) if sandbox != "full-access" else ():
            if _is_pattern(path):
                return EvexError(
                    "SANDBOX_UNAVAILABLE",
                    f"codex cannot be kept from reading {path}, which it would take for a pattern. "
                    "Have the user move it to a path without * ? [ or ].",
                )
        return None


def _permissions(job: Job, launch: Launch) -> Json:
    """A permission profile, because `--sandbox` cannot deny reads and would override one."""
    if job.sandbox == "full-access":
        return {"sandbox_mode": "danger-full-access"}
    # The built-in profile for writing opens all of /tmp, where other projects and worktrees may be.
    scratch = launch.cleanup.enter_context(TemporaryDirectory(prefix="evex-", ignore_cleanup_errors=True))
    files: Json = {str(Path(scratch).resolve()): "write"}
    profile: Json = {"extends": ":read-only", "filesystem": files}
    config: Json = {"default_permissions": "evex", "permissions.evex": profile}
    variables = {"TMPDIR": scratch}
    if job.sandbox == "workspace-write":
        files[":workspace_roots"] = {".": "write", **dict.fromkeys(_configs_to_guard(job.cwd), "read")}
    if environment := job.environment:
        files |= {str(path): "write" for path in environment.writable}
        files |= {str(path): "read" for path in environment.protected if not _is_pattern(path)}
        files |= {str(path): "deny" for path in out_of_sight(environment, launch) if not _is_pattern(path)}
        # Only behind its proxy does a command get a loopback of its own, on which a test can start a server.
        hosts = dict.fromkeys(allowed_hosts(environment.network), "allow")
        profile["network"] = {"enabled": True, "allow_local_binding": True, "domains": hosts}
        config |= {"features.network_proxy": True, "features.shell_snapshot": False, "allow_login_shell": False}
        script = environment.script
        variables |= {**environment.variables, "BASH_ENV": str(script), "ZDOTDIR": str(script.parent)}
    files |= {str(path): "deny" for path in secret_paths(launch.settings)}
    return {**config, "shell_environment_policy.set": variables}


def _is_pattern(path: Path) -> bool:
    return bool(re.search(r"[*?\[\]]", str(path)))


def _configs_to_guard(cwd: Path) -> list[str]:
    """Its sandbox fails at random on a read-only path that is missing, and always on a link. So name real ones."""
    for name in (".claude", ".gemini"):  # it guards its own folder by itself
        with suppress(OSError):
            (cwd / name).mkdir()
    real = [Path(os.path.realpath(cwd / name)) for name in AGENT_CONFIGS]
    return [str(path.relative_to(cwd)) for path in real if cwd in path.parents and path.exists()]


def _toml(value: object) -> str:
    """One line of TOML, which writes strings, numbers and lists as JSON does."""
    if isinstance(value, dict):
        return "{" + ",".join(f"{_toml(key)}={_toml(item)}" for key, item in value.items()) + "}"
    return json.dumps(value, ensure_ascii=False)
