"""Runs the service as a process: binds its ports and drains on a signal."""

import asyncio
import gc
import signal
import socket
from collections.abc import Iterator
from contextlib import contextmanager

import uvicorn

from evex.core.errors import EvexError
from evex.service import Service
from evex.settings import Settings
from evex.web.app import build_app

DRAIN_SEC = 10


class _Server(uvicorn.Server):
    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        """Uvicorn would raise the signal again once it has stopped, before the service has drained."""
        for number in (signal.SIGTERM, signal.SIGINT):
            asyncio.get_running_loop().add_signal_handler(number, self.handle_exit, number, None)
        yield


def _listen(host: str, port: int) -> socket.socket:
    try:
        return socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except OSError as error:
        raise EvexError(
            "PORT_UNAVAILABLE", f"Cannot listen on {host}:{port}: {error.strerror}. Change server.port or server.host."
        ) from None


async def serve(settings: Settings) -> None:
    service = Service(settings)
    ports = [port for port in (settings.server.port, settings.server.admin_port) if port is not None]
    listeners = [_listen(settings.server.host, port) for port in ports]
    if settings.server.url is None:
        service.url = f"http://127.0.0.1:{listeners[0].getsockname()[1]}"
    app = build_app(service)
    config = uvicorn.Config(
        app, lifespan="off", ws="none", log_config=None, access_log=False, timeout_graceful_shutdown=DRAIN_SEC
    )
    async with app.router.lifespan_context(app):
        # What exists now lives for ever; walking it on every collection would take a third of a call's time.
        gc.freeze()
        gc.set_threshold(50_000)
        await _Server(config).serve(listeners)
