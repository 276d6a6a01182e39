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
from mcp_bridge.framing import READ_BYTES, BadFrame, Framing
from mcp_bridge.outlet import LAST_READ_SEC, Outlet, pause_after

_LINGER_SEC = 2


async def serve_stdio(board: Switchboard, token: str, provider: dict[str, str]) -> None:
    """Returns when the host closes stdin. Threads do the I/O, because Windows cannot wait on these pipes."""
    framing = Framing(detect=True)
    writer = ThreadPoolExecutor(1)
    outlet = Outlet(os.dup(1))
    os.dup2(2, 1)  # whatever else prints must miss the protocol
    loop, queued = asyncio.get_running_loop(), 0

    def write(frame: bytes) -> None:
        nonlocal queued
        queued += len(data := framing.encode(frame))
        writer.submit(outlet.write, data)

    async def await_reading() -> bool:
        end, since = queued, loop.time()
        while await loop.run_in_executor(writer, outlet.read_so_far) < end:
            if outlet.abandoned:
                return False
            await asyncio.sleep(pause_after(loop.time() - since))
        return True

    async def frames() -> AsyncIterator[bytes | BadFrame]:
        chunks = _read_stdin(outlet)
        while data := await chunks.get():
            for frame in framing.feed(data):
                yield frame
        # A script may close stdin straight after its last request, and read afterwards.
        await board.settle(_LINGER_SEC, lambda connection: connection.unanswered)
        await board.settle(LAST_READ_SEC, lambda connection: connection.unread)

    host = Host(cwd=Path.cwd(), pid=os.getpid(), provider_variables=provider)
    peer = Peer(token=token) if token else Peer(host=host, await_reading=await_reading)
    await board.serve(peer, frames(), write)
    await asyncio.to_thread(writer.shutdown)


def _read_stdin(outlet: Outlet) -> asyncio.Queue[bytes]:
    chunks: asyncio.Queue[bytes] = asyncio.Queue(1)
    loop = asyncio.get_running_loop()

    def read() -> None:
        data = b"\n"
        with suppress(CancelledError, RuntimeError):  # the loop has ended
            while data:
                try:
                    data = os.read(0, READ_BYTES)
                except ConnectionResetError:  # a socket that was closed with answers in it
                    data, outlet.abandoned = b"", True
                asyncio.run_coroutine_threadsafe(chunks.put(data), loop).result()

    threading.Thread(target=read, daemon=True).start()
    return chunks
