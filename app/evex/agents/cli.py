"""What the three agent CLIs have in common: a prompt on stdin and one JSON event a line on stdout."""

import asyncio
import json
import os
import re
import shutil
from abc import ABC, abstractmethod
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import ClassVar, Literal, cast, get_args

from evex.agents import confinement
from evex.agents.failures import failure, killed
from evex.core.backend import Auth, Counts, Health, Job, Report, ResumeFailed
from evex.core.errors import EvexError
from evex.core.model import Json
from evex.core.sandbox import Environment, Sandbox
from evex.settings import CurrentSettings, Settings
from evex.settings.local import CliAgent
from evex.system import process
from evex.system.sandbox import with_overlays

MCP_NAME = "evex"
MCP_TOKEN_VARIABLE = "EVEX_MCP_TOKEN"
MCP_TIMEOUT_SEC = 600
PROBE_SEC = 20
_FIT_FOR_ARGV = re.compile(r"[A-Za-z0-9][ -~]{0,199}")
_SECRET_VARIABLE = re.compile(r"(KEY|TOKEN|SECRET|PASSPHRASE|HEADERS|TOKEN_BEDROCK)$")
_SAID_CHARS = 1000
_STDERR_BYTES = 2**16
_SHORTEST_SECRET = 12  # local model servers take words such as `ollama` for a key


@dataclass(kw_only=True)
class Launch:
    """One start of a CLI, under the settings of that moment."""

    settings: Settings
    agent: CliAgent
    program: Path
    env: dict[str, str] = field(repr=False)
    key: str | None = field(repr=False)
    cwd: Path
    prefix: list[str] = field(default_factory=list)  # what starts the program
    cleanup: ExitStack = field(default_factory=ExitStack)

    @property
    def secret_variables(self) -> dict[str, str]:
        return {name: value for name, value in self.env.items() if _SECRET_VARIABLE.search(name)}

    async def ask(self, *arguments: str) -> process.Completed:
        return await process.run([self.program, *arguments], env=self.env, cwd=self.cwd, timeout_sec=PROBE_SEC)


class Reader(ABC):
    """Follows the events of one turn."""

    def __init__(self, job: Job, report: Report, launch: Launch) -> None:
        self.job = job
        self.report = report
        self.native_id: str | None = None
        self.succeeded = False
        self.error: str | None = None
        self.max_bytes = launch.settings.limits.max_output_bytes
        self._pieces: list[str] = []
        self._secrets = [job.native_id, *launch.secret_variables.values()]

    @abstractmethod
    def read(self, event: Json) -> None: ...

    def read_line(self, line: bytes) -> None:
        # Warnings, banners and events of an unexpected shape are noise. Some of it has no line break of its own.
        if (start := line.find(b'{"')) >= 0:
            with suppress(ValueError, LookupError, TypeError, AttributeError, OverflowError, RecursionError):
                self.read(json.loads(line[start:].decode(errors="replace")))

    def begin(self, native_id: str) -> None:
        if _FIT_FOR_ARGV.fullmatch(native_id) and native_id != self.native_id:
            self.native_id = native_id
            self._secrets.append(native_id)
            self.report.remember(native_id)

    def say(self, text: str, *, continued: bool = False) -> None:
        """The last thing that the agent says is its answer."""
        self.tell(text)
        if not continued:
            self._pieces.clear()
        self._pieces.append(text)

    def tell(self, activity: str) -> None:
        if line := " ".join(self.redact(activity)[:200].split()):
            self.report.progress(line)

    def count(self, usage: Json, *, cumulative: tuple[str, ...] = ()) -> None:
        known: Counts = {name: n for name, n in usage.items() if isinstance(n, int | float) and 0 <= n < 2**53}
        self.report.totals = {name: known[name] for name in cumulative if name in known}
        for name, total in self.report.totals.items():
            before = self.job.totals.get(name, 0)
            known[name] = round(total - before, 9) if total >= before else total
        self.report.usage = known

    def redact(self, text: str) -> str:
        for secret in self._secrets:
            if secret and len(secret) >= _SHORTEST_SECRET:
                text = text.replace(secret, "[hidden]")
        return text

    def close(self, stderr: bytearray) -> None:
        self.report.output = self.redact("".join(self._pieces))
        self.report.stderr = self.redact(stderr.decode(errors="replace"))


