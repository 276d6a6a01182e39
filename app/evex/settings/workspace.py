"""Settings of worktrees, and of what is installed and run in them."""

import re
from pathlib import Path, PurePosixPath
from typing import Annotated, Any

from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from evex.settings.section import AbsolutePath, Section


def _inside_the_repository(patterns: tuple[str, ...]) -> tuple[str, ...]:
    for path in map(PurePosixPath, patterns):
        if path.is_absolute() or ".." in path.parts or not path.parts:
            raise ValueError("give each path from the top of the repository, such as .env or config/*.local")
    return patterns


def _as_lists(commands: Any) -> Any:
    if isinstance(commands, str) or (isinstance(commands, list) and any(isinstance(c, str) for c in commands)):
        raise ValueError('it is a list of commands, each a list itself, such as [["npm", "ci"]]')
    return commands


def _only_hosts(network: bool | tuple[str, ...]) -> bool | tuple[str, ...]:
    if isinstance(network, bool):
        return network
    if not all(re.fullmatch(r"(\*\.)?[\w-]+(\.[\w-]+)*", host) for host in network):
        raise ValueError("name each host with no scheme, port or path, such as example.com or *.example.com")
    return tuple(host.lower() for host in network)


def project_name(name: str) -> str:
    if name.startswith(("/", "~")):
        return str(Path(name).expanduser().resolve())
    if "/" not in name.strip("/") or name.startswith("."):
        raise ValueError("a project is named by a path that starts with / or ~, or as owner/name")
    return name.lower().removesuffix(".git")


CopyFiles = Annotated[tuple[str, ...], AfterValidator(_inside_the_repository)]
Command = Annotated[tuple[str, ...], Field(min_length=1)]
ProjectName = Annotated[str, AfterValidator(project_name)]


class Workspace(Section):
    root: AbsolutePath | None = None
    """Holds mirrors, worktrees, their environments and `control/`. By default `/home/openhands/workspace` with
    OpenHands, else the user's data folder."""
    copy_files: CopyFiles = ()
    """Ignored files, such as `.env`, to copy from the user's checkout into each new worktree. Globs work."""


class Check(Section):
    """A list in place of the object is its `command`."""

    command: Command
    """The program and its arguments."""
    timeout_sec: int = Field(600, ge=1, le=7200)
    """How long it may run."""
    network: bool = False
    """Whether the local sandbox lets it use the network."""
    env: dict[str, str] = Field(default_factory=dict)
    """Variables to set for it."""
    readable: tuple[AbsolutePath, ...] = ()
    """What the local sandbox lets it read besides the system, the toolchains and the worktree."""

    @model_validator(mode="before")
    @classmethod
    def _from_argv(cls, data: Any) -> Any:
        if isinstance(data, str):
            raise ValueError('a check is a list, such as ["npm", "test"]; for a shell use ["sh", "-c", "..."]')
        return {"command": data} if isinstance(data, list | tuple) else data


class ProjectEntry(Section):
    setup: Annotated[tuple[Command, ...] | None, BeforeValidator(_as_lists)] = None
    """The commands that install its dependencies, in place of the derived ones. `[]` installs nothing."""
    setup_secrets: tuple[Annotated[str, Field(min_length=1)], ...] = ()
    """The credentials that its set-up gets: names of variables, paths that start with `/` or `~`, and ignored files
    of the checkout, such as `.npmrc`."""
    checks: dict[str, Check] | None = None
    """Its checks, in place of the derived `test` and of global ones with the same names."""
    copy_files: CopyFiles | None = None
    """In place of `workspace.copyFiles`."""
    readable: tuple[AbsolutePath, ...] = ()
    """More paths that its set-up and checks may read."""
    network: Annotated[bool | tuple[str, ...], AfterValidator(_only_hosts)] = False
    """What its agents' shells and its checks may reach: nothing, anything, or these hosts."""
