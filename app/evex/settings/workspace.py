"""Settings of worktrees and of the checks that run in them."""

from pathlib import PurePosixPath
from typing import Any

from pydantic import Field, field_validator, model_validator

from evex.settings.section import AbsolutePath, Section


class Workspace(Section):
    root: AbsolutePath | None = None
    """Holds mirrors, worktrees and `control/`. By default `/home/openhands/workspace` with OpenHands,
    else the user's data folder."""
    copy_files: tuple[str, ...] = ()
    """Ignored files, such as `.env`, to copy from the user's checkout into each new worktree. Globs work."""

    @field_validator("copy_files")
    @classmethod
    def _inside_the_repository(cls, patterns: tuple[str, ...]) -> tuple[str, ...]:
        for path in map(PurePosixPath, patterns):
            if path.is_absolute() or ".." in path.parts or not path.parts:
                raise ValueError("give each path from the top of the repository, such as .env or config/*.local")
        return patterns


class Check(Section):
    """A list in place of the object is its `command`."""

    command: tuple[str, ...] = Field(min_length=1)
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
