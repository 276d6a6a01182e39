"""OpenAI's Codex CLI."""

import asyncio
import json
import os
import sys
from collections.abc import Iterable, Mapping
from pathlib import Path

from evex.agents.cli import Cli
from evex.agents.codex_config import CodexConfig, UserConfig, read_config
from evex.agents.codex_rules import home_with, narrowing_rules, would_use_a_proxy
from evex.agents.inputs import copy_image
from evex.agents.instructions import of_the_project, refuse_links_out, sections, skill_list
from evex.agents.launch import MCP_TOKEN_VARIABLE, Launch, Program, allowed_hosts
from evex.agents.patterns import is_pattern
from evex.agents.place import Place
from evex.agents.reader import Reader
from evex.agents.saved_variables import saved_for_codex
from evex.agents.servers import TIMEOUT_SEC, ToolServer, servers_of
from evex.agents.traces import make_empty_folders
from evex.agents.variables import NETWORK_VARIABLES, codex_folder
from evex.core.backend import Auth, Job
from evex.core.errors import EvexError
from evex.core.model import Json
from evex.core.sandbox import Sandbox
from evex.settings.local import CliAgent
from evex.system.files import is_inside, real

_DISABLED_FEATURES = ("hooks", "apps", "plugins", "unbounded_connection_retries")
# Linux takes 128 KiB in one argument, and Windows 32 KiB in all.
_MAX_ARGUMENT_BYTES = 20_000 if sys.platform == "win32" else 120_000
_CUT = "\n\n[Cut here. Read the rest in the AGENTS.md files of this folder and those above it.]"
_INSTRUCTIONS = ("AGENTS.override.md", "AGENTS.md")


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
    kind = "codex"
    login = "run `codex login`"
    lost_session = "no rollout found for thread id|failed to read session metadata.* is empty"
    key_variable = "CODEX_API_KEY"
    own_variables = ("CODEX_HOME",)
    reader = _Reader
    max_prompt_chars = 2**20 - 1

    def arguments(self, job: Job, launch: Launch) -> list[str]:
        own, servers = read_config(launch.place), servers_of(job, launch)
        provider, variables = self._provider(launch.program, own.user)
        launch.env |= variables
        config: Json = {
            **_instructed(own, job, launch),
            **provider,
            "approval_policy": "never",
            "web_search": "disabled",
            "analytics.enabled": False,
            "shell_environment_policy.exclude": sorted(
                {self.key_variable, MCP_TOKEN_VARIABLE, *launch.secret_variables, *variables}
                | saved_for_codex().keys() - NETWORK_VARIABLES
            ),
            **_permissions(job, launch, own),
            **{f"mcp_servers.{name}": _server(server) for name, server in servers.items()},
        }
        if job.reasoning_effort:
            config["model_reasoning_effort"] = job.reasoning_effort
        return [
            *("exec", "--json", "--skip-git-repo-check", "--ignore-user-config", *_rules(own, job, launch)),
            f"--cd={job.cwd}",
            *(f"--disable={feature}" for feature in _DISABLED_FEATURES),
            *(f"--config={key}={_toml(value)}" for key, value in config.items()),
            *launch.common_arguments(job),
            *(["resume", job.native_id] if job.native_id else []),
            *(f"--image={copy_image(image, launch.scratch / str(number))}" for number, image in enumerate(job.images)),
            "-",
        ]

    def provider_variables(self, agent: CliAgent, users: Mapping[str, str]) -> dict[str, str]:
        return saved_for_codex()

    def own_files(self, place: Place) -> list[Path]:
        folders = (codex_folder() / "skills", Path.home() / ".agents/skills")
        return [*folders, *(skill for folder in folders for skill in folder.glob("*"))]  # each may be a link

    def _provider(self, program: Program, user: UserConfig) -> tuple[Json, dict[str, str]]:
        """Its config and its variables. An endpoint in our config replaces the user's whole."""
        if not (url := program.agent.provider.base_url):
            return user.provider(program.key)
        key = {"env_key": self.key_variable} if program.key else {}
        table = {"name": "evex", "base_url": url, "wire_api": "responses", **key}
        return {"model_provider": "evex", "model_providers.evex": table}, {}

    async def auth(self, program: Program) -> Auth:
        if program.agent.provider.base_url or (await asyncio.to_thread(UserConfig.read)).model_provider != "openai":
            return "unknown"  # a local model server needs no login
        return "unauthenticated" if (await program.ask("login", "status")).returncode else "authenticated"

    def obstacle(self, program: Program, sandbox: Sandbox, cwd: Path | None) -> EvexError | None:
        try:
            self._provider(program, UserConfig.read())
        except EvexError as error:
            return error
        return None


