"""What a control was drawn for. An action that names another version than the current one is refused.

A version changes when a person might decide otherwise, and not with every step of an agent.
"""

from evex.core.model import Json
from evex.turns.records import Session
from evex.workboards.rules.board import Board


def of_approval(request: Json) -> str:
    return f"{request['state']}-{request['expires_at']}"


def of_child(row: Json) -> str:
    if row["concern"]:
        return str(row["concern"]["message_id"])
    return "at-work" if row["status"] in ("running", "queued") else f"{row['status']}-{row['updated_at']}"


def of_session(session: Session) -> str:
    return str(session.turns)


def of_board(board: Board) -> str:
    return f"{board.status}-{board.status_since}"
