import math
import sys
from typing import Annotated

import typer

from evex.cli.client import Client
from evex.cli.news import print_message, replies, with_whole_output
from evex.cli.options import AsJson, ConfigOption
from evex.cli.output import print_json, print_progress

TIMED_OUT = 124  # as from `timeout`


def command(
    ids: Annotated[list[str] | None, typer.Argument(help="By default, all of this directory's project.")] = None,
    timeout: Annotated[float | None, typer.Option(min=0, help="Give up after this many seconds.")] = None,
    config: ConfigOption = None,
    as_json: AsJson = False,
) -> None:
    """Block until a session, Child or workboard has news, and print it."""
    # A host that runs this in the background would pay for every line of progress, so only a person gets them.
    progress = print_progress if sys.stderr.isatty() else lambda text: None
    with Client(config, progress=progress, whole_project=True) as client:
        for reply in replies(client, ids or (), math.inf if timeout is None else timeout):
            if done := bool(reply["messages"] or (ids and not reply["pending"])):
                break
        messages = [with_whole_output(client, message) for message in reply["messages"]]
        if as_json:
            print_json({**reply, "messages": messages})
        elif not messages:
            print_progress("There is no news.")
        else:
            for message in messages:
                print_message(message)
    raise typer.Exit(0 if done else TIMED_OUT)
