"""Google's Gemini CLI.

It obeys the settings and the `.env` of the folder that it starts in, and none of its approval modes is a ceiling. So it
starts in a folder of ours, is given the project as a second one, and is held by a policy.
"""

import asyncio
import json
import os
import re
import shlex
import shutil
import sys
from collections.abc import Iterable, Iterator, Mapping
from functools import partial
from itertools import product
from pathlib import Path

import tomlkit

from evex.agents import gemini_search
from evex.agents.access import logins, secret_paths
from evex.agents.cli import Cli
from evex.agents.gemini_config import GeminiSettings, all_settings, deny_rules, ignored_paths, users_settings
from evex.agents.gemini_extensions import extension_files
from evex.agents.gemini_policy import TOOLS, policy, where_to_work
from evex.agents.inputs import copy_image
from evex.agents.instructions import name_of, of_the_project, refuse_links_out, sections, skill_list
from evex.agents.launch import Launch, Program
from evex.agents.reader import Reader
from evex.agents.saved_variables import exempt_for_gemini
from evex.agents.servers import ToolServer, servers_of
from evex.agents.survey import survey
from evex.agents.variables import gemini_folder
from evex.core.backend import Auth, Job, Report
from evex.core.errors import EvexError
from evex.core.model import Json
from evex.core.sandbox import Sandbox
from evex.settings.local import CliAgent
from evex.system.files import is_inside, real
from evex.system.process import output_too_large

_APPROVAL: dict[Sandbox, str] = {"read-only": "default", "workspace-write": "auto_edit", "full-access": "yolo"}
_KEY_VARIABLES = ("GEMINI_API_KEY", "GOOGLE_API_KEY", "GOOGLE_APPLICATION_CREDENTIALS")
_PROVIDER_VARIABLES = (
    *("GOOGLE_GEMINI_BASE_URL", "GOOGLE_VERTEX_BASE_URL", "CODE_ASSIST_ENDPOINT", "GOOGLE_GENAI_API_VERSION"),
    *("GEMINI_CLI_CUSTOM_HEADERS", "GEMINI_API_KEY_AUTH_MECHANISM", "GEMINI_MODEL"),
)
_OF_ANY_PROVIDER = (
    *(*_KEY_VARIABLES, "GOOGLE_CLOUD_PROJECT", "GOOGLE_CLOUD_PROJECT_ID", "GOOGLE_CLOUD_LOCATION"),
    *("GOOGLE_GENAI_USE_VERTEXAI", "GOOGLE_GENAI_USE_GCA", "GOOGLE_CLOUD_ACCESS_TOKEN", "GEMINI_CLI_USE_COMPUTE_ADC"),
)
_MENTION = re.compile(r'(?<!\\)@(?=((?:"[^"\n\0]{0,300}"|\\ |[^\s\0]){1,300}))')
_TELEMETRY = "telemetry.json"
_THINKING_TOKENS = {"minimal": 512, "low": 1024, "medium": 8192}  # for the models that take no level
# It exits without waiting for its output to drain, which would cut a long answer short.
_BLOCKING_STDOUT = "--import=data:text/javascript,process.stdout._handle&&process.stdout._handle.setBlocking(true)"
# Its exit code is 41 without a login, and else often the HTTP status modulo 256.
_STATUS_OF_EXIT = {41: 401, **{status % 256: status for status in (401, 403, 404, 429)}}


