import webbrowser
from typing import Annotated

import typer

from evex.cli.client import Client
from evex.cli.options import ConfigOption
from evex.settings.load import load_settings


def command(
    config: ConfigOption = None,
    browser: Annotated[bool, typer.Option(help="Open the page, as well as printing its address.")] = True,
) -> None:
    """Open the dashboard, signed in through a link that works once."""
    settings = load_settings(config)
    if settings.allowed_roots:
        with Client(config) as client:
            url = client.operate("dashboard_link")["url"]
    else:  # next to OpenHands the operator signs in with the host token
        url = f"http://127.0.0.1:{settings.server.admin_port or settings.server.port}/"
    print(url)
    if browser:
        webbrowser.open(url)
