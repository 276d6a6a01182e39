"""Waits for news on behalf of a command, and prints it."""

import json
import math
import time
from collections.abc import Iterator, Sequence

from evex.cli.client import Client
from evex.cli.output import print_progress, print_untrusted
from evex.core.errors import EvexError
from mcp_bridge import Json

UNFINISHED = ("queued", "running")
_CALL_SEC = 45


def replies(client: Client, ids: Sequence[str], seconds: float = math.inf) -> Iterator[Json]:
    """One reply of `wait` after another, across restarts of the daemon, until the time is up."""
    deadline = time.monotonic() + seconds
    while True:
        try:
            reply = client.call("wait", ids=ids or None, wait_sec=max(0, min(_CALL_SEC, deadline - time.monotonic())))
        except EvexError as fault:
            if fault.code != "DAEMON_LOST":
                raise
            continue
        yield reply
        if time.monotonic() >= deadline:
            return


def with_whole_output(client: Client, turn: Json) -> Json:
    """A tool's reply holds only the first page."""
    pages, offset = [turn.get("output", "")], turn.get("next_offset")
    if offset is None:
        return turn
    while offset is not None:
        page = client.call("get_turn_output", session_id=turn["session_id"], turn=turn["turn"], offset=offset)
        pages.append(page["text"])
        offset = page["next_offset"]
    return {**turn, "output": "".join(pages), "next_offset": None}


def headline(turn: Json) -> str:
    error = f" ({turn['error']['code']}: {turn['error']['message']})" if turn.get("error") else ""
    return f"{turn['agent']}, session {turn['session_id']}, turn {turn['turn']}: {turn['status']}{error}"


def print_turn(turn: Json) -> None:
    """Only the answer goes to stdout."""
    print_progress(headline(turn))
    for attachment in turn.get("attachments", ()):
        print_progress(f"Attachment: {json.dumps(attachment, ensure_ascii=False)}")
    for key in ("warning", "runs_by_itself", "held_back"):
        if key in turn:
            print_progress(f"{key}: {json.dumps(turn[key], ensure_ascii=False)}")
    for entry in turn.get("diff", {}).get("left_out", ()):
        print_progress(f"Not in the diff, {entry}")
    if advice := turn.get("next"):
        print_progress(advice)
    if turn.get("output"):
        print_untrusted(turn["output"])


def print_message(message: Json) -> None:
    if message["kind"] == "TURN_ENDED":
        print_untrusted(f"{headline(message)}\n{message.get('output', '')}")
    else:
        print_untrusted(json.dumps(message, ensure_ascii=False, indent=2))