def _instructed(own: CodexConfig, job: Job, launch: Launch) -> Json:
    """It loads the project's instructions itself, but not those that only the user's checkout has."""
    place, may_read, config = launch.place, of_the_project(launch.place, launch.access), dict(own.preferences)
    names = [*_INSTRUCTIONS, *config.get("project_doc_fallback_filenames", ())]
    refuse_links_out((folder / name for folder in place.folders for name in names), may_read)
    first = (next((f for name in names for f in place.versions(folder / name)), None) for folder in place.folders)
    # Its sandbox puts a `.git` in a folder that it may write, which it then takes for the project's top.
    is_below = job.sandbox == "workspace-write" and place.cwd != place.top
    config |= {"project_root_markers": []} if is_below else {}
    loaded = [place.cwd] if is_below else place.folders
    lacking = sections((file for file in first if file and file.parent not in loaded), may_read, set(), depth=0)
    above = [folder / name for folder in place.folders if folder not in loaded for name in (".agents", ".codex")]
    off = [each for each in config.get("skills", {}).get("config", ()) if each.get("enabled") is False]
    skills = skill_list(
        file
        for folder in above
        for file in sorted(folder.glob("skills/*/SKILL.md"))
        if may_read(real(file))
        and not any(each.get("path") == str(file) or each.get("name") == file.parent.name for each in off)
    )
    more = [f"You may also read these folders: {json.dumps(list(map(str, job.add_dirs)))}"] if job.add_dirs else []
    if text := "\n\n".join(filter(None, [config.get("developer_instructions"), *more, *skills, *lacking])):
        config["developer_instructions"] = _fit_for_an_argument(text)
    return config


