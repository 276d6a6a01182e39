"""What Missions need from the places where agents live. An embedding host can supply its own.

Any method may raise `Unavailable` and will then be called again, as it will after a crash, so each must be repeatable.
"""

from collections.abc import Callable, Sequence
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Protocol

from evex.core.backend import Counts
from evex.core.grants import Main
from evex.core.messages import Message
from evex.core.missions import Child, ChildRequest
from evex.core.model import Json
from evex.core.wakes import Ending
from evex.core.worktrees import CheckRunner

RECIPIENT_MISSING = "RECIPIENT_MISSING"  # the code of the error for an agent that does not exist


@dataclass(frozen=True, kw_only=True)
class Access:
    """How a Child reaches EVEX."""

    url: str
    token: str
    hook_token: str
    gate: Path  # comes to exist when the Child is admitted; until then it must have no tools


@dataclass(frozen=True, kw_only=True)
class Sighting:
    child: Child
    status: str
    settled: bool  # its latest turn is over and accounted for
    updated_at: float | None = None
    usage: Counts = field(default_factory=dict)  # of all its turns


class Listener(Protocol):
    def changed(self, child: Child) -> None:
        """The Child's turn may have stopped."""

    def lost_track(self) -> None:
        """Changes to any Child may have been missed."""


class Inbox(Protocol):
    """Reaches an agent. `holds` and `deliver` together give delivery once by key."""

    async def holds(self, recipient_id: str, message: Message) -> bool: ...

    async def deliver(self, recipient_id: str, message: Message, *, again: bool) -> None:
        """Hand the message over without disturbing the recipient. With `again`, an earlier try may have arrived."""

    async def history(self, recipient_id: str, *, about: str | None = None, after: str | None = None) -> list[Json]:
        """For the dashboard: the messages that it holds, oldest first, of one Child or after one message's id."""


class Provider(Inbox, Protocol):
    """Hosts Children. It is also their Inbox, and that of the Mains that live with it."""

    @property
    def check_runner(self) -> CheckRunner | None:
        """Runs a check where the Child lives. With None it lives here: EVEX sandboxes the check, and commits."""

    def watch(self, listener: Listener, access: Callable[[Child], Access]) -> AbstractAsyncContextManager[None]:
        """Stays open while the service runs."""

    def vet(self, request: ChildRequest, main: Main) -> None:
        """Refuse what the settings alone rule out. Nothing has been created yet."""

    async def start(self, child: Child) -> None:
        """Create the Child and see it through any start-up, with no tools and no Mission."""

    async def send(self, child: Child, message: Message, *, again: bool) -> None:
        """Begin a turn with a Mission or a resume, or a deputy's turn with a message from one of its Children."""

    async def stop(self, child: Child, notice: Message) -> None:
        """End its turn for good."""

    async def observe(self, child: Child) -> Ending | None:
        """Begins no turn that `send` did not ask for.

        None while the Child is at work; the listener then hears when that may have changed.
        """

    async def settle(self, child: Child, ending: Ending) -> None:
        """Record that the Main is owed nothing more for this ending."""

    async def survey(self, among: Sequence[Child] | None = None) -> Sequence[Sighting]:
        """A quick look at these Children, or at all that it hosts."""

    def link(self, child: Child) -> str | None:
        """Where a person can watch the Child."""
