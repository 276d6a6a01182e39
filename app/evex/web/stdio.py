"""One host on this process's own stdin and stdout, for places that have no Unix sockets."""

import asyncio
import os
import threading
from collections.abc import AsyncIterator
from concurrent.futures import CancelledError, ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

from evex.tools.caller import Host
from evex.web.connection import Peer, Switchboard
from mcp_bridge.framing import READ_BYTES, BadFrame, Framing, dump, notification
from mcp_bridge.handshake import GOODBYE

_LINGER_SEC = 2


async def serve_stdio(board: Switchboard, token: str, provider: dict[str, str]) -> None:
    """Returns when the host closes stdin. Threads do the I/O, because Windows cannot wait on these pipes."""
    framing = Framing(detect=True)
    writer = ThreadPoolExecutor(1)
    stdout = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # whatever else prints must miss the protocol

    def write(data: bytes) -> None:
        stdout.write(data)
        stdout.flush()

    async def frames() -> AsyncIterator[bytes | BadFrame]:
        chunks = _read_stdin()
        while data := await chunks.get():
            for frame in framing.feed(data):
                yield frame
        if not any(connection.unanswered for connection in board.connections):
            yield dump(notification(GOODBYE))
        # A script may close stdin straight after its last request.
        await board.settle(_LINGER_SEC, lambda connection: connection.unanswered)

    peer = Peer(token=token) if token else Peer(host=Host(cwd=Path.cwd(), pid=os.getpid(), provider_variables=provider))
    await board.serve(peer, frames(), lambda frame: writer.submit(write, framing.encode(frame)))
    await asyncio.to_thread(writer.shutdown)


def _read_stdin() -> asyncio.Queue[bytes]:
    chunks: asyncio.Queue[bytes] = asyncio.Queue(1)
    loop = asyncio.get_running_loop()

    def read() -> None:
        data = b"\n"
        with suppress(CancelledError, RuntimeError):  # the loop has ended
            while data:
                data = os.read(0, READ_BYTES)
                asyncio.run_coroutine_threadsafe(chunks.put(data), loop).result()

    threading.Thread(target=read, daemon=True).start()
    return chunks
