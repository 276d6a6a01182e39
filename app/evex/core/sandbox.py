"""The levels of access that a local agent can have, and the one calculation that picks among them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, get_args

from evex.core.errors import EvexError

Sandbox = Literal["read-only", "workspace-write", "full-access"]
_LOWEST_FIRST: tuple[Sandbox, ...] = get_args(Sandbox)

Network = bool | tuple[str, ...]  # nothing, anything, or these hosts


@dataclass(frozen=True)
class Overlay:
    """Shows other folders' files in a folder without copying them. What is written never reaches those."""

    folder: Path
    below: Sequence[Path] = ()  # lowest first
    keeps_writes: bool = True  # else they do not reach the folder either, and are gone when the program ends


@dataclass(frozen=True, kw_only=True)
class Environment:
    """What an agent's shell needs to build and test in a worktree."""

    top: Path
    variables: Mapping[str, str]
    script: Path  # for its shell to run inside the sandbox: sets those again, and puts the project's programs on PATH
    writable: Sequence[Path]  # at any level
    protected: Sequence[Path]  # even inside what is writable
    readable: Sequence[Path]
    checkout: Path | None  # the user's own, which stays out of sight
    network: Network
    overlays: Sequence[Overlay]
    scratch: Path  # on the worktree's file system, as an overlay needs


def lowest(*levels: Sandbox) -> Sandbox:
    return min(levels, key=_LOWEST_FIRST.index)


def choose_sandbox(requested: Sandbox | None, *, default: Sandbox, ceiling: Sandbox) -> Sandbox:
    """A default above the ceiling is lowered. A request above it is refused: the caller counts on getting it."""
    if requested is None:
        return lowest(default, ceiling)
    if lowest(requested, ceiling) != requested:
        raise EvexError(
            "SANDBOX_AUTHORITY_DENIED",
            f"The sandbox {requested!r} is above the ceiling {ceiling!r}. Ask for {ceiling!r} or less, "
            "or have the user raise sandboxCeiling in the config.",
        )
    return requested