class GiveUp(Exception):
    """Raised by a reader when the CLI would go on retrying something that will not work."""


class Cli(ABC):
    name: ClassVar[str]
    login: ClassVar[str]  # completes "have the user ..."
    key_variable: ClassVar[str]
    own_variables: ClassVar[tuple[str, ...]]
    limits: ClassVar[tuple[str, ...]]
    reader: ClassVar[type[Reader]]
    max_prompt_chars = 2_000_000
    guarded: tuple[str, ...] = ()  # names over which its sandbox mounts a device, if nothing is there
    has_shell = True  # below full-access

    def __init__(self, settings: CurrentSettings) -> None:
        self._settings = settings

    @abstractmethod
    def arguments(self, job: Job, launch: Launch) -> list[str]:
        """Runs in a thread, and may change the launch's `env` and `cwd`."""

    @abstractmethod
    async def auth(self, launch: Launch) -> Auth:
        """Whether it has a login of its own."""

    @abstractmethod
    def obstacle(self, launch: Launch, sandbox: Sandbox, cwd: Path | None) -> EvexError | None:
        """Why it cannot run at this level. Runs in a thread."""

    async def probe(self) -> Health:
        try:
            launch = await asyncio.to_thread(self._launch, Path(os.sep))
            version = await launch.ask("--version")
            if version.returncode:
                raise OSError(version.stderr.decode(errors="replace").strip()[-300:] or "it gave no version")
            auth: Auth = "authenticated" if launch.key else await self.auth(launch)
        except EvexError as error:
            return Health(problem=error.message)
        except OSError as error:
            return Health(problem=self._cannot_start(error).message)
        obstacles = await asyncio.to_thread(lambda: {s: self.obstacle(launch, s, None) for s in get_args(Sandbox)})
        problem = lowest.message if (lowest := obstacles["read-only"]) else None
        if auth == "unauthenticated" and not problem:
            problem = f"It is not logged in. Have the user {self.login}, or set agents.{self.name}.provider.apiKeyEnv."
        return Health(
            path=str(launch.program),
            version=version.stdout.decode(errors="replace").strip()[:100],
            auth=auth,
            problem=problem,
            sandboxes=tuple(level for level, obstacle in obstacles.items() if not obstacle),
            limits=self.limits,
        )

    async def admit(self, cwd: Path, sandbox: Sandbox) -> None:
        await asyncio.to_thread(self._admitted, cwd, sandbox)

    async def run(self, job: Job, report: Report) -> Literal["completed"]:
        # Not cancelled half-way, which would leave its files behind.
        preparing = asyncio.ensure_future(asyncio.to_thread(self._prepare, job))
        try:
            launch, arguments = await asyncio.shield(preparing)
            return await self._run(job, report, launch, arguments)
        except OSError as error:
            raise self._cannot_start(error) from None
        finally:
            await asyncio.wait([preparing])
            if not preparing.exception():
                await asyncio.to_thread(preparing.result()[0].cleanup.close)

    async def _run(self, job: Job, report: Report, launch: Launch, arguments: list[str]) -> Literal["completed"]:
        reader, stderr = self.reader(job, report, launch), process.Capture(_STDERR_BYTES, keep_end=True)
        prompt = f" {job.prompt}" if job.prompt.startswith("/") else job.prompt  # else it would run as a command
        try:
            code = report.exit_code = await process.stream(
                [*launch.prefix, launch.program, *arguments],
                env=launch.env,
                cwd=launch.cwd,
                stdin=prompt.encode(errors="replace"),
                mark=job.mark,
                on_line=reader.read_line,
                on_stderr=stderr.add,
                max_line_bytes=reader.max_bytes,
            )
        except GiveUp as cause:
            raise failure(self.name, self.login, str(cause)) from None
        finally:
            reader.close(stderr.kept)
        if reader.succeeded:
            return "completed"
        if code < 0 or (code in (129, 130, 137, 143) and not reader.error):
            raise killed(self.name, abs(code) % 128)
        if job.native_id and not reader.native_id:
            raise ResumeFailed
        error = self.explain(reader.redact(reader.error or "")[:_SAID_CHARS], report)
        unfinished = f"{report.stderr.strip()[-_SAID_CHARS:] or 'nothing'}, and exited with {code}"
        raise failure(self.name, self.login, error, stderr="" if reader.error else unfinished)

    def provider_variables(self, agent: CliAgent) -> dict[str, str]:
        """Those that the CLI's own config sets, where a turn does not load it. Runs in a thread."""
        return {}

    def explain(self, said: str, report: Report) -> str:
        """Add what else is known of a failure."""
        return said

    def _prepare(self, job: Job) -> tuple[Launch, list[str]]:
        launch = self._admitted(job.cwd, job.sandbox)
        if job.mcp:
            launch.env |= {MCP_TOKEN_VARIABLE: job.mcp.token, **confinement.past_the_proxy(job.mcp.url, launch.env)}
        with launch.cleanup:
            if job.sandbox == "workspace-write":
                launch.cleanup.enter_context(confinement.placeholders_removed(job.cwd))
            if job.environment and self.has_shell:
                _enter(job, job.environment, launch, self.guarded)
            arguments = self.arguments(job, launch)
            if any("\0" in argument for argument in arguments):
                raise EvexError("INVALID_ARGUMENTS", "The model's name or extraArgs holds a NUL character. Remove it.")
            launch.cleanup = launch.cleanup.pop_all()
        if job.extras:
            launch.env.update(launch.agent.extra_env)
        return launch, arguments

    def _admitted(self, cwd: Path, sandbox: Sandbox) -> Launch:
        launch = self._launch(cwd)
        if sandbox == "workspace-write":
            confinement.refuse_writing_over_us(launch.settings, cwd)
        if obstacle := self.obstacle(launch, sandbox, cwd):
            raise obstacle
        return launch

    def _launch(self, cwd: Path) -> Launch:
        settings = self._settings()
        agent = cast(CliAgent, settings.agents.of(self.name))
        wanted = os.path.expanduser(agent.bin or self.name)
        found = shutil.which(wanted, path=os.pathsep.join(confinement.search_path()))
        if not (found and os.path.isabs(found)):
            raise EvexError(
                "AGENT_NOT_INSTALLED",
                f"Cannot find the program {wanted!r}. Install it, or set agents.{self.name}.bin to its full path.",
            )
        env = confinement.inherited_environment(Path(found), self.own_variables)
        env |= self.provider_variables(agent) | agent.provider.env
        if key := confinement.api_key(self.name, agent.provider):
            env[self.key_variable] = key
        return Launch(settings=settings, agent=agent, program=Path(found), env=env, key=key, cwd=cwd)

    def _cannot_start(self, error: OSError) -> EvexError:
        return EvexError("AGENT_NOT_INSTALLED", f"Cannot start {self.name}: {error}. Check agents.{self.name}.bin.")