def _fit_for_an_argument(text: str) -> str:
    kept = text
    while len(_toml(kept).encode(errors="replace")) > _MAX_ARGUMENT_BYTES:
        kept = kept[: len(kept) * 9 // 10]
    return text if kept == text else kept + _CUT


def _rules(own: CodexConfig, job: Job, launch: Launch) -> list[str]:
    if not ((rules := narrowing_rules(launch.place)) or would_use_a_proxy(job)):
        return ["--ignore-rules"]
    if own.user.cli_auth_credentials_store in ("keyring", "auto") and not (codex_folder() / "auth.json").exists():
        what = "the rules that forbid commands" if rules else "EVEX's address in the NO_PROXY of its .env"
        raise EvexError(
            "SANDBOX_UNAVAILABLE",
            f"codex cannot keep {what} while its login is in the keyring. "
            'Have the user set cli_auth_credentials_store to "file" and log in again, or use another agent.',
        )
    launch.env["CODEX_HOME"] = str(home_with(rules))
    return []


def _permissions(job: Job, launch: Launch, own: CodexConfig) -> Json:
    """A permission profile, because `--sandbox` cannot deny reads and would override one."""
    if job.sandbox == "full-access":
        return {"sandbox_mode": "danger-full-access"}
    access, environment = launch.access, job.environment
    _require_plain(_as_named(path, job.cwd) for path in (*job.add_dirs, *access.hidden))
    rights = dict.fromkeys((*access.readable, job.cwd), "read")
    rights[launch.scratch] = "write"  # the built-in profile opens all of /tmp, where other projects may be
    profile: Json = {}
    config: Json = {"default_permissions": "evex", "permissions.evex": profile}
    variables = {"TMPDIR": str(launch.scratch), **launch.git_variables}
    if environment:
        rights |= dict.fromkeys(environment.writable, "write") | dict.fromkeys(environment.protected, "read")
        # Only behind its proxy does a command get a loopback of its own, on which a test can start a server.
        hosts = dict.fromkeys(allowed_hosts(environment.network), "allow")
        profile["network"] = {"enabled": True, "allow_local_binding": True, "domains": hosts}
        config |= {"features.network_proxy": True, "features.shell_snapshot": False, "allow_login_shell": False}
        script = environment.script
        variables |= {**environment.variables, "BASH_ENV": str(script), "ZDOTDIR": str(script.parent)}
        rights[job.cwd] = "write" if is_inside(job.cwd, environment.writable) else "read"
    if guard := launch.guard:
        # Its sandbox fails at random on a read-only path that is missing. It guards `.codex` and `.git` by itself.
        closed = [*make_empty_folders(job.cwd, (".claude", ".gemini")), *guard.protected]
        closed = [path for path in closed if not path.is_relative_to(job.cwd / ".git")]
        rights |= dict.fromkeys((job.cwd, *guard.pinned), "write") | dict.fromkeys(closed, "read")
        _require_plain(_as_named(path, job.cwd) for path in closed)
    rights |= dict.fromkeys(access.hidden, "deny")
    for folder, pattern in own.denied:
        # A pattern for any depth holds below the workspace too, whichever folder above it was written for.
        places = [folder / pattern, *([job.cwd / pattern] if pattern.startswith("**/") else [])]
        paths = (Path(os.path.normpath(path)) for path in places)
        rights |= {
            path: "deny" for path in paths if is_inside(path, access.readable) and not job.cwd.is_relative_to(path)
        }
    # Only as the workspace can a path with brackets in it be opened.
    inside = {str(path.relative_to(job.cwd)): right for path, right in rights.items() if path.is_relative_to(job.cwd)}
    others = {path: right for path, right in rights.items() if not path.is_relative_to(job.cwd)}
    outside = {str(path): right for path, right in others.items() if right == "deny" or not is_pattern(path)}
    profile["filesystem"] = {":minimal": "read", **outside, ":workspace_roots": inside}
    return {**config, "shell_environment_policy.set": variables}


def _as_named(path: Path, cwd: Path) -> Path:
    return path.relative_to(cwd) if path.is_relative_to(cwd) else path


def _require_plain(paths: Iterable[Path]) -> None:
    if odd := next(filter(is_pattern, paths), None):
        raise EvexError(
            "SANDBOX_UNAVAILABLE",
            f"codex cannot be given rules for {odd}, which it would take for a pattern. "
            "Use another agent, or have the user move it to a path without * ? [ or ].",
        )


def _server(server: ToolServer) -> Json:
    if server.script:
        way: Json = {"command": "/bin/sh", "args": [str(server.script)], "env_vars": list(NETWORK_VARIABLES)}
    else:
        way = {"url": server.url, "env_http_headers": server.header_variables}
        way |= {"bearer_token_env_var": server.token_variable} if server.token_variable else {}
    return {**way, "default_tools_approval_mode": "approve", "tool_timeout_sec": TIMEOUT_SEC, "required": True}


def _toml(value: object) -> str:
    """One line of TOML, which writes strings and numbers as JSON does."""
    if isinstance(value, dict):
        return "{" + ",".join(f"{_toml(key)}={_toml(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list):
        return f"[{', '.join(map(_toml, value))}]"
    return json.dumps(value, ensure_ascii=False)


BACKEND = Codex
