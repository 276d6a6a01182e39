"""Runs the service as a process: takes its lock, ports and socket, and drains when it is time to end."""

import asyncio
import gc
import logging
import os
import signal
import socket
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import cast

import uvicorn
from sse_starlette.sse import AppStatus

from evex.core.errors import EvexError
from evex.service import Service
from evex.settings import Settings
from evex.system.tasks import Background
from evex.web.app import build_app
from evex.web.connection import Switchboard
from evex.web.daemon import Daemon, refuse_delegated
from evex.web.operations import offer_operations
from evex.web.protocol import BoundedHttp
from evex.web.reload import Reloader
from evex.web.socket import Listener
from evex.web.stdio import serve_stdio
from mcp_bridge.address import Address
from mcp_bridge.launch import STDIO

log = logging.getLogger(__name__)

DRAIN_SEC = 10
RECEIPTS_SEC = 2
REVIEW_SEC = 0.25
OPEN_FILES = 10_240  # the most that macOS grants everywhere


class _Http(uvicorn.Server):
    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        """Uvicorn would raise the signal again once it has stopped, before the service has drained."""
        yield

    def drop_stalled(self) -> None:
        now = time.monotonic()
        for connection in list(self.server_state.connections):
            cast(BoundedHttp, connection).review(now)


def take_lock(settings: Settings, inherited: int | None, *, stdio: bool = False) -> int | None:
    """Become the one process that owns the state folder and the socket, if there is either."""
    if settings.allowed_roots:
        refuse_delegated(os.getpid())
    address = settings.address
    if inherited is not None:
        os.set_inheritable(inherited, False)
        if not (address and os.path.exists(address.lock) and os.path.samefile(inherited, address.lock)):
            os.close(inherited)  # the config has moved the state folder
            inherited = None
    if address is None:
        return None
    if (lock := address.try_lock() if inherited is None else inherited) is None:
        raise EvexError(
            "ALREADY_RUNNING",
            f"{address.owner() or 'Another EVEX'} owns {address.state_dir or address.socket}. "
            "Connect to it with `agent-bridge`, end it, or use another stateDir.",
        )
    os.ftruncate(lock, 0)
    os.lseek(lock, 0, os.SEEK_SET)
    os.write(lock, f"{STDIO if stdio else 'evex serve'} (process {os.getpid()})".encode())
    return lock


async def serve(
    settings: Settings, *, background: bool = False, stdio: bool = False, provider: dict[str, str] | None = None
) -> str | None:
    """Serve until it is time to end. Return the Python that should take over, if any.

    `provider` holds the variables of one that only the host which started this process names.
    """
    token, provider = os.environ.pop("EVEX_CAPABILITY", "").strip(), provider or {}
    _allow_open_files()
    service = Service(settings)
    if service.local:
        service.local.sessions.providers.remember(provider)
    ports = _bind_ports(settings, for_host=background or stdio)
    if settings.server.url is None:
        service.url = _own_url(ports[0])
    address: Address | None = None if stdio else settings.address
    listener = Listener(address) if address else None
    board = Switchboard(service, Reloader(service), shared=not stdio)
    daemon = Daemon(board, background=background)
    app = build_app(service)
    offer_operations(daemon, app.state.sign_in)
    http = _Http(
        uvicorn.Config(
            app,
            http=BoundedHttp,
            lifespan="off",
            ws="none",
            log_config=None,
            access_log=False,
            timeout_graceful_shutdown=DRAIN_SEC,
        )
    )
    wake = asyncio.Event()
    loop = asyncio.get_running_loop()

    def end(reason: str) -> None:
        daemon.end(reason)
        wake.set()

    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, lambda *_: loop.call_soon_threadsafe(end, "signal"))
    tasks = Background()
    try:
        async with app.router.lifespan_context(app):
            # What exists now lives for ever; walking it on every collection would take a third of a call's time.
            gc.freeze()
            gc.set_threshold(50_000)
            gc.enable()
            serving = tasks.start(http.serve(ports))
            if listener:
                await listener.open(board, daemon.admit)
            if stdio:
                tasks.start(serve_stdio(board, token, provider)).add_done_callback(lambda _: end("stdin closed"))
            log.info("serving", extra={"url": service.url, "socket": address and address.socket})
            while not (board.closing or serving.done()):
                with suppress(TimeoutError):
                    await asyncio.wait_for(wake.wait(), REVIEW_SEC)
                http.drop_stalled()
                await board.reloader.refresh()
                if not stdio:  # whose host would not survive a restart
                    reachable = not listener or listener.reachable
                    daemon.review(visited=bool(http.server_state.connections), reachable=reachable)
            http.should_exit = AppStatus.should_exit = board.closing = True
            if listener:
                await _hand_over(board, listener)
            else:
                await board.settle(RECEIPTS_SEC, lambda connection: connection.unread)
            await serving
            await tasks.close()
    finally:
        if listener:
            listener.stop_accepting()
    return daemon.successor


async def _hand_over(board: Switchboard, listener: Listener) -> None:
    listener.stop_accepting()
    await board.settle(DRAIN_SEC, lambda connection: connection.begun)
    await board.settle(RECEIPTS_SEC, lambda connection: connection.unread)
    for connection in board.connections:
        connection.hand_over()
    await listener.close()


def _allow_open_files() -> None:
    """Each watched Child and each client holds a socket, and the usual soft limit is 1,024, or 256 on macOS."""
    if sys.platform == "win32":
        return
    import resource

    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = OPEN_FILES if hard == resource.RLIM_INFINITY else min(OPEN_FILES, hard)
    if soft != resource.RLIM_INFINITY and soft < wanted:
        resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))


def _bind_ports(settings: Settings, *, for_host: bool) -> list[socket.socket]:
    server = settings.server
    admin = [_listen(server.host, server.admin_port)] if server.admin_port else []
    if not for_host or server.url or "port" in server.model_fields_set:
        return [_listen(server.host, server.port), *admin]
    # Nobody chose a port, so a host must not lose its tools over one. OpenHands Children keep the URL that they
    # were given, though, and for their sake it stays the same from one daemon to the next if it can.
    if settings.openhands.url:
        with suppress(EvexError):
            return [_listen(server.host, server.port), *admin]
    return [_listen(server.host, 0), *admin]


def _listen(host: str, port: int) -> socket.socket:
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        return socket.create_server((host, port), family=family, backlog=2048)
    except OSError as error:
        raise EvexError(
            "PORT_UNAVAILABLE", f"Cannot listen on {host}:{port}: {error.strerror}. Change server.port or server.host."
        ) from None


def _own_url(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
