"""Clients that are slow, greedy or gone, against the server as `evex serve` runs it."""

import asyncio
import resource
import socket
import struct
from uuid import uuid4

import psutil
import pytest

from evex import main_capability_token
from evex.demo.openhands import free_port
from evex.settings.load import load_settings
from evex.web import protocol, serve
from tests.rigs import until
from tests.rigs.gateway import HOST_TOKEN, SECRET, http

pytestmark = [pytest.mark.anyio, pytest.mark.slow]


def head(line, token=HOST_TOKEN, *more):
    headers = ("Host: localhost", f"Authorization: Bearer {token}", "Content-Type: application/json", *more)
    return "\r\n".join([f"{line} HTTP/1.1", *headers, "Accept: */*", "", ""]).encode()


def held():
    return psutil.Process().num_fds(), len(asyncio.all_tasks())


@pytest.fixture
def connections(monkeypatch):
    """The server's end of each open connection."""
    ends = set()

    class Watched(protocol.BoundedHttp):
        reviews = received = 0

        def connection_made(self, transport):
            ends.add(self)
            super().connection_made(transport)

        def connection_lost(self, error):
            ends.discard(self)
            super().connection_lost(error)

        def data_received(self, data):
            self.received += len(data)
            super().data_received(data)

        def review(self, now):
            self.reviews += 1
            super().review(now)

    monkeypatch.setattr(serve, "BoundedHttp", Watched)
    return ends


@pytest.fixture
async def port(bridge, connections, monkeypatch, caplog):
    """Once the test's clients are dealt with, the server holds no more descriptors or tasks than before."""
    monkeypatch.setenv("EVEX_HOST_TOKEN", HOST_TOKEN)
    monkeypatch.setenv("EVEX_MESSAGING_SECRET", SECRET)
    for tuning in ("signal.signal", "gc.freeze", "gc.set_threshold"):  # of the whole process, which is the tests'
        monkeypatch.setattr(f"evex.web.serve.{tuning}", lambda *arguments: None)
    bridge.configure(server={"port": (port := free_port())})
    caplog.set_level("INFO", "evex")
    serving = asyncio.create_task(serve.serve(load_settings()))
    await until(lambda: "serving" in caplog.messages)
    assert b" 200 " in await answer_to(port, head("GET /healthz", "", "Connection: close"))
    await until(lambda: not connections)
    before = held()
    yield port
    spare_tasks = 2  # sse-starlette's watcher, and one of the server's own timers
    await until(lambda: held()[0] <= before[0] and held()[1] <= before[1] + spare_tasks, 20)
    assert [record for record in caplog.get_records("call") + caplog.records if record.exc_info] == []
    serving.cancel()
    await asyncio.wait([serving])


async def answer_to(port, *pieces):
    """All that the server says before it hangs up."""
    loop, said = asyncio.get_running_loop(), b""
    with socket.create_connection(("127.0.0.1", port)) as end:
        end.setblocking(False)
        try:
            for piece in pieces:
                await loop.sock_sendall(end, piece)
                await asyncio.sleep(0.05)
        except ConnectionError:
            pass
        try:
            while data := await loop.sock_recv(end, 2**16):
                said += data
        except ConnectionError:
            pass
    return said


async def test_a_stalled_client_is_dropped_and_a_long_answer_is_not(port, connections, monkeypatch):
    monkeypatch.setattr(protocol, "STALL_SEC", 0.5)
    main = main_capability_token(SECRET, uuid4())
    stalled = [
        [],
        [b"GET / HTTP/1.1\r\n", *[b"a: b\r\n"] * 1000],
        [head("POST /mcp", main, "Content-Length: 9999"), *[b" "] * 1000],
        [head("POST /capabilities", HOST_TOKEN, "Content-Length: 9")],
        [head("POST /mcp", "wrong", "Content-Length: 2"), b"{}"],  # the body comes after its refusal
        [head("GET /healthz"), b"\r\n"],
    ]
    events, listener = await asyncio.open_connection("127.0.0.1", port)
    listener.write(head("GET /events"))
    async with asyncio.timeout(30):
        for said in await asyncio.gather(*(answer_to(port, *pieces) for pieces in stalled)):
            assert b"REQUEST_TIMEOUT" in said
    await until(lambda: len(connections) == 1)
    [streaming] = connections
    reviews = streaming.reviews
    await until(lambda: streaming.reviews > reviews + protocol.STALL_SEC / serve.REVIEW_SEC, 20)
    assert b"snapshot" in await events.read(2**16)
    assert not events.at_eof()
    listener.close()


async def test_a_client_that_does_not_read_is_dropped(port, connections, monkeypatch):
    monkeypatch.setattr(protocol, "STALL_SEC", 0.2)
    with socket.create_connection(("127.0.0.1", port)) as end:
        end.sendall(head("GET /healthz"))
        await asyncio.to_thread(end.recv, 1)
        [connection] = connections
        connection.transport.write(b"x" * 2**25)  # no page is larger than the kernel's buffers
        connection.transport.close()
        await until(lambda: not connections, 20)


async def test_clients_that_vanish_leave_nothing_behind(port, connections):
    main = main_capability_token(SECRET, uuid4())
    call = b'{"jsonrpc":"2.0","id":1,"method":"tools/call","params":{"name":"list_children"}}'
    requests = [
        head("POST /mcp", main, f"Content-Length: {len(call)}") + call,
        head("POST /mcp", main, "Content-Length: 999") + call,
        head("POST /capabilities", HOST_TOKEN, "Content-Length: 9"),
        head("POST /sign-in", "", "Content-Length: 9"),
        head("GET /events"),
        b"GET /",
    ]
    for heard_first in (False, True):
        ends = [socket.create_connection(("127.0.0.1", port)) for _ in range(5 * len(requests))]
        for end, request in zip(ends, requests * 5, strict=True):
            end.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
            end.sendall(request)
        if heard_first:
            ours = {end.getsockname() for end in ends}
            await until(lambda ours=ours: ours <= {one.client for one in connections if one.received})
        for end in ends:
            end.close()
    async with http(base_url=f"http://127.0.0.1:{port}") as client:
        assert (await client.get("/readyz")).status_code == 200


async def test_headers_pipelines_and_connections_are_bounded(port, connections, monkeypatch):
    endless = [b"a" * 2**15] * 100
    chunked = head("POST /capabilities", HOST_TOKEN, "Transfer-Encoding: chunked")
    for start in (b"GET /", b"GET / HTTP/1.1\r\na: ", chunked + b"0\r\na: "):
        assert b"HEADERS_TOO_LARGE" in await answer_to(port, start, *endless)
    assert b" 400 " in await answer_to(port, head("GET /healthz") * 100)

    await until(lambda: not connections)
    monkeypatch.setattr(protocol, "MAX_CONNECTIONS", 1)
    with socket.create_connection(("127.0.0.1", port)):
        assert b"CONNECTION_LIMIT" in await answer_to(port)
    await until(lambda: not connections)
    assert b" 200 " in await answer_to(port, head("GET /healthz", "", "Connection: close"))


def test_the_service_raises_its_limit_of_open_files(bridge):
    before = _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (256, hard))
    try:
        host = bridge.host()
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, before)
    host.initialize()
    assert bridge.daemon().rlimit(resource.RLIMIT_NOFILE) == (min(serve.OPEN_FILES, hard), hard)
