"""When a Main is owed a wake."""

from dataclasses import dataclass

from evex.core.messages import MAX_TEXT_CHARS, Message
from evex.core.missions import Child

FAILED_TO_START = "failed_to_start"
# A person can let the turn go on from these, so it is not over.
SUSPENDED = frozenset({"paused", "waiting_for_confirmation"})


@dataclass(frozen=True, kw_only=True)
class Ending:
    """How a Child's latest turn stopped."""

    key: str  # the same each time this ending is seen, and different for any other
    status: str  # "finished", "canceled", or what went wrong
    response: str = ""  # of this turn alone
    error: str | None = None
    settled: bool = False


@dataclass(frozen=True, kw_only=True)
class Turn:
    """What else is known of that turn."""

    reported: bool
    changed_after_result: bool
    children_at_work: bool


def is_waiting_for_children(ending: Ending, turn: Turn) -> bool:
    return ending.status == "finished" and turn.children_at_work and not turn.reported


def owed_wake(child: Child, ending: Ending, turn: Turn) -> Message | None:
    if ending.status == "canceled" or is_waiting_for_children(ending, turn):
        return None
    if ending.status == "finished" and turn.reported and not turn.changed_after_result:
        return None
    return wake_message(child, ending, changed_after_result=turn.changed_after_result)


def wake_message(child: Child, ending: Ending, *, changed_after_result: bool = False) -> Message:
    return child.message(
        "RECOVERY_WAKE",
        f"wake:{ending.key}",
        status=ending.status,
        terminal_response=ending.response[:MAX_TEXT_CHARS],
        truncated=len(ending.response) > MAX_TEXT_CHARS,
        error=ending.error and ending.error[:2000],
        changed_after_result=changed_after_result or None,
    )
