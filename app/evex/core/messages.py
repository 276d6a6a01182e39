"""What travels between a Main and its Children."""

import hashlib
import json
from functools import cached_property
from typing import Annotated, Literal

from pydantic import AfterValidator, Field

from evex.core.model import Json, Model
from evex.core.sizes import to_json

MAX_TEXT_CHARS = 20_000
MAX_FACTS_BYTES = 50_000
MAX_FACTS_DEPTH = 32

Kind = Literal[
    "MISSION", "CANCEL_MISSION", "RESUME_MISSION", "RESULT", "NEEDS_INPUT", "NAVIGATION", "RECOVERY_WAKE", "ANSWERED"
]
ORDERS = frozenset({"MISSION", "RESUME_MISSION"})  # each begins a turn
REPORTS = frozenset({"RESULT", "NEEDS_INPUT"})
_ALWAYS_THERE = {"message_key", "child_id", "task_key", "message_id", "sent_at"}
_FROM_THE_CHILD = REPORTS | {"NAVIGATION"}

# JSON allows these raw, but a reader may take them for the end of a line.
_LINE_BREAKS = {ord(character): f"\\u{ord(character):04x}" for character in "\x85\u2028\u2029"}


def _bounded(facts: Json) -> Json:
    level: list[object] = [facts]
    for _ in range(MAX_FACTS_DEPTH + 1):
        nested = [item.values() if isinstance(item, dict) else item for item in level if isinstance(item, dict | list)]
        level = [value for values in nested for value in values]
    if level:
        raise ValueError(f"is nested more than {MAX_FACTS_DEPTH} deep")
    try:
        size = len(to_json(facts).encode())
    except UnicodeEncodeError:
        raise ValueError("holds text that is not valid Unicode") from None
    if size > MAX_FACTS_BYTES:
        raise ValueError(f"is over {MAX_FACTS_BYTES} bytes; put long content in a file and name the file")
    return facts


Facts = Annotated[Json, AfterValidator(_bounded)]
Key = Annotated[str, Field(min_length=1, max_length=200)]


def digest(*parts: object) -> str:
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()[:32]


class Message(Model):
    kind: Kind
    child_id: str
    task_key: str
    message_key: str
    sent_at: str  # ISO 8601
    fields: Json = Field(default_factory=dict)

    @cached_property
    def id(self) -> str:
        """Equal for two sendings of one message. No key of a Child's can collide with a sibling's, or with ours."""
        return digest(self.child_id, "" if self.kind in _FROM_THE_CHILD else self.kind, self.message_key)

    def with_fields(self, **fields: object) -> "Message":
        return self.model_copy(update={"fields": self.fields | fields})

    def as_json(self) -> Json:
        address = {"child_id": self.child_id, "task_key": self.task_key, "message_id": self.id}
        return {"message_key": self.message_key, "kind": self.kind, **address, "sent_at": self.sent_at, **self.fields}

    def as_text(self) -> str:
        """The kind, then one line of JSON. What an agent wrote stays a string, so it cannot pose as a message."""
        body = to_json(self.as_json())
        return f"{self.kind}\n{body.translate(_LINE_BREAKS)}"


def read_message(text: str) -> Json:
    """The object in a text that `Message.as_text` made. Empty for any other text."""
    kind, _, body = text.partition("\n")
    try:
        content = json.loads(body)
    except (ValueError, RecursionError):
        return {}
    is_ours = isinstance(content, dict) and content.get("kind") == kind and content.keys() >= _ALWAYS_THERE
    return content if is_ours else {}
