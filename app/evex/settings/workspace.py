"""Settings of worktrees and of the checks that run in them."""

from evex.settings.section import AbsolutePath, Section


class Workspace(Section):
    root: AbsolutePath | None = None
    """Holds mirrors, worktrees and `control/`. By default `/home/openhands/workspace` with OpenHands,
    else the user's data folder."""


class Check(Section):
    command: tuple[str, ...]
    """The program and its arguments."""
