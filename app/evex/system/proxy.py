"""An HTTP proxy for one sandboxed command. It notes each host, refuses those that are not allowed, and goes out through
the user's own proxy, whose password so stays outside the sandbox.
"""

import asyncio
import base64
import os
import socket
import sys
from collections.abc import AsyncIterator, Collection, Mapping
from contextlib import asynccontextmanager, closing, suppress
from fnmatch import fnmatchcase
from functools import partial
from pathlib import Path
from urllib.parse import SplitResult, unquote, urlsplit
from urllib.request import proxy_bypass_environment  # type: ignore[attr-defined]

from evex.system.lfs import PYTHON
from evex.system.tasks import Background

_CONNECT_SEC = 30
_MAX_HOSTS = 200
_FOR_ONE_HOP = ("connection", "keep-alive", "proxy-connection", "proxy-authorization")
# Runs first inside the sandbox. It listens on the loopback there, hands us the socket, and becomes the command.
_HAND_OVER = """
import os, signal, socket, sys
listener = socket.create_server(("127.0.0.1", 0), backlog=512)
here = os.getcwd()
os.chdir(sys.argv[1])
with socket.socket(socket.AF_UNIX) as outside:
    outside.connect("proxy")
    socket.send_fds(outside, [b"."], [listener.fileno()])
os.chdir(here)
url = "http://127.0.0.1:%d" % listener.getsockname()[1]
for name in ("http_proxy", "https_proxy", "yarn_http_proxy", "yarn_https_proxy"):
    os.environ[name] = os.environ[name.upper()] = url
os.environ["NODE_USE_ENV_PROXY"] = "1"
signal.signal(signal.SIGPIPE, signal.SIG_DFL)
os.execv(sys.argv[2], sys.argv[2:])
"""


