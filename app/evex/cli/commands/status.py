from typing import Annotated

import typer

from evex.cli.client import Client
from evex.cli.news import headline
from evex.cli.options import AsJson, ConfigOption
from evex.cli.output import print_json, print_untrusted
from mcp_bridge import Json


def command(
    session: Annotated[str | None, typer.Argument(help="Show this session's turns.")] = None,
    config: ConfigOption = None,
    as_json: AsJson = False,
) -> None:
    """Show the daemon, recent sessions, open workboards and this project's Children, or one session."""
    with Client(config) as client:
        report = _session(client, session) if session else client.operate("status")
    if as_json:
        print_json(report)
    else:
        print_untrusted("\n".join(_turn_lines(report) if session else _overview_lines(report)))
        if report.get("workboards"):
            from evex.cli.boards import print_boards  # rich is slow to import

            print_boards(report["workboards"])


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
