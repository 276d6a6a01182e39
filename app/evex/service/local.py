"""The objects of the local path."""

from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager
from typing import Any

from evex.settings import CurrentSettings
from evex.tools.table import Tool


class Local:
    def __init__(self, settings: CurrentSettings, backends: Mapping[str, Any] | None = None) -> None:
        self.tools: list[Tool[Any]] = []
        self.busy = False

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        yield
