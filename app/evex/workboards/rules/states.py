"""Every move that a board or an item can make. A status changes nowhere else."""

from collections.abc import Mapping
from typing import Literal, TypeVar

from evex.core.errors import EvexError

BoardStatus = Literal["active", "paused", "completed", "canceled", "archived"]
BoardMove = Literal["pause", "resume", "complete", "cancel", "archive"]
ItemStatus = Literal["ready", "running", "submitted", "merging", "accepted", "failed", "blocked", "canceled"]
S = TypeVar("S", BoardStatus, ItemStatus)

BOARD_MOVES: Mapping[BoardStatus, Mapping[str, BoardStatus]] = {
    "active": {"pause": "paused", "complete": "completed", "cancel": "canceled"},
    "paused": {"resume": "active", "complete": "completed", "cancel": "canceled"},
    "completed": {"archive": "archived"},
    "canceled": {"archive": "archived"},
    "archived": {},
}

ITEM_MOVES: Mapping[ItemStatus, Mapping[str, ItemStatus]] = {
    "ready": {"start": "running", "cancel": "canceled"},
    "running": {
        "submit": "submitted",
        "fail": "failed",
        "interrupt": "ready",
        "send_back": "ready",
        "block": "blocked",
        "cancel": "canceled",
    },
    "submitted": {
        "accept": "accepted",
        "queue_merge": "merging",
        "send_back": "ready",
        "block": "blocked",
        "cancel": "canceled",
    },
    "merging": {"land": "accepted", "send_back": "ready", "block": "blocked", "cancel": "canceled"},
    "failed": {"retry": "ready", "cancel": "canceled"},
    "blocked": {"retry": "ready", "retry_review": "submitted", "retry_merge": "merging", "cancel": "canceled"},
    "accepted": {},
    "canceled": {},
}


def moved(table: Mapping[S, Mapping[str, S]], status: S, move: str, *, what: str, code: str) -> S:
    if move not in table[status]:
        starts = " or ".join(start for start, moves in table.items() if move in moves)
        raise EvexError(f"{code}_INVALID_TRANSITION", f"Cannot {move} {what}: it is {status}, and must be {starts}.")
    return table[status][move]