def _enter(job: Job, environment: Environment, launch: Launch, guarded: Sequence[str]) -> None:
    """The CLI keeps its own PATH, on which it finds `node`. Each gives the variables to its shell in its own way."""
    folder = TemporaryDirectory(dir=environment.scratch, ignore_cleanup_errors=True)
    scratch, overlays = Path(launch.cleanup.enter_context(folder)), list(environment.overlays)
    # A device among the files stops pytest and `git add -A`. An empty folder in its place disturbs neither.
    if job.sandbox == "workspace-write":
        launch.cleanup.enter_context(confinement.empty_folders(job.cwd, guarded))
    elif overlays:  # other readers may share the worktree, so these lie below it
        for name in guarded:
            (scratch / "guarded" / job.cwd.relative_to(environment.top) / name).mkdir(parents=True)
        overlays[0] = replace(overlays[0], below=[*scratch.glob("guarded"), *overlays[0].below])
    launch.prefix = with_overlays(overlays, scratch, launch.cwd)


def out_of_sight(environment: Environment, launch: Launch) -> list[Path]:
    """A CLI runs parts of itself inside its sandbox, and may be installed in the very project."""
    program = launch.program.resolve()
    return [path for path in environment.hidden if not program.is_relative_to(path)]


def common_arguments(job: Job, launch: Launch) -> list[str]:
    return [*([f"--model={job.model}"] if job.model else []), *(launch.agent.extra_args if job.extras else ())]


def http_server(url: str) -> Json:
    """Our MCP server as Claude Code and Gemini CLI take it. They fill in the token from the environment."""
    headers = {"Authorization": f"Bearer ${{{MCP_TOKEN_VARIABLE}}}"}
    return {MCP_NAME: {"type": "http", "url": url, "timeout": MCP_TIMEOUT_SEC * 1000, "headers": headers}}
