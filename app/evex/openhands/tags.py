"""A Child's record in its conversation's tags, whose keys are `[a-z0-9]+` and whose values hold 256 characters."""

from collections.abc import Sequence
from datetime import datetime
from itertools import count, takewhile

from pydantic import ValidationError

from evex.core.missions import Child
from evex.core.model import Json, read_stored
from evex.core.ports import Sighting
from evex.core.wakes import SUSPENDED
from evex.openhands.log import is_order, usage_of

SETTLED = "evexsettled"
_FAILED = "failed:"
_VALUE_CHARS = 256


def tags_of(child: Child) -> dict[str, str]:
    record = child.model_dump_json(exclude_defaults=True)
    pieces = (record[start : start + _VALUE_CHARS] for start in range(0, len(record), _VALUE_CHARS))
    for_people = {"evexmain": child.main_id, "evextask": child.task_key, "evexrole": child.role}
    return for_people | {f"evex{number}": piece for number, piece in enumerate(pieces)}


def child_in(conversation: Json) -> Child | None:
    tags = conversation.get("tags") or {}
    pieces = takewhile(bool, (tags.get(f"evex{number}", "") for number in count()))
    try:
        child = read_stored(Child, "".join(pieces))
    except ValidationError:
        return None
    return child if child.id == conversation["id"] else None  # a fork copies its parent's tags


def ending_key(conversation: Json) -> str:
    return f"{conversation['last_user_message_id']}:{conversation['execution_status']}"


def failure_key(conversation: Json) -> str:
    """For an error that OpenHands does not show as one: a time-out, or a failure of Codex's model."""
    return f"{_FAILED}{ending_key(conversation)}"


def is_settled(conversation: Json) -> bool:
    return conversation["tags"].get(SETTLED) in (ending_key(conversation), failure_key(conversation))


def status_of(conversation: Json) -> str:
    has_failed = conversation["tags"].get(SETTLED) == failure_key(conversation)
    return "error" if has_failed else str(conversation["execution_status"])


def key_of_old_stop(conversation: Json, prompts: Sequence[Json]) -> str | None:
    """Its key now, if the stop that was last accounted for still stands though messages have come since."""
    settled = conversation["tags"].get(SETTLED, "")
    if any(map(is_order, takewhile(lambda prompt: prompt["id"] not in settled, prompts))):
        return None
    if settled.startswith(_FAILED) or settled.endswith(":stuck"):  # a message can turn these into `idle`
        return failure_key(conversation)
    return ending_key(conversation) if settled.endswith(f":{conversation['execution_status']}") else None


def sighting_of(conversation: Json) -> Sighting | None:
    if (child := child_in(conversation)) is None:
        return None
    status = status_of(conversation)
    return Sighting(
        child=child,
        status="queued" if status == "idle" else status,
        settled=is_settled(conversation) and status not in SUSPENDED,
        updated_at=datetime.fromisoformat(conversation["updated_at"]).timestamp(),
        usage=usage_of(conversation),
    )
