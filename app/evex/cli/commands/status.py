from typing import Annotated

import typer

from evex.cli.client import Client
from evex.cli.news import headline
from evex.cli.options import AsJson, Config
from evex.cli.output import print_json, print_untrusted
from evex.core.errors import EvexError
from mcp_bridge import Json

_BOARDS_SHOWN = 5  # of each status, latest first


def command(
    session: Annotated[str | None, typer.Argument(help="Show this session's turns.")] = None,
    config: Config = None,
    as_json: AsJson = False,
) -> None:
    """Show the daemon, recent sessions, open workboards and this project's Children, or one session."""
    with Client(config) as client:
        report = (
            _session(client, session) if session else client.operate("status") | _children(client) | _boards(client)
        )
    if as_json:
        print_json(report)
    else:
        print_untrusted("\n".join(_turn_lines(report) if session else _overview_lines(report)))
        if report.get("workboards"):
            from evex.cli.boards import print_boards  # rich is slow to import

            print_boards(report["workboards"])


def _children(client: Client) -> Json:
    try:
        return {"children": client.call("list_children")["children"]}
    except EvexError:  # this directory is in no project, or Missions are off
        return {"children": []}


def _boards(client: Client) -> Json:
    try:
        listed = [client.call("get_workboard", status=status)["workboards"] for status in ("active", "paused")]
    except EvexError:  # workboards are off
        return {"workboards": []}
    return {"workboards": [_board(client, summary) for summaries in listed for summary in summaries[:_BOARDS_SHOWN]]}


def _board(client: Client, summary: Json) -> Json:
    try:
        board = client.call("get_workboard", workboard_id=summary["workboard_id"])
    except EvexError as fault:
        return {**summary, "items": [], "error": str(fault)}
    return {key: value for key, value in board.items() if key not in ("integrator_brief", "next_offset")}


def _session(client: Client, session: str) -> Json:
    turns, start = [], 0
    while start is not None:
        page = client.call("get_session", session_id=session, from_turn=start, max_chars_per_turn=200)
        turns += page["session"]["turns"]
        start = page["next_turn"]
    return {**page["session"], "turns": turns}


def _turn_lines(session: Json) -> list[str]:
    return [f"{headline(turn)}\n  {' '.join(turn['prompt'].split())}" for turn in session["turns"]]


def _overview_lines(report: Json) -> list[str]:
    daemon, sessions = report["daemon"], report["sessions"]
    return [
        f"EVEX {daemon['version']}, process {daemon['pid']}, {daemon['url']}; hosts connected: {daemon['hosts']}",
        *([f"The config is not in force. {daemon['config_fault']}"] if daemon["config_fault"] else []),
        *(["It restarts once its work has ended."] if daemon["restart_pending"] else []),
        *report["next_safe_actions"],
        f"Agents: {', '.join(report['configured_backends']) or 'none'}",
        f"Turns running: {sessions['running']}; queued: {sessions['queued']}; sessions: {sessions['sessions']}",
        *(f"{each['session_id']}  {each['status']:11}  {each['title'][:60]}" for each in sessions["recent"]),
        *(["Children of this project:"] if report["children"] else []),
        *(
            f"{each['child_id']}  {each['status']:11}  {each['task_key']} ({each['role']})"
            for each in report["children"]
        ),
    ]
