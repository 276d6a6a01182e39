"""The levels of access that a local agent can have, and the one calculation that picks among them."""

from typing import Literal, get_args

from evex.core.errors import EvexError

Sandbox = Literal["read-only", "workspace-write", "full-access"]
_LOWEST_FIRST: tuple[Sandbox, ...] = get_args(Sandbox)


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
