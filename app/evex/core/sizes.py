"""Keeps replies under the size at which hosts cut them."""

import json
from bisect import bisect_right
from collections.abc import Iterable
from typing import TypeVar

T = TypeVar("T")

# Hosts cut at 40,000 and differ in the unit, so count in the smallest. The rest is room for a reply's own fields.
REPLY_BYTES = 38_000


def to_json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False, separators=(",", ":"))


def json_bytes(value: object) -> int:
    return len(to_json(value).encode(errors="replace"))


def fitting_start(text: str, max_bytes: int) -> str:
    """The longest start of `text` that takes at most `max_bytes` as a JSON string."""
    text = text[:max_bytes]
    if json_bytes(text) <= max_bytes:
        return text
    return text[: bisect_right(range(1, len(text)), max_bytes, key=lambda length: json_bytes(text[:length]))]


def fitting_items(items: Iterable[T], max_bytes: int = REPLY_BYTES) -> list[T]:
    """As many of the first items as take at most `max_bytes` in a JSON list."""
    kept = []
    for item in items:
        max_bytes -= json_bytes(item) + 1
        if max_bytes < 0:
            break
        kept.append(item)
    return kept


def well_formed(text: str) -> str:
    """JSON can carry half of a surrogate pair, but UTF-8 cannot."""
    return text.encode(errors="replace").decode()
