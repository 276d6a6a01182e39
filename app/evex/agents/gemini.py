"""Google's Gemini CLI.

It obeys the settings and the `.env` of the folder that it starts in, and none of its approval modes is a ceiling. So it
starts in a folder of ours, is given the project as a second one, and is held by a policy.
"""

import json
import os
import re
import shutil
from itertools import product
from pathlib import Path

import tomlkit

from evex.agents.cli import MCP_NAME, Cli, Launch, Reader, common_arguments, http_server
from evex.agents.confinement import AGENT_CONFIGS, gemini_folder, secret_paths
from evex.core.backend import Auth, Job, Report
from evex.core.errors import EvexError
from evex.core.model import Json
from evex.core.sandbox import Sandbox
from evex.system.process import output_too_large

_READ = ["read_file", "read_many_files", "list_directory", "glob", "grep_search"]
_EDIT = ["write_file", "replace"]
_SHELL = ["run_shell_command"]
_TOOLS: dict[Sandbox, list[str]] = {
    "read-only": _READ,
    "workspace-write": _READ + _EDIT,
    "full-access": _READ + _EDIT + _SHELL,
}
_APPROVAL: dict[Sandbox, str] = {"read-only": "default", "workspace-write": "auto_edit", "full-access": "yolo"}
_KEY_VARIABLES = ("GEMINI_API_KEY", "GOOGLE_API_KEY", "GOOGLE_APPLICATION_CREDENTIALS")
# It exits without waiting for its output to drain, which would cut a long answer short.
_BLOCKING_STDOUT = "--import=data:text/javascript,process.stdout._handle&&process.stdout._handle.setBlocking(true)"
# Its exit code is 41 without a login, and else often the HTTP status modulo 256.
_STATUS_OF_EXIT = {41: 401, **{status % 256: status for status in (401, 403, 404, 429)}}


class _Reader(Reader):
    _length = 0  # of the message that is arriving in pieces

    def read(self, event: Json) -> None:
        match event:
            case {"type": "init", "session_id": str(native_id)}:
                self.begin(native_id)
            case {"type": "message", "role": "assistant", "content": str(text)}:
                self.say(text, continued=self._length > 0)
                self._length += len(text)
                self.error = None
                if self._length > self.max_bytes:
                    raise output_too_large(self.max_bytes)
            case {"type": "tool_use", "tool_name": str(name)}:
                self._length, self.error = 0, None
                self.tell(f"{name} {event['parameters'].get('file_path', '')}")
            case {"type": "error", "message": str(message)}:
                self.error = message
            case {"type": "result", "status": status}:
                # It also reports success when it breaks off: on seeing a loop, or a context that would overflow.
                if status != "success":
                    self.error = str(event["error"]["message"])
                elif not (self.error or self._length or event["stats"].get("output_tokens")):
                    self.error = "nothing; the session may be too long for the model"
                self.succeeded = self.error is None
                names = {
                    "input_tokens": "input_tokens",
                    "cached_input_tokens": "cached",
                    "output_tokens": "output_tokens",
                }
                self.count({ours: event["stats"].get(theirs) for ours, theirs in names.items()})


