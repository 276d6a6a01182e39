"""Anthropic's Claude Code."""

import asyncio
import base64
import json
import os
import shutil
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path

from evex.agents.claude_config import (
    Restrictions,
    absolute_pattern,
    pinned_variables,
    preferences,
    restrictions,
    users_provider,
)
from evex.agents.claude_instructions import instructions, users_skills
from evex.agents.cli import Cli
from evex.agents.inputs import read_image
from evex.agents.instructions import of_the_project
from evex.agents.launch import MCP_TOKEN_VARIABLE, Launch, Program, allowed_hosts
from evex.agents.place import Place
from evex.agents.reader import GiveUp, Reader
from evex.agents.servers import servers_of
from evex.agents.traces import GUARDED_BY_CLAUDE
from evex.core.backend import Auth, Job
from evex.core.errors import EvexError
from evex.core.model import Json
from evex.core.sandbox import Sandbox
from evex.core.self_running import AGENT_CONFIGS
from evex.settings.local import CliAgent
from evex.system.files import outermost

_FLAGS: dict[Sandbox, tuple[str, ...]] = {
    "read-only": ("--restricted", "--permission-mode=dontAsk"),
    "workspace-write": ("--restricted", "--permission-mode=acceptEdits"),
    "full-access": ("--setting-sources=", "--permission-mode=bypassPermissions"),
}
# It retries any HTTP error for three minutes. That is right for an outage, but not for these. A login that can be
# refreshed is by the second attempt, and it waits as long as a rate limit's Retry-After says.
_LAST_ATTEMPT = {401: 2, 403: 2, 429: 4}
_EFFORTS = ("low", "medium", "high", "xhigh")  # it drops a whole settings file for one value that it does not know
_BELOW_LOW = ("none", "minimal")  # for these it would use its default
_OWN_STYLES = ("Explanatory", "Learning")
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
            refused = " (stop reason: refusal)" if event.get("stop_reason") == "refusal" else ""
            self.error = f"{event.get('result') or '; '.join(event.get('errors', []))}{status}{refused}"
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
    kind = "claude"
    login = "run `claude auth login`"
    lost_session = "No conversation found with session ID"
    key_variable = "ANTHROPIC_API_KEY"
    own_variables = ("CLAUDE_CONFIG_DIR", _LOGIN_VARIABLE)
    reader = _Reader
    guarded = GUARDED_BY_CLAUDE

    def arguments(self, job: Job, launch: Launch) -> list[str]:
        agent, place = launch.program.agent, launch.place
        if url := agent.provider.base_url:
            launch.env["ANTHROPIC_BASE_URL"] = url
        launch.env["CLAUDE_CODE_DISABLE_BACKGROUND_TASKS"] = "1"  # it would wait for them after its answer
        if job.sandbox != "full-access":
            # Its own temporary folder holds what every other session's commands printed.
            launch.env |= dict.fromkeys(("TMPDIR", "CLAUDE_CODE_TMPDIR"), str(launch.scratch)) | launch.git_variables
        if job.environment:
            launch.env["CLAUDE_ENV_FILE"] = str(job.environment.script)  # it runs before each command
        arguments = ["--print", "--output-format=stream-json", "--verbose", "--strict-mcp-config", *_FLAGS[job.sandbox]]
        allowed = ["Bash"] if _has_sandboxed_shell(job, launch) else []
        if job.sandbox != "full-access":
            edits = ["Edit", "Write"] if job.sandbox == "workspace-write" else []
            arguments.append(f"--tools={','.join(['Read', 'Glob', 'Grep', *edits, *allowed])}")
        if servers := servers_of(job, launch):
            arguments.append(f"--mcp-config={json.dumps({'mcpServers': {n: s.as_json() for n, s in servers.items()}})}")
            allowed += [f"mcp__{name}" for name in servers]
        kept, chosen = restrictions(place), preferences(place)
        skills, in_project = users_skills(chosen), of_the_project(place, launch.access)
        told = instructions(place, chosen, skills, lambda path: in_project(path) and not kept.denies(path))
        (launch.private / "instructions.md").write_text(told, "utf-8", errors="replace")
        more = _folders_for_tools(job, launch, skills)
        # Not on the command line, since a key helper may spell out its key.
        settings = _users_provider(agent, {})[1] | self._restricting(job, launch, kept, more)
        settings["env"] = pinned_variables(launch.env)
        settings |= {"model": chosen.model} if chosen.model and not agent.provider.base_url else {}
        settings |= {"effortLevel": chosen.effort_level} if chosen.effort_level in _EFFORTS else {}
        settings |= {"outputStyle": chosen.output_style} if chosen.output_style in _OWN_STYLES else {}
        (launch.private / "settings.json").write_text(json.dumps(settings))
        if job.images:
            launch.stdin = _message_with_images(launch.stdin, job.images)
        options = {
            "settings": launch.private / "settings.json",
            "append-system-prompt-file": launch.private / "instructions.md",
            "allowedTools": ",".join(allowed),
            "input-format": "stream-json" if job.images else None,
            "effort": "low" if job.reasoning_effort in _BELOW_LOW else job.reasoning_effort,
            "resume": job.native_id,
        }
        return [
            *arguments,
            *(f"--{name}={value}" for name, value in options.items() if value),
            *(f"--add-dir={folder}" for folder in more),
            # Its sandbox takes over the rules in a settings file, and not these.
            *(f"--disallowedTools={rule}" for rule in kept.deny_to_tools),
            *launch.common_arguments(job),
        ]

    def provider_variables(self, agent: CliAgent, users: Mapping[str, str]) -> dict[str, str]:
        return _users_provider(agent, users)[0]

    def own_files(self, place: Place) -> list[Path]:
        return [file.parent for file in users_skills(preferences(place))]

    def _restricting(self, job: Job, launch: Launch, kept: Restrictions, more: Sequence[Path]) -> Json:
        if job.sandbox == "full-access":
            return {"permissions": {"deny": kept.deny, "ask": kept.ask}}
        hidden, closed = launch.access.hidden, [*more, *(job.environment.protected if job.environment else ())]
        if launch.guard:
            closed += [*(job.cwd / name for name in AGENT_CONFIGS), *launch.guard.protected]
        deny = [*kept.deny, *_rules("Read", hidden), *_rules("Edit", [*hidden, *closed])]
        settings: Json = {"permissions": {"deny": deny, "ask": kept.ask}}
        if _has_sandboxed_shell(job, launch):
            settings["sandbox"] = self._sandbox(job, launch, kept, closed)
        return settings

    def _sandbox(self, job: Job, launch: Launch, kept: Restrictions, closed: Sequence[Path]) -> Json:
        environment, access = job.environment, launch.access
        writable = [*(environment.writable if environment else ()), *(launch.guard.pinned if launch.guard else ())]
        # Its sandbox opens the working directory unless it is told otherwise.
        is_closed = job.sandbox == "read-only" and launch.place.top not in writable
        files = {
            "denyRead": [*_closed_to_reading(launch), *access.hidden, *kept.deny_read],
            "allowRead": access.readable,
            "denyWrite": [*closed, *kept.deny_write, *([job.cwd] if is_closed else [])],
            "allowWrite": writable,
        }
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
            hosts = {"allowedDomains": allowed_hosts(environment.network), "deniedDomains": kept.denied_hosts}
            sandbox["network"] = {**hosts, "allowLocalBinding": True}
        return sandbox

    async def auth(self, program: Program) -> Auth:
        if (await asyncio.to_thread(_users_provider, program.agent, {}))[1]:
            return "unknown"  # a helper gives the key
        return "unauthenticated" if (await program.ask("auth", "status")).returncode else "authenticated"

    def obstacle(self, program: Program, sandbox: Sandbox, cwd: Path | None) -> EvexError | None:
        reason = None
        if sys.platform == "win32":
            reason = "it has no sandbox on Windows" if sandbox == "workspace-write" else None
        elif sandbox == "full-access" and os.geteuid() == 0:
            reason = "it refuses full access as root"
        elif sandbox == "workspace-write" and (missing := _missing_for_sandbox(program)):
            reason = f"its sandbox needs {' and '.join(missing)} to be installed"
        if reason is None:
            return None
        return EvexError(
            "SANDBOX_UNAVAILABLE", f"claude cannot run as {sandbox}: {reason}. Use another level or agent."
        )


