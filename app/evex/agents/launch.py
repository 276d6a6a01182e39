"""One start of a CLI, under the settings of that moment."""

import os
import re
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path

from evex.agents.access import Readable
from evex.agents.guard import Guard
from evex.agents.place import Place
from evex.core.backend import Job
from evex.core.sandbox import Network
from evex.settings import Settings
from evex.settings.local import CliAgent
from evex.system import process

MCP_TOKEN_VARIABLE = "EVEX_MCP_TOKEN"
_PROBE_SEC = 20
_SECRET_VARIABLE = re.compile(r"(KEY|TOKEN|SECRET|PASSPHRASE|HEADERS|TOKEN_BEDROCK)$")


@dataclass(frozen=True, kw_only=True)
class Program:
    settings: Settings
    agent: CliAgent
    path: Path
    env: dict[str, str] = field(repr=False)
    key: str | None = field(repr=False)

    async def ask(self, *arguments: str) -> process.Completed:
        return await process.run([self.path, *arguments], env=self.env, cwd=Path(os.sep), timeout_sec=_PROBE_SEC)

    async def version(self) -> str:
        done = await self.ask("--version")
        if done.returncode:
            raise OSError(done.stderr.decode(errors="replace").strip()[-300:] or "it gave no version")
        return done.stdout.decode(errors="replace").strip()[:100]


@dataclass(kw_only=True)
class Launch:
    program: Program
    place: Place
    access: Readable
    guard: Guard | None  # under workspace-write
    private: Path  # a folder that the agent cannot read
    scratch: Path  # one that it can
    env: dict[str, str] = field(repr=False)
    cwd: Path
    stdin: str = field(repr=False)
    git_variables: dict[str, str] = field(default_factory=dict)  # for its sandboxed shell
    prefix: list[str] = field(default_factory=list)  # what starts the program
    ignored: list[Path] = field(default_factory=list)  # in the project, for a CLI whose tools pass over those
    cleanup: ExitStack = field(default_factory=ExitStack)

    @property
    def secret_variables(self) -> dict[str, str]:
        return {name: value for name, value in self.env.items() if _SECRET_VARIABLE.search(name)}

    def common_arguments(self, job: Job) -> list[str]:
        return [
            *([f"--model={job.model}"] if job.model else []),
            *(self.program.agent.extra_args if job.extras else ()),
        ]


def allowed_hosts(network: Network) -> list[str]:
    return ["*"] if network is True else list(network or ())
