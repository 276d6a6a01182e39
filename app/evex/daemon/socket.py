"""The Unix socket: lets in those who prove that they hold its key, and hands them to the open connections."""

import asyncio
import logging
import os
import secrets
import socket
import struct
import sys
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import suppress
from pathlib import Path

from evex.core.errors import EvexError
from evex.core.model import Json
from evex.daemon.connections import Connections, Peer
from evex.system.files import write_durably
from evex.system.tasks import Background
from mcp_bridge import handshake
from mcp_bridge.address import Address
from mcp_bridge.framing import MAX_FRAME_BYTES, READ_BYTES, BadFrame, Framing, dump, intact, parse

log = logging.getLogger(__name__)

MAX_CONNECTIONS = 512
MAX_UNREAD_BYTES = 2 * MAX_FRAME_BYTES
HANDSHAKE_SEC = 10

# Given a proven hello, the answer that went with it and the peer's process id. None means: try the next daemon.
Admit = Callable[[Json, Json, int], Awaitable[Peer | None]]


class SocketListener:
    def __init__(self, address: Address) -> None:
        """Binds at once, so that a fault shows before the service starts. The caller holds the address's lock."""
        self._path = Path(address.socket)
        self._tasks = Background()
        self._writers: set[asyncio.StreamWriter] = set()
        self._server: asyncio.Server | None = None
        try:
            self._path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            if self._path.is_socket():
                _refuse_to_displace(address)
                self._path.unlink()
            self._socket = address.bind()
            self._path.chmod(0o600)  # nobody can connect before `listen`
            self._inode = self._path.stat().st_ino
            self._holder_key = _new_key(address.holder_key)
            self._host_key = _new_key(address.host_key) if address.host_key else None
        except OSError as error:
            raise EvexError(
                "SOCKET_UNAVAILABLE",
                f"Cannot listen on {self._path}: {error.strerror or error}. Change server.socket or stateDir.",
            ) from None

    @property
    def reachable(self) -> bool:
        try:
            return self._path.stat().st_ino == self._inode
        except OSError:
            return False

    async def open(self, connections: Connections, admit: Admit) -> None:
        def accept(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
            self._tasks.start(self._serve(connections, admit, reader, writer))

        self._server = await asyncio.start_unix_server(accept, sock=self._socket, backlog=MAX_CONNECTIONS)

    def stop_accepting(self) -> None:
        if self.reachable:
            self._path.unlink()
        (self._server or self._socket).close()

    async def close(self) -> None:
        for writer in self._writers:
            writer.close()
        await self._tasks.close(grace_sec=2)

    async def _serve(
        self, connections: Connections, admit: Admit, reader: asyncio.StreamReader, writer: asyncio.StreamWriter
    ) -> None:
        def write(frame: bytes) -> None:
            # Never waits, so a peer that does not read holds up nobody.
            if writer.transport.get_write_buffer_size() > MAX_UNREAD_BYTES:
                writer.transport.abort()
            elif not writer.is_closing():
                writer.write(frame + b"\n")

        framing = Framing(limit=handshake.MAX_MESSAGE_BYTES)
        frames = _frames(reader, framing)
        self._writers.add(writer)
        try:
            if len(self._writers) > MAX_CONNECTIONS:
                raise EvexError("CONNECTION_LIMIT", f"{MAX_CONNECTIONS} hosts are connected already. Close one.")
            user, process = _credentials(writer.get_extra_info("socket"))
            if user != os.getuid():
                raise EvexError("WRONG_USER", "This socket serves only the user who runs EVEX. Connect as that user.")
            async with asyncio.timeout(HANDSHAKE_SEC):
                hello, answer = await self._shake_hands(frames, write)
            if (peer := await admit(hello, answer, process)) and not connections.closing:
                framing.limit = MAX_FRAME_BYTES
                write(b"{}")
                await connections.serve(peer, frames, write)
        except EvexError as refusal:
            log.info("connection refused", extra={"code": refusal.code})
            write(dump({"error": refusal.as_json()}))
        except (TimeoutError, StopAsyncIteration):
            pass  # it stalled or left during the handshake
        finally:
            self._writers.discard(writer)
            writer.close()

    async def _shake_hands(
        self, frames: AsyncIterator[bytes | BadFrame], write: Callable[[bytes], None]
    ) -> tuple[Json, Json]:
        hello = handshake.check_hello(parse(intact(await anext(frames))))
        if not (key := self._holder_key if hello["config"] == handshake.HOLDER else self._host_key):
            raise EvexError("CAPABILITY_REQUIRED", "This service has no local path. Set EVEX_CAPABILITY to use it.")
        write(dump(challenge := handshake.challenge(key, hello)))
        handshake.check_answer(key, hello, challenge, answer := parse(intact(await anext(frames))))
        return hello, answer


async def _frames(reader: asyncio.StreamReader, framing: Framing) -> AsyncIterator[bytes | BadFrame]:
    with suppress(ConnectionError):
        while data := await reader.read(READ_BYTES):
            for frame in framing.feed(data):
                yield frame


def _refuse_to_displace(address: Address) -> None:
    """Two configs with different state folders can name one socket."""
    with suppress(ConnectionRefusedError), address.connect():
        raise EvexError("ALREADY_RUNNING", f"Another service listens on {address.socket}. Change server.socket.")


def _new_key(path: str) -> bytes:
    write_durably(Path(path), key := secrets.token_hex(32).encode())
    return key


def _credentials(end: socket.socket) -> tuple[int, int]:
    """The peer's user and process id, as the kernel knows them. The latter is 0 outside our PID namespace."""
    if sys.platform == "linux":
        process, user, _ = struct.unpack("iII", end.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))
    else:  # LOCAL_PEERCRED and LOCAL_PEERPID of macOS, which Python has no names for
        _, user = struct.unpack_from("II", end.getsockopt(0, 1, 76))
        process = end.getsockopt(0, 2)
    return user, process