def _missing_for_sandbox(program: Program) -> list[str]:
    needed = ("bwrap", "socat") if sys.platform == "linux" else ()
    return [tool for tool in needed if not shutil.which(tool, path=program.env["PATH"])]


def _has_sandboxed_shell(job: Job, launch: Launch) -> bool:
    return job.sandbox != "full-access" and sys.platform != "win32" and not _missing_for_sandbox(launch.program)


def _closed_to_reading(launch: Launch) -> list[Path]:
    if sys.platform == "linux":
        return [Path("/")]
    settings = launch.program.settings  # what a Mac's own programs read is not known well enough to list
    return [*map(Path, ("/Users", "/Volumes")), Path.home(), settings.workspace_root, *settings.allowed_roots]


def _folders_for_tools(job: Job, launch: Launch, skills: Sequence[Path]) -> list[Path]:
    """Its file tools go only into working directories. One around `cwd` could not be closed to writing."""
    folders = {path for path in (*launch.access.named, *(file.parent for file in skills)) if path.is_dir()}
    own = [*job.environment.writable, *job.environment.protected] if job.environment else []
    overlapping = {a for a in folders for b in (job.cwd, *own) if a.is_relative_to(b) or b.is_relative_to(a)}
    return outermost(folders - overlapping)


def _message_with_images(text: str, images: Sequence[Path]) -> str:
    blocks: list[Json] = []
    for kind, content in map(read_image, images):
        source = {"type": "base64", "media_type": f"image/{kind}", "data": base64.b64encode(content).decode()}
        blocks.append({"type": "image", "source": source})
    message = {"role": "user", "content": [*blocks, {"type": "text", "text": text}]}
    return json.dumps({"type": "user", "message": message}) + "\n"


def _users_provider(agent: CliAgent, variables: Mapping[str, str]) -> tuple[dict[str, str], Json]:
    """An endpoint in our config replaces it whole, so that no key of one goes to the other."""
    return ({}, {}) if agent.provider.base_url else users_provider(variables)


def _rules(tool: str, paths: Sequence[Path]) -> list[str]:
    return [f"{tool}({absolute_pattern(path)})" for path in paths]


BACKEND = Claude
