"""The states of a Child.

A state is never stored. It follows from what is, so a crash cannot leave it wrong: the first row that applies is the
state. The supervisor takes the step that belongs to it, and `list_children` shows its status.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal, NamedTuple

from evex.core.wakes import SUSPENDED

Order = Literal["cancel", "checkout", "mission", "resume", "mail"]


@dataclass(frozen=True, kw_only=True)
class Situation:
    orders: frozenset[Order] = frozenset()  # that wait for it
    canceled: bool = False  # its capability is denied
    turn_open: bool = False  # a turn was begun, and its end has not been accounted for
    turn: str | None = None  # its latest: "queued", "running", or how it ended
    accounted: bool = True  # for that ending
    unsent: bool = False  # a message of its own has not reached its Main
    expects_children: bool = False  # a deputy that has told its Main nothing, and has more to hear from its own

    @property
    def stays_canceled(self) -> bool:
        return self.canceled and "resume" not in self.orders


class ChildState(NamedTuple):
    name: str
    applies: Callable[[Situation], bool]
    status: str | None  # None: how its last turn ended
    meaning: str
    leads_to: tuple[str, ...]  # besides `canceling`, which can follow any


CANCELING = ChildState(
    "canceling",
    lambda now: "cancel" in now.orders or (now.stays_canceled and now.turn_open),
    "canceling",
    "Its turn is being stopped, and its work committed",
    ("canceled", "preparing", "starting", "reporting", "resuming"),
)
CANCELED = ChildState(
    "canceled",
    lambda now: now.stays_canceled,
    "canceled",
    "Nothing runs until it is resumed",
    ("preparing", "starting", "reporting", "resuming"),
)
PREPARING = ChildState(
    "preparing", lambda now: "checkout" in now.orders, "queued", "Its worktree is being made", ("starting",)
)
STARTING = ChildState(
    "starting",
    lambda now: "mission" in now.orders,
    "queued",
    "Its agent is started, and its dependencies installed",
    ("queued", "running"),
)
QUEUED = ChildState("queued", lambda now: now.turn == "queued", "queued", "Its turn waits for a slot", ("running",))
RUNNING = ChildState(
    "running",
    lambda now: now.turn == "running",
    "running",
    "Its agent is at work",
    ("reporting", "resuming", "waiting"),
)
REPORTING = ChildState(
    "reporting",
    lambda now: now.unsent or not (now.accounted or now.expects_children),
    "running",
    "Its work is committed and checked, and its Main is told",
    ("resuming", "waiting", "ended"),
)
RESUMING = ChildState(
    "resuming",
    lambda now: bool(now.orders),
    "queued",
    "A resume, or a message to a deputy, begins its next turn",
    ("queued", "running", "ended"),
)
WAITING = ChildState(
    "waiting", lambda now: now.expects_children, "running", "A deputy waits for its Children", ("resuming", "reporting")
)
ENDED = ChildState("ended", lambda now: True, None, "Its Main has heard how its last turn ended", ("resuming",))

STATES = (CANCELING, CANCELED, PREPARING, STARTING, QUEUED, RUNNING, REPORTING, RESUMING, WAITING, ENDED)


def state_of(now: Situation) -> ChildState:
    return next(state for state in STATES if state.applies(now))


def status_of(now: Situation) -> str:
    return state_of(now).status or now.turn or "unknown"


def is_at_rest(now: Situation) -> bool:
    """Whether its Main has nothing more to expect of it."""
    if state_of(now) is CANCELED:
        return not now.unsent
    return state_of(now) is ENDED and now.turn not in SUSPENDED
