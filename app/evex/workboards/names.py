"""The names of a board's branches, worktrees and turns. They are derived, so a crash cannot lose them."""

from evex.workboards.rules.board import Board
from evex.workboards.rules.item import Item, Step


def integration_branch(board: Board) -> str:
    return f"evex/{prefix(board.id)}/integration"


def item_branch(board: Board, item: Item) -> str:
    return f"evex/{prefix(board.id)}/item-{item.key}"


def merge_folder(board: Board) -> str:
    return f"{prefix(board.id)}-merge"


def item_folder(board: Board, item: Item) -> str:
    return f"{prefix(board.id)}-item-{item.key}"


def reading_folder(board: Board, commit: str) -> str:
    return f"{prefix(board.id)}-at-{commit[:12]}"


def folders_in_use(board: Board) -> set[str]:
    unsettled = [item for item in board.items if not item.settled]
    commits = {item.base for item in unsettled if item.base} | (
        {board.integration.head} if board.integration else set()
    )
    shared = {merge_folder(board), *(reading_folder(board, commit) for commit in commits)} if unsettled else set()
    return shared | {item_folder(board, item) for item in unsettled}


def turn_key(item: Item, step: Step, lease_id: str = "") -> str:
    return f"{item.key}/{step}/{lease_id}"


def prefix(board_id: str) -> str:
    return f"board-{board_id[:8]}"
