"""What the three agent CLIs have in common: a prompt on stdin and one JSON event a line on stdout."""

import asyncio
import os
import re
import shutil
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import ClassVar, Literal, cast, get_args

from evex.agents import access, variables
from evex.agents.failures import failure, killed
from evex.agents.guard import Guard, guard, refuse_writing_in_config
from evex.agents.launch import MCP_TOKEN_VARIABLE, Launch, Program
from evex.agents.place import Place
from evex.agents.reader import GiveUp, Reader
from evex.agents.shell_git import global_config, variables_for_git
from evex.agents.traces import Traces, make_empty_folders
from evex.agents.verdicts import Verdict, read_verdict
from evex.core.backend import Auth, Health, Job, Report, ResumeFailed
from evex.core.errors import EvexError
from evex.core.sandbox import Environment, Sandbox
from evex.settings import CurrentSettings
from evex.settings.local import CliAgent
from evex.system import process, toolchains
from evex.system.git import Config
from evex.system.sandbox import with_overlays

_SAID_CHARS = 1000
_STDERR_BYTES = 2**16
_NO_ANSWER = "The agent ended its turn without a word. Look at the files, or ask it in the same session."


class Cli(ABC):
    name: ClassVar[str]
    login: ClassVar[str]  # completes "have the user ..."
    lost_session: ClassVar[str]  # a pattern for what it says when told to resume a session that it no longer has
    key_variable: ClassVar[str]
    own_variables: ClassVar[tuple[str, ...]]
    limits: ClassVar[tuple[str, ...]] = ()
    reader: ClassVar[type[Reader]]
    max_prompt_chars = 2_000_000
    guarded: tuple[str, ...] = ()  # names over which its sandbox mounts a device, if nothing is there
    has_shell = True  # below full-access

    def __init__(self, settings: CurrentSettings) -> None:
        self._settings = settings

    @abstractmethod
    def arguments(self, job: Job, launch: Launch) -> list[str]:
        """Runs in a thread, and may change the launch's `env`, `cwd` and `stdin`."""

    @abstractmethod
    async def auth(self, program: Program) -> Auth:
        """Whether it has a login of its own."""

    @abstractmethod
    def obstacle(self, program: Program, sandbox: Sandbox, cwd: Path | None) -> EvexError | None:
        """Why it cannot run at this level. Runs in a thread."""

    def provider_variables(self, agent: CliAgent, users: Mapping[str, str]) -> dict[str, str]:
        """Those that choose its provider, from the user's variables and its own config. Runs in a thread."""
        return {}

    def own_files(self, place: Place) -> list[Path]:
        """What its agent must read outside the project, such as the user's skills. Runs in a thread."""
        return []

    async def look_around(self, job: Job, launch: Launch) -> None:  # noqa: B027
        """Find out what `arguments` needs and cannot wait for."""

    def explain(self, said: str, report: Report) -> str:
        """Add what else is known of a failure."""
        return said

    async def probe(self, provider: Mapping[str, str] | None = None) -> Health:
        try:
            program = await asyncio.to_thread(self.program, provider or {})
            version = await program.version()
            auth: Auth = "authenticated" if program.key else await self.auth(program)
        except EvexError as error:
            return Health(problem=error.message)
        except OSError as error:
            return Health(problem=self._cannot_start(error).message)

        def find_obstacles() -> dict[Sandbox, EvexError | None]:
            verdict = read_verdict(program.settings.state_dir, self.name)
            return {
                s: self.obstacle(program, s, None) or verdict.refusal(self.name, version, s) for s in get_args(Sandbox)
            }

        obstacles = await asyncio.to_thread(find_obstacles)
        problem = lowest.message if (lowest := obstacles["read-only"]) else None
        if auth == "unauthenticated" and not problem:
            problem = f"It is not logged in. Have the user {self.login}, or set agents.{self.name}.provider.apiKeyEnv."
        return Health(
            path=str(program.path),
            version=version,
            auth=auth,
            problem=problem,
            sandboxes=tuple(level for level, obstacle in obstacles.items() if not obstacle),
            limits=self.limits,
        )

    async def admit(self, cwd: Path, sandbox: Sandbox) -> None:
        await self._admitted(cwd, sandbox, {})

    async def run(self, job: Job, report: Report) -> Literal["completed"]:
        traces = Traces(self._settings().state_dir, job.session_id, job.turn)
        # Not cancelled half-way, which would leave its files behind.
        preparing = asyncio.ensure_future(self._prepare(job, traces))
        try:
            return await self._run(job, report, *await asyncio.shield(preparing))
        except OSError as error:
            raise self._cannot_start(error) from None
        finally:
            await process.despite_cancellation(asyncio.ensure_future(_clear_up(preparing, traces, report)))

    def program(self, provider: Mapping[str, str]) -> Program:
        """`provider` holds variables of one host's that choose a provider. Blocks."""
        settings = self._settings()
        agent = cast(CliAgent, settings.agents.of(self.name))
        wanted = os.path.expanduser(agent.bin or self.name)
        found = shutil.which(wanted, path=os.pathsep.join(variables.search_path()))
        if not (found and os.path.isabs(found)):
            raise EvexError(
                "AGENT_NOT_INSTALLED",
                f"Cannot find the program {wanted!r}. Install it, or set agents.{self.name}.bin to its full path.",
            )
        env = variables.inherited_environment(Path(found), self.own_variables)
        env |= self.provider_variables(agent, {**os.environ, **provider}) | agent.provider.env
        if key := variables.api_key(self.name, agent.provider):
            env[self.key_variable] = key
        return Program(settings=settings, agent=agent, path=Path(found), env=env, key=key)

    async def _run(self, job: Job, report: Report, launch: Launch, arguments: list[str]) -> Literal["completed"]:
        reader, stderr = self.reader(job, report, launch), process.Capture(_STDERR_BYTES, keep_end=True)
        try:
            code = report.exit_code = await process.stream(
                [*launch.prefix, launch.program.path, *arguments],
                env=launch.env,
                cwd=launch.cwd,
                stdin=launch.stdin.encode(errors="replace"),
                mark=job.mark,
                on_line=reader.read_line,
                on_stderr=stderr.add,
                max_line_bytes=reader.max_bytes,
            )
        except GiveUp as cause:
            raise failure(self.name, self.login, str(cause)) from None
        finally:
            reader.close(stderr.kept)
        await reader.confirm()
        if reader.succeeded:
            report.details |= {} if report.output.strip() else {"warning": _NO_ANSWER}
            return "completed"
        if code < 0 or (code in (129, 130, 137, 143) and not reader.error):
            raise killed(self.name, abs(code) % 128)
        if job.native_id and not reader.native_id and re.search(self.lost_session, f"{reader.error}\n{report.stderr}"):
            raise ResumeFailed
        error = self.explain(reader.redact(reader.error or "")[:_SAID_CHARS], report)
        unfinished = f"{report.stderr.strip()[-_SAID_CHARS:] or 'nothing'}, and exited with {code}"
        raise failure(self.name, self.login, error, stderr="" if reader.error else unfinished)

    async def _prepare(self, job: Job, traces: Traces) -> tuple[Launch, list[str]]:
        program, place = await self._admitted(job.cwd, job.sandbox, job.provider_variables, job.environment)
        git = await global_config(place) if self.has_shell and job.sandbox != "full-access" else None
        guarded = await guard(place) if job.sandbox == "workspace-write" else None
        launch = await asyncio.to_thread(self._launch, job, program, place, traces, guarded, git)
        await self.look_around(job, launch)
        return launch, await asyncio.to_thread(self._arguments, job, launch)

    def _launch(
        self, job: Job, program: Program, place: Place, traces: Traces, guarded: Guard | None, git: Config | None
    ) -> Launch:
        scratch, environment = traces.begin(job.cwd, guarded, job.environment), job.environment
        needed = [*toolchains.readable(program.env["PATH"], [str(program.path)]), *self.own_files(place), scratch]
        launch = Launch(
            program=program,
            place=place,
            access=access.access_of(
                program.settings,
                place,
                environment=environment,
                add_dirs=job.add_dirs,
                search_path=(environment.variables if environment else program.env)["PATH"],
                needed=needed,
            ),
            guard=guarded,
            private=traces.private,
            scratch=scratch,
            env=dict(program.env),
            cwd=job.cwd,
            stdin=f" {job.prompt}" if job.prompt.startswith("/") else job.prompt,  # else it would run as a command
        )
        if git is not None:
            launch.git_variables = variables_for_git(git, place, scratch, self.guarded)
        if job.mcp:
            launch.env |= {MCP_TOKEN_VARIABLE: job.mcp.token, **variables.past_the_proxy(job.mcp.url, launch.env)}
        if environment and self.has_shell:
            _enter(job, environment, launch, traces, self.guarded)
        return launch

    def _arguments(self, job: Job, launch: Launch) -> list[str]:
        with launch.cleanup:
            arguments = self.arguments(job, launch)
            if any("\0" in argument for argument in arguments):
                raise EvexError("INVALID_ARGUMENTS", "The model's name or extraArgs holds a NUL character. Remove it.")
            launch.cleanup = launch.cleanup.pop_all()
        if job.extras:
            launch.env.update(launch.program.agent.extra_env)
        return arguments

    async def _admitted(
        self, cwd: Path, sandbox: Sandbox, provider: Mapping[str, str], environment: Environment | None = None
    ) -> tuple[Program, Place]:
        def look() -> tuple[Program, Place, Verdict]:
            program, place = self.program(provider), Place.of(cwd, environment)
            if sandbox == "workspace-write":
                access.refuse_writing_over_us(program.settings, cwd)
                refuse_writing_in_config(place)
            if obstacle := self.obstacle(program, sandbox, cwd):
                raise obstacle
            return program, place, read_verdict(program.settings.state_dir, self.name)

        program, place, verdict = await asyncio.to_thread(look)
        if sandbox in verdict.faults:  # only then is it worth a process to see whether the CLI has been replaced
            version = verdict.version
            with suppress(OSError):
                version = await program.version()
            if refusal := verdict.refusal(self.name, version, sandbox):
                raise refusal
        return program, place

    def _cannot_start(self, error: OSError) -> EvexError:
        return EvexError("AGENT_NOT_INSTALLED", f"Cannot start {self.name}: {error}. Check agents.{self.name}.bin.")


async def _clear_up(preparing: asyncio.Future[tuple[Launch, list[str]]], traces: Traces, report: Report) -> None:
    await asyncio.wait([preparing])
    if not preparing.exception():
        await asyncio.to_thread(preparing.result()[0].cleanup.close)
    report.details |= await traces.end()


def _enter(job: Job, environment: Environment, launch: Launch, traces: Traces, guarded: Sequence[str]) -> None:
    """The CLI keeps its own PATH, on which it finds `node`. Each gives the variables to its shell in its own way."""
    scratch, overlays = traces.beside(environment.scratch), list(environment.overlays)
    scratch.mkdir(exist_ok=True)
    # A device among the files stops pytest and `git add -A`. An empty folder in its place disturbs neither.
    if job.sandbox == "workspace-write":
        make_empty_folders(job.cwd, guarded)
    elif overlays:  # other readers may share the worktree, so these lie below it
        for name in guarded:
            (scratch / "guarded" / job.cwd.relative_to(environment.top) / name).mkdir(parents=True)
        overlays[0] = replace(overlays[0], below=[*scratch.glob("guarded"), *overlays[0].below])
    launch.prefix = with_overlays(overlays, scratch, launch.cwd)
