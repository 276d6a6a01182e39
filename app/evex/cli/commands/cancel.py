from typing import Annotated

import typer

from evex.cli.client import Client
from evex.cli.news import headline
from evex.cli.options import AsJson, ConfigOption
from evex.cli.output import print_json, print_untrusted


def command(
    session: Annotated[str, typer.Argument(help="The session's id.")],
    config: ConfigOption = None,
    as_json: AsJson = False,
) -> None:
    """Stop a session's running and queued turns."""
    with Client(config) as client:
        turn = client.call("cancel_turn", session_id=session)
        if as_json:
            print_json(turn)
        else:
            print_untrusted(headline(turn))
