import asyncio
from typing import Annotated

import typer

from evex.cli.options import ConfigOption
from evex.core.capabilities import DEFAULT_TTL_SEC
from evex.settings.load import load_settings
from evex.wiring.keys import open_control


def command(
    main_id: Annotated[str, typer.Argument(help="The id of the Main's conversation.")],
    ttl_sec: Annotated[int, typer.Option(help="How long the capability lasts.")] = DEFAULT_TTL_SEC,
    config: ConfigOption = None,
) -> None:
    """Print a Main's capability, and extend those that it already has."""
    settings = load_settings(config)
    _, authority = open_control(lambda: settings)
    token, _ = asyncio.run(authority.issue(main_id, ttl_sec))
    print(token)
