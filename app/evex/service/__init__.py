"""The one place that builds the object graph from the settings."""

from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager

from evex.core.capabilities import Capabilities, Capability
from evex.core.errors import EvexError
from evex.service.keys import signing_secrets
from evex.service.local import Local
from evex.settings import Settings
from evex.tools.table import ToolTable


class Service:
    def __init__(self, settings: Settings) -> None:
        if not (settings.openhands.url or settings.allowed_roots):
            raise EvexError(
                "NOT_CONFIGURED",
                "EVEX has nothing to serve. For local agents run `evex setup --root DIR`. "
                "For OpenHands set OPENHANDS_URL, OPENHANDS_API_KEY and EVEX_MESSAGING_SECRET.",
            )
        self.settings = settings  # replaced when the config is reloaded
        # Where agents reach us. Whoever binds the port sets it if the system picked one.
        self.url = (settings.server.url or f"http://127.0.0.1:{settings.server.port}").rstrip("/")
        self._capabilities = Capabilities(signing_secrets(settings))
        self.local = Local(self._current_settings) if settings.allowed_roots else None
        self.tools = ToolTable(self.local.tools if self.local else [], self._current_settings)

    async def authenticate(self, token: str) -> Capability:
        """The capability that a bearer token holds, if it is in force now."""
        return self._capabilities.unsign(token)

    @property
    def busy(self) -> bool:
        """Whether stopping now would cut work short or leave it unwatched."""
        return bool(self.local and self.local.busy)

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        async with AsyncExitStack() as stack:
            if self.local:
                await stack.enter_async_context(self.local.running())
            yield

    def _current_settings(self) -> Settings:
        return self.settings
