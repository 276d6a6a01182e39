"""A workboard as a table for the terminal."""

from collections.abc import Iterable

from rich.console import Console, Group
from rich.table import Table
from rich.text import Text

from mcp_bridge import Json

_COLOURS = {"accepted": "green", "failed": "red", "blocked": "red", "canceled": "dim", "ready": ""}


def print_boards(boards: Iterable[Json]) -> None:
    for board in boards:
        Console().print("", board_table(board))


def board_table(board: Json) -> Group:
    """`board` is what `get_workboard` returns."""
    table = Table("Item", "Title", "Status", "Agent", "Reviewer", "Attempts", "Note", box=None, pad_edge=False)
    for item in board["items"]:
        status = "in review" if item["status"] == "submitted" and item.get("reviewer") else item["status"]
        cells = (item["key"], item["title"], status, item.get("agent"), item.get("reviewer"), item["attempts"])
        row = [_plain(cell or "") for cell in (*cells, _note(item))]
        row[2].stylize(_COLOURS.get(status, "yellow"))
        table.add_row(*row)
    state = board["activity"].replace("_", " ") if board["status"] == "active" else board["status"]
    lines = [f"{decision['item_key']}: {decision['reason']}" for decision in board.get("decisions", [])]
    lines += [board["error"]] if "error" in board else []
    if integration := board.get("integration"):
        lines.append(f"Branch {integration['branch']} at {integration['head_sha'][:12]}")
        if why := integration.get("not_copied_because"):
            lines.append(f"Not copied to your repository: {why}")
    heading = _plain(f"{board['title']} ({state})  {board['workboard_id']}", "bold")
    return Group(heading, table, *map(_plain, lines))


def _note(item: Json) -> str:
    if item.get("gate") == "pending" and item["status"] == "ready":
        return "needs approval"
    return f"after {item['waiting_for']}" if "waiting_for" in item else item.get("failure_code", "")


def _plain(text: str, style: str = "") -> Text:
    """Agents wrote some of this, so it is neither markup nor escape codes."""
    return Text("".join(c if c.isprintable() else " " for c in text), style=style)