class Proxy:
    def __init__(self, allowed: Collection[str] | None, upstream: Mapping[str, str]) -> None:
        """`allowed` holds hosts, with or without a port, or None for all. `upstream` is as `getproxies` gives it."""
        self.reached: set[str] = set()  # as host:port
        self.refused: set[str] = set()
        self._allowed = allowed
        self._upstream = upstream

    @asynccontextmanager
    async def serving(self, folder: Path) -> AsyncIterator[list[str]]:
        """Gives what to put before the command. The sandbox must be able to write the folder."""
        tasks = Background()
        with socket.socket(socket.AF_UNIX) as door:
            await asyncio.to_thread(_listen, door, folder)
            tasks.start(self._accept(door, tasks))
            try:
                yield [PYTHON, "-I", "-S", "-c", _HAND_OVER, str(folder)]
            finally:
                await tasks.close()

    async def _accept(self, door: socket.socket, tasks: Background) -> None:
        loop = asyncio.get_running_loop()
        with (await loop.sock_accept(door))[0] as inside:
            inside.settimeout(_CONNECT_SEC)
            _, descriptors, *_ = await asyncio.to_thread(socket.recv_fds, inside, 1, 1)
        listener = socket.socket(fileno=descriptors[0])
        with closing(await asyncio.start_server(lambda *ends: tasks.start(self._serve(*ends)) and None, sock=listener)):
            await asyncio.Event().wait()

    async def _serve(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with closing(writer), suppress(OSError, ValueError, EOFError, asyncio.LimitOverrunError):
            request, *headers = (await reader.readuntil(b"\r\n\r\n")).decode("latin-1").strip().split("\r\n")
            method, target, version = request.split()
            is_tunnel = method == "CONNECT"
            url = urlsplit(f"https://{target}" if is_tunnel else target)
            host, port = url.hostname or "", port_of(url)
            if not host:
                return _answer(writer, 400, "This port is a proxy's, and the request names no host")
            if not self._allows(host, port):
                _note(self.refused, host)
                return _answer(writer, 403, f"EVEX does not let this command reach {host}")
            _note(self.reached, f"{host}:{port}")
            via = self._upstream_for(url)
            if via and via.scheme not in ("http", "https"):
                return _answer(writer, 502, f"EVEX needs an HTTP proxy, and the user's is {via.scheme}")
            try:
                async with asyncio.timeout(_CONNECT_SEC):
                    answers, requests = await _connect(via or url, tls=bool(via and via.scheme == "https"))
            except OSError as error:
                return _answer(writer, 502, f"EVEX could not reach {(via or url).hostname}: {type(error).__name__}")
            with closing(requests):
                if is_tunnel and not via:
                    writer.write(b"HTTP/1.1 200 OK\r\n\r\n")
                else:
                    path = target if via else url._replace(scheme="", netloc="").geturl() or "/"
                    requests.write(_head(f"{method} {path} {version}", headers, via, is_tunnel=is_tunnel))
                # Of a plain request only its body follows: a second request could be for another host.
                sending = asyncio.create_task(_pump(reader, requests, None if is_tunnel else _body_length(headers)))
                try:
                    await _pump(answers, writer, None)
                finally:
                    sending.cancel()

    def _allows(self, host: str, port: int) -> bool:
        return self._allowed is None or any(map(partial(_matches, host, port), self._allowed))

    def _upstream_for(self, url: SplitResult) -> SplitResult | None:
        address = self._upstream.get(url.scheme) or self._upstream.get("all")
        if not address or proxy_bypass_environment(url.netloc, self._upstream):
            return None
        return urlsplit(address if "://" in address else f"http://{address}")


def _listen(door: socket.socket, folder: Path) -> None:
    """A socket's path may have about 100 bytes, so on Linux the folder is named by its descriptor."""
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        door.bind(f"/proc/self/fd/{descriptor}/proxy" if sys.platform == "linux" else str(folder / "proxy"))
    finally:
        os.close(descriptor)
    door.listen()
    door.setblocking(False)


def _matches(host: str, port: int, allowed: str) -> bool:
    return allowed in (host, f"{host}:{port}") or (allowed.startswith("*.") and fnmatchcase(host, allowed))


def port_of(url: SplitResult) -> int:
    return url.port or (443 if url.scheme == "https" else 80)


def _note(hosts: set[str], host: str) -> None:
    if len(hosts) < _MAX_HOSTS and not host.startswith("*"):
        hosts.add(host[:260])


async def _connect(url: SplitResult, *, tls: bool) -> tuple[asyncio.StreamReader, asyncio.StreamWriter]:
    return await asyncio.open_connection(url.hostname, port_of(url), ssl=tls or None)


def _head(request: str, headers: list[str], via: SplitResult | None, *, is_tunnel: bool) -> bytes:
    kept = [header for header in headers if header.partition(":")[0].lower() not in _FOR_ONE_HOP]
    if via and via.username:
        login = f"{unquote(via.username)}:{unquote(via.password or '')}"
        kept.append(f"Proxy-Authorization: Basic {base64.b64encode(login.encode()).decode()}")
    return "\r\n".join([request, *kept, *([] if is_tunnel else ["Connection: close"]), "", ""]).encode("latin-1")


def _body_length(headers: list[str]) -> int:
    named = (header.partition(":") for header in headers)
    return next((max(int(value), 0) for name, _, value in named if name.lower() == "content-length"), 0)


def _answer(writer: asyncio.StreamWriter, status: int, why: str) -> None:
    writer.write(
        f"HTTP/1.1 {status} {why}\r\nContent-Length: 0\r\nConnection: close\r\n\r\n".encode("ascii", "replace")
    )


async def _pump(reader: asyncio.StreamReader, writer: asyncio.StreamWriter, length: int | None) -> None:
    with suppress(OSError, RuntimeError):  # uvloop raises the second for a connection that has closed
        while length != 0 and (data := await reader.read(min(length or 2**18, 2**18))):
            writer.write(data)
            await writer.drain()
            length = length and length - len(data)
        if length is None and writer.can_write_eof():
            writer.write_eof()