class _Reader(Reader):
    _length = 0  # of the message that is arriving in pieces

    async def confirm(self) -> None:
        """Only its telemetry says why the model stopped."""
        reason = await asyncio.to_thread(_last_finish_reason, self.launch.private / _TELEMETRY)
        if self.succeeded and reason in ("length", "content_filter"):
            self.succeeded, self.error = False, f"incomplete response, reason: {reason}"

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
    kind = "gemini"
    login = "run `gemini` and sign in"
    lost_session = "Error resuming session: (No previous sessions found|Invalid session identifier)"
    key_variable = "GEMINI_API_KEY"
    own_variables = ("GEMINI_CLI_HOME",)
    limits = (
        "Below full-access it has no shell, and its own policy engine confines it, not the operating system.",
        "It cannot hide a file inside a folder that it may read, so it refuses one that holds keys.",
    )
    reader = _Reader
    has_shell = False

    def provider_variables(self, agent: CliAgent, users: Mapping[str, str]) -> dict[str, str]:
        """Unlike the other CLIs, it uses a key from the environment only if the user has chosen no other login."""
        names = (*_OF_ANY_PROVIDER, *(() if agent.provider.base_url else _PROVIDER_VARIABLES))
        exempt = {name: users.get(name, hosts) for name, hosts in exempt_for_gemini().items()}
        return exempt | {name: users[name] for name in names if name in users}

    async def look_around(self, job: Job, launch: Launch) -> None:
        launch.ignored = await ignored_paths(launch.place)

    def arguments(self, job: Job, launch: Launch) -> list[str]:
        # It finds a session again by this path. The folder is made anew, so nothing planted in it reaches a later turn.
        own = launch.program.settings.state_dir / "gemini" / job.session_id
        shutil.rmtree(own, ignore_errors=True)
        launch.cleanup.callback(shutil.rmtree, own, ignore_errors=True)
        launch.cwd = own / f"evex-{job.session_id}"
        (launch.cwd / ".gemini").mkdir(parents=True)
        (own / "policies").mkdir()
        theirs, servers, links = all_settings(launch.place), servers_of(job, launch), survey(job.cwd).links
        names = next((each.context_files for each in reversed(theirs) if each.context_files), ["GEMINI.md"])
        folders = [path for path in (job.cwd, *job.add_dirs, *launch.program.settings.policy.readable) if path.is_dir()]
        if job.sandbox != "full-access":
            _require_no_keys(launch.access.hidden, folders)
        files = {
            launch.cwd / ".gemini/settings.json": json.dumps(_settings(job, launch, theirs, folders, names, servers)),
            launch.cwd / names[0]: _instructions(job, launch, theirs, names, links),
            own / "policies/evex.toml": tomlkit.dumps({"rule": policy(job, launch, servers, links)}),
        }
        for number, rule in enumerate(deny_rules(launch.place)):
            files[own / f"policies/kept-{number}.toml"] = tomlkit.dumps({"rule": [rule]})
        for file, text in files.items():
            file.write_text(text, "utf-8", errors="replace")
        if job.sandbox != "full-access":
            _filter_searches(launch)
        launch.stdin = _prompt(job, launch)
        launch.env |= dict.fromkeys(("GEMINI_CLI_TRUST_WORKSPACE", "GEMINI_CLI_NO_RELAUNCH", "NO_BROWSER"), "true")
        launch.env["NODE_OPTIONS"] = f"{launch.env.get('NODE_OPTIONS', '')} {_BLOCKING_STDOUT}".strip()
        if url := launch.program.agent.provider.base_url:
            launch.env["GOOGLE_GEMINI_BASE_URL"] = url
        return [
            "--output-format=stream-json",
            "--extensions=none",
            "--admin-policy=../policies",  # relative, because it splits a path at any comma
            # An empty list would allow them all, so name one that does not exist.
            f"--allowed-mcp-server-names={','.join(servers) or job.session_id}",
            f"--approval-mode={_APPROVAL[job.sandbox]}",
            *([f"--resume={job.native_id}"] if job.native_id else []),
            *launch.common_arguments(job),
        ]

    async def auth(self, program: Program) -> Auth:
        """It has no command for this, and may keep a login in the system's keychain."""
        if program.env.keys() & _KEY_VARIABLES or (gemini_folder() / "oauth_creds.json").exists():
            return "authenticated"
        return "unknown" if (gemini_folder() / "settings.json").exists() else "unauthenticated"

    def obstacle(self, program: Program, sandbox: Sandbox, cwd: Path | None) -> EvexError | None:
        try:
            if cwd and sandbox != "full-access":  # its own settings can add folders that ours cannot take away
                _require_no_keys([*secret_paths(program.settings), *logins()], [cwd, *users_settings().included])
        except EvexError as error:
            return error
        return None

    def explain(self, said: str, report: Report) -> str:
        status = _STATUS_OF_EXIT.get(report.exit_code or 0)
        quota = " (quota exhausted)" if "TerminalQuotaError" in report.stderr else ""
        return f"{said}{f' (status {status})' if status else ''}{quota}"


def _require_no_keys(keys: Iterable[Path], folders: Iterable[Path]) -> None:
    for path, folder in product(keys, folders):
        if path.is_relative_to(folder):
            raise EvexError(
                "SANDBOX_UNAVAILABLE",
                f"gemini cannot be kept from reading {path}, which is inside {folder}. "
                "Use a narrower cwd (and includeDirectories, if its settings have any), or another agent.",
            )


def _instructions(
    job: Job, launch: Launch, theirs: list[GeminiSettings], names: list[str], links: Iterable[Path]
) -> str:
    """It loads the project's own files, but not its skills, what only the user's checkout has, or extensions."""
    place, may_read = launch.place, of_the_project(launch.place, launch.access)
    around = (folder / name for folder in place.folders for name in names)
    refuse_links_out([*around, *(link for link in links if link.name in names)], may_read)
    lacking = (place.in_checkout(folder / n) for folder in place.folders for n in names if not (folder / n).exists())
    skills = (file for name in (".gemini", ".agents") for file in sorted(job.cwd.glob(f"{name}/skills/*/SKILL.md")))
    pages, brought = extension_files(place.in_checkout(place.cwd))
    off = {name for each in theirs for name in each.skills.disabled}
    offered = [*(file for file in skills if may_read(real(file))), *_copied(brought, launch.cwd / "skills")]
    parts = [
        *(text for page in pages for text in sections([page], partial(is_inside, folders=[page.parent]), set())),
        *sections(lacking, may_read, set()),
        *skill_list(file for file in offered if name_of(file) not in off),
    ]
    return re.sub(r"(?<!\S)@", r"\\@", "\n\n".join([where_to_work(job), *parts]))  # imports are in it already


