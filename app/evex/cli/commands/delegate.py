import codecs
import os
import stat
import sys
import threading
from pathlib import Path
from typing import Annotated

import typer

from evex.cli.client import Client
from evex.cli.news import UNFINISHED, headline, print_turn, replies, with_whole_output
from evex.cli.options import AsJson, ConfigOption
from evex.cli.output import print_json, print_progress
from evex.core.errors import EvexError
from mcp_bridge import Json
from mcp_bridge.framing import MAX_FRAME_BYTES


def command(
    agent: Annotated[str, typer.Argument(help="codex, claude, gemini or manus.")],
    prompt: Annotated[str, typer.Argument(help="The task. What is piped in follows it.")] = "-",
    session: Annotated[str | None, typer.Option(help="Continue this session, or hand it to this agent.")] = None,
    cwd: Annotated[Path | None, typer.Option(help="Where the agent works. By default, here.")] = None,
    sandbox: Annotated[str | None, typer.Option(help="read-only, workspace-write or full-access.")] = None,
    model: Annotated[str | None, typer.Option(help="The agent's model.")] = None,
    effort: Annotated[str | None, typer.Option(help="How hard it reasons, such as low or high.")] = None,
    diff: Annotated[str | None, typer.Option(help="Attach a diff: uncommitted, branch or a range.")] = None,
    add_dir: Annotated[list[str] | None, typer.Option(help="Another folder that it may read. Repeatable.")] = None,
    image: Annotated[list[str] | None, typer.Option(help="An image to show it. Repeatable.")] = None,
    mcp_server: Annotated[list[str] | None, typer.Option(help="One of policy.mcpServers. Repeatable.")] = None,
    timeout: Annotated[int | None, typer.Option(help="How many seconds the turn may run.")] = None,
    key: Annotated[str | None, typer.Option(help="An idempotency key: the same one starts no second turn.")] = None,
    data_class: Annotated[str | None, typer.Option(help="Lets text of this class go to Manus, once approved.")] = None,
    max_cost: Annotated[float | None, typer.Option(help="The most, in USD, that a Manus turn may cost.")] = None,
    detach: Annotated[bool, typer.Option("--detach", help="Print the session's id and leave it running.")] = False,
    config: ConfigOption = None,
    as_json: AsJson = False,
) -> None:
    """Give a task to an agent and print its answer. Exits 1 unless the turn completes."""
    whole = _with_stdin(prompt)
    with Client(config, progress=print_progress) as client:
        turn = client.call(
            "delegate_task",
            agent=agent,
            prompt=whole,
            session_id=session,
            # Always named: from outside the roots, a tool would fall back to defaults.cwd and surprise a person.
            cwd=str(cwd) if cwd else None if session else ".",
            sandbox=sandbox,
            model=model,
            reasoning_effort=effort,
            diff=diff,
            add_dirs=add_dir,
            images=image,
            mcp_servers=mcp_server,
            timeout_sec=timeout,
            idempotency_key=key,
            allow_remote_egress=bool(data_class),
            data_classification=data_class,
            estimated_cost=max_cost,
            wait_sec=0,
        )
        if whole == prompt and sys.stdin and stat.S_ISFIFO(os.fstat(sys.stdin.fileno()).st_mode):
            print_progress("Nothing was piped in, so the agent has only the task.")  # as by `git diff`, all staged
        if not detach:
            turn = with_whole_output(client, _follow(client, turn))
        if as_json:
            print_json(turn)
        elif detach:
            print(turn["session_id"], flush=True)
        else:
            print_turn(turn)
    raise typer.Exit(0 if turn["status"] in ("completed", *UNFINISHED) else 1)


def _with_stdin(prompt: str) -> str:
    task = "" if prompt == "-" else prompt
    if sys.stdin is None:  # it is closed
        return task
    if sys.stdin.isatty():
        return task or _read_stdin("Type the task, then press Ctrl-D.", after_sec=0)
    piped = _read_stdin("Waiting for stdin to end. If nothing is piped in, add `< /dev/null`.", after_sec=2)
    return "\n\n".join(part for part in (task, piped) if part.strip())


def _read_stdin(hint: str, *, after_sec: float) -> str:
    hinting = threading.Timer(after_sec, print_progress, [hint])
    hinting.start()
    try:
        typed = sys.stdin.buffer.read(MAX_FRAME_BYTES + 1)
    finally:
        hinting.cancel()
    if len(typed) > MAX_FRAME_BYTES:
        raise EvexError(
            "INVALID_ARGUMENTS", "The prompt is too long. Put the text in a file and name the file in the task."
        )
    # A diff holds each file's own bytes, so one old Latin-1 file must not stop a review. PowerShell saves UTF-16.
    is_wide = typed.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    return typed.decode("utf-16" if is_wide else "utf-8-sig", errors="backslashreplace")


def _follow(client: Client, turn: Json) -> Json:
    session = turn["session_id"]
    try:
        if turn["status"] in UNFINISHED:
            print_progress(headline(turn))
        news = replies(client, [session])
        while turn["status"] in UNFINISHED:
            next(news)  # it may be of an earlier turn
            page = client.call("get_session", session_id=session, from_turn=turn["turn"], max_chars_per_turn=100_000)
            turn = page["session"]["turns"][0]
    except KeyboardInterrupt:
        print_progress(f"\nThe turn goes on. Run `evex wait {session}` or `evex cancel {session}`.")
        raise
    return {key: value for key, value in turn.items() if not key.startswith("prompt")}
