import asyncio
import logging
import signal
from pathlib import Path
from typing import Annotated

import typer
from platformdirs import user_cache_path

from evex.demo.show import run_demo


def command(
    repo: Annotated[Path | None, typer.Option(help="Your repository. The result is left on a new branch.")] = None,
    task: Annotated[str | None, typer.Option(help="Your task. Needs LLM_MODEL and LLM_API_KEY.")] = None,
    dashboard: Annotated[bool, typer.Option(help="Show it in the dashboard too, until Ctrl-C.")] = False,
    cache: Annotated[Path | None, typer.Option(help="Where OpenHands is installed.")] = None,
) -> None:
    """Watch a Main hand work to two Children on a real OpenHands server."""
    logging.basicConfig(level=logging.ERROR)
    for number in (signal.SIGTERM, signal.SIGHUP):  # clean up as for Ctrl-C
        signal.signal(number, lambda *_: signal.raise_signal(signal.SIGINT))
    cache = (cache or user_cache_path("evex")).expanduser().resolve()
    asyncio.run(run_demo(cache=cache, repo=repo and repo.expanduser().resolve(), task=task, dashboard=dashboard))