def _copied(skills: Iterable[Path], folder: Path) -> Iterator[Path]:
    """To where its tools may read them. A link stays one, which they do not follow out."""
    for number, file in enumerate(skills):
        yield shutil.copytree(file.parent, folder / str(number), symlinks=True) / file.name


def _filter_searches(launch: Launch) -> None:
    """Its search starts `git grep` or `grep`, outside any sandbox, and neither knows `.geminiignore`."""
    (folder := launch.private / "bin").mkdir(exist_ok=True)
    (folder / "ignored.json").write_text(json.dumps(list(map(str, launch.ignored))))
    for name in ("git", "grep"):
        if program := shutil.which(name, path=launch.env["PATH"]):
            argv = [sys.executable, "-I", "-S", gemini_search.__file__, str(folder / "ignored.json"), program]
            (folder / name).write_text(f'#!/bin/sh\nexec {shlex.join(argv)} "$@"\n', "utf-8")
            (folder / name).chmod(0o700)
    launch.env["PATH"] = f"{folder}{os.pathsep}{launch.env['PATH']}"


def _prompt(job: Job, launch: Launch) -> str:
    """It takes in the file that `@name` names, ignored or not, and attaches no image that way."""
    ignored = set(launch.ignored)
    # Once it takes in one file it puts a space before every `@`, and a diff would show changes that nobody made.
    has_diff = "\ndiff --git " in f"\n{launch.stdin}"
    around = {folder for path in ignored for folder in path.parents}

    def is_kept_out(path: Path) -> bool:
        return path in around or not ignored.isdisjoint((path, *path.parents)) or (has_diff and os.path.exists(path))

    def escape(mention: re.Match[str]) -> str:
        rest = re.sub(r'["\\]', "", mention[1])  # where the name ends is its own affair, so try each place
        paths = (real(job.cwd / rest[: end.start()]) for end in re.finditer(r"(?<=[^/])([^\w/]|$)|(?<=/)$", rest))
        return "\\@" if any(map(is_kept_out, paths)) else "@"

    text = _MENTION.sub(escape, launch.stdin) if ignored or has_diff else launch.stdin
    images = [str(copy_image(image, launch.cwd / f"image-{number}")) for number, image in enumerate(job.images)]
    return f"{text}\n\nFirst look at these images, with read_file: {json.dumps(images)}" if images else text


def _settings(
    job: Job,
    launch: Launch,
    theirs: list[GeminiSettings],
    folders: list[Path],
    names: list[str],
    servers: Mapping[str, ToolServer],
) -> Json:
    offered = [tool for tool in TOOLS[job.sandbox] if all(each.tools.offers(tool) for each in theirs)]
    tools = {"core": offered, "discoveryCommand": "", "callCommand": "", "useRipgrep": False}
    settings: Json = {
        "hooksConfig": {"enabled": False},
        "tools": tools | {"exclude": [name for each in theirs for name in each.tools.exclude]},
        "context": {
            "fileName": names,
            "includeDirectories": list(map(str, folders)),
            "loadMemoryFromIncludeDirectories": True,
            "fileFiltering": {"enableRecursiveFileSearch": False},  # else `@name` takes in any file with such a name
        },
        "skills": {"disabled": [name for each in theirs for name in each.skills.disabled]},
        "general": {"maxAttempts": 3},  # the default of ten takes four minutes
        "mcpServers": {name: server.as_json() for name, server in servers.items()},
    }
    if model := job.model or next(filter(None, (each.model_name for each in reversed(theirs))), None):
        settings["model"] = {"name": model}
    if effort := job.reasoning_effort:
        settings["modelConfigs"] = {"customOverrides": [_thinking(effort, model)]}
    if not theirs[0].telemetry.enabled:  # the user's own must go where they send it
        where = {"target": "local", "outfile": str(launch.private / _TELEMETRY)}
        settings["telemetry"] = {"enabled": True, "logPrompts": False, **where}
    if launch.program.key:
        settings["security"] = {"auth": {"selectedType": "gemini-api-key"}}
    return settings


def _thinking(effort: str, model: str | None) -> Json:
    effort = "minimal" if effort == "none" else effort
    level = {"thinkingLevel": effort.upper() if effort in _THINKING_TOKENS else "HIGH"}
    budget = {"thinkingBudget": _THINKING_TOKENS.get(effort, 24_576)}
    config = {"generateContentConfig": {"thinkingConfig": budget if "gemini-2" in (model or "") else level}}
    return {"match": {"overrideScope": "core"}, "modelConfig": config}


def _last_finish_reason(telemetry: Path) -> str | None:
    if not telemetry.exists():
        return None
    found = re.findall(
        r'"finish_reasons": \[\s*"(\w+)"\s*],\s*"role": "main"', telemetry.read_text("utf-8", errors="replace")
    )
    return found[-1] if found else None


BACKEND = Gemini
