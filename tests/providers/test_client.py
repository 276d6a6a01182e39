import asyncio
import random
from contextlib import closing, suppress

import psutil
import pytest

from evex.openhands.client import OpenHandsClient
from tests.rigs import until

pytestmark = [pytest.mark.anyio, pytest.mark.slow]


async def test_cancelled_requests_leak_no_connection_and_mix_up_no_answer():
    async def echo_path(reader, writer):
        with closing(writer), suppress(ConnectionError, asyncio.IncompleteReadError):
            while path := (await reader.readuntil(b"\r\n\r\n")).split()[1]:
                writer.write(b"HTTP/1.1 200 OK\r\ncontent-length: %d\r\n\r\n" % (len(path) + 2))
                await asyncio.sleep(0)
                writer.write(b'"%b"' % path)

    async def ask(number, steps):
        request = asyncio.create_task(client.get(f"/{number}"))
        for _ in range(steps):  # so that cancellation meets it queueing, connecting, sending and reading
            await asyncio.sleep(0)
        request.cancel()
        with suppress(asyncio.CancelledError):
            assert await request == f"/{number}"
        return request.cancelled()

    def held():
        return psutil.Process().num_fds(), len(asyncio.all_tasks())

    async with await asyncio.start_server(echo_path, "127.0.0.1", backlog=1024) as server:
        client, seeded = (
            OpenHandsClient(f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}", None),
            random.Random(0),
        )
        await client.get("/first")
        before, cancelled = held(), []
        for _ in range(6):
            cancelled += await asyncio.gather(*(ask(number, seeded.randrange(30)) for number in range(200)))
        assert set(cancelled) == {True, False}
        async with asyncio.timeout(30):
            assert await client.get("/last") == "/last"
        await client.aclose()
        await until(lambda: all(now < then for now, then in zip(held(), before, strict=True)), 20)
