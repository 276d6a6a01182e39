"""When a Main is owed a wake."""

from dataclasses import dataclass
from pathlib import Path

from evex.core.messages import MAX_TEXT_CHARS, Message
from evex.core.missions import Child

FAILED_TO_START, UNDELIVERABLE, DELETED = "failed_to_start", "undeliverable", "deleted"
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


def owed_wake(child: Child, ending: Ending, *, reported: bool, changed_after_result: bool) -> Message | None:
    has_told_all = ending.status == "finished" and reported and not changed_after_result
    if has_told_all or ending.status == "canceled":
        return None
    return wake_message(child, ending, changed_after_result=changed_after_result)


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


def undeliverable_wake(refused: Message, kept_in: Path, cause: str) -> Message:
    """It holds nothing of the message, since any part of that may be what was refused."""
    error = f"Its {refused.kind} was refused. Unless a last try brings it, it is kept in {kept_in}. {cause[:1000]}"
    return Message(
        kind="RECOVERY_WAKE",
        child_id=refused.child_id,
        task_key=refused.task_key,
        message_key=f"wake:undelivered:{refused.id}",
        sent_at=refused.sent_at,
        fields={"status": UNDELIVERABLE, "terminal_response": "", "truncated": False, "error": error},
    )