class Gemini(Cli):
    name = "gemini"
    login = "run `gemini` and sign in"
    key_variable = "GEMINI_API_KEY"
    # Unlike the other CLIs, it uses a key from the environment only if the user has chosen no other way to sign in.
    own_variables = (
        *_KEY_VARIABLES,
        *("GEMINI_CLI_HOME", "GOOGLE_CLOUD_PROJECT", "GOOGLE_CLOUD_LOCATION", "GOOGLE_GENAI_USE_VERTEXAI"),
    )
    limits = (
        "Below full-access it has no shell, and its own policy engine confines it, not the operating system.",
        "It cannot hide a file inside its working directory, so it refuses one that holds EVEX's state or secrets.",
        "It has no setting for reasoning effort.",
    )
    reader = _Reader
    has_shell = False

    def arguments(self, job: Job, launch: Launch) -> list[str]:
        # It finds a session again by this path. The folder is made anew, so nothing planted in it reaches a later turn.
        own = launch.settings.state_dir / "gemini" / job.session_id
        shutil.rmtree(own, ignore_errors=True)
        launch.cleanup.callback(shutil.rmtree, own, ignore_errors=True)
        launch.cwd = own / f"evex-{job.session_id}"
        (launch.cwd / ".gemini").mkdir(parents=True)
        (launch.cwd / ".gemini/settings.json").write_text(json.dumps(_settings(job, launch)))
        (launch.cwd / "GEMINI.md").write_text(_where_to_work(job), "utf-8")
        (own / "policy.toml").write_text(tomlkit.dumps({"rule": _policy(job)}), "utf-8")
        launch.env |= dict.fromkeys(("GEMINI_CLI_TRUST_WORKSPACE", "GEMINI_CLI_NO_RELAUNCH", "NO_BROWSER"), "true")
        launch.env["NODE_OPTIONS"] = f"{launch.env.get('NODE_OPTIONS', '')} {_BLOCKING_STDOUT}".strip()
        if url := launch.agent.provider.base_url:
            launch.env["GOOGLE_GEMINI_BASE_URL"] = url
        return [
            "--output-format=stream-json",
            "--extensions=none",
            "--admin-policy=../policy.toml",  # relative, because it splits a path at any comma
            # An empty list would allow them all, so name one that does not exist.
            f"--allowed-mcp-server-names={MCP_NAME if job.mcp else job.session_id}",
            f"--approval-mode={_APPROVAL[job.sandbox]}",
            *([f"--resume={job.native_id}"] if job.native_id else []),
            *common_arguments(job, launch),
        ]

    async def auth(self, launch: Launch) -> Auth:
        """It has no command for this, and may keep a login in the system's keychain."""
        if launch.env.keys() & _KEY_VARIABLES or (gemini_folder() / "oauth_creds.json").exists():
            return "authenticated"
        return "unknown" if (gemini_folder() / "settings.json").exists() else "unauthenticated"

    def obstacle(self, launch: Launch, sandbox: Sandbox, cwd: Path | None) -> EvexError | None:
        if cwd and sandbox != "full-access":
            for path, folder in product(secret_paths(launch.settings), [cwd, *_included_by_user()]):
                if path.is_relative_to(folder):
                    return EvexError(
                        "SANDBOX_UNAVAILABLE",
                        f"gemini cannot be kept from reading {path}, which is inside {folder}. "
                        "Use a narrower cwd (and includeDirectories, if its settings have any), or another agent.",
                    )
        return None

    def explain(self, said: str, report: Report) -> str:
        status = _STATUS_OF_EXIT.get(report.exit_code or 0)
        quota = " (quota exhausted)" if "TerminalQuotaError" in report.stderr else ""
        return f"{said}{f' (status {status})' if status else ''}{quota}"


def _included_by_user() -> list[Path]:
    """Its own settings, which may hold comments, can add folders that ours cannot take away."""
    try:
        text = (gemini_folder() / "settings.json").read_text("utf-8", errors="replace")
    except OSError:
        return []
    lists = re.findall(r'"includeDirectories"\s*:\s*\[([^]]*)', text)
    names = [name for each in lists for name in re.findall(r'"([^"]+)"', each)]
    return [Path(os.path.realpath(os.path.expanduser(os.path.expandvars(name)))) for name in names]


def _where_to_work(job: Job) -> str:
    return f"The project is the directory {json.dumps(str(job.cwd))}. Give every tool an absolute path in it."


def _settings(job: Job, launch: Launch) -> Json:
    settings: Json = {
        "hooksConfig": {"enabled": False},
        "tools": {"core": _TOOLS[job.sandbox], "discoveryCommand": "", "callCommand": ""},
        "context": {"includeDirectories": [str(job.cwd)], "loadMemoryFromIncludeDirectories": True},
        "general": {"maxAttempts": 3},  # the default of ten takes four minutes
    }
    if launch.key:
        settings["security"] = {"auth": {"selectedType": "gemini-api-key"}}
    if job.mcp:
        settings["mcpServers"] = http_server(job.mcp.url)
    return settings


def _policy(job: Job) -> list[Json]:
    """Patterns are matched against the arguments as JSON, in which a NUL comes before each top-level key."""
    project = re.sub(r"([^\w/\x80-\U0010ffff])", lambda m: f"\\x{ord(m[0]):02x}", _in_json(str(job.cwd)))
    rules: list[Json] = [
        # A relative path would mean our folder, and what was written there would be lost.
        {"toolName": "*", "decision": "deny", "priority": 900, "denyMessage": _refusal(job)},
        {"toolName": _READ, "decision": "allow", "priority": 950},
    ]

    def allow(tools: list[str], pattern: str, **more: bool) -> None:
        rules.append({"toolName": tools, "argsPattern": pattern, "decision": "allow", "priority": 950, **more})

    if job.sandbox != "read-only":
        allow(_EDIT, rf'\x00"file_path":"{project}[/\\]')
    if job.sandbox == "workspace-write":
        names = "|".join(map(re.escape, (".git", *AGENT_CONFIGS)))
        pattern = rf'\x00"file_path":"{project}[^\x00]*[/\\](?i:{names}|\.\.)[/\\"]'
        rules.append({"toolName": _EDIT, "argsPattern": pattern, "decision": "deny", "priority": 960})
    if job.sandbox == "full-access":
        allow(_SHELL, rf'\x00"dir_path":"{project}[/\\"]', allowRedirection=True, allowCommandSubstitution=True)
    if job.mcp:
        rules.append({"toolName": "*", "mcpName": MCP_NAME, "decision": "allow", "priority": 950})
    return rules


def _refusal(job: Job) -> str:
    return f"This turn is {job.sandbox}. {_where_to_work(job)}"


def _in_json(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)[1:-1]
