"""What a server or a proxy in between might send, and the real one does not."""

from contextlib import aclosing, asynccontextmanager
from types import SimpleNamespace

import pytest
from aiohttp import web
from aiohttp.test_utils import RawTestServer

from evex.core.errors import EvexError
from evex.openhands.client import OpenHandsClient
from evex.openhands.posts import Posts
from evex.openhands.streams import Streams
from tests.rigs import until

pytestmark = [pytest.mark.anyio, pytest.mark.slow]


@asynccontextmanager
async def client_of(handler):
    async with RawTestServer(handler) as server, aclosing(OpenHandsClient(str(server.make_url("")), "key")) as client:
        yield client


@pytest.mark.parametrize(
    "frame",
    ['{"execution_status"', '["execution_status"]', '{"event":{"key":"full_state","value":"execution_status"}}'],
)
async def test_a_frame_that_cannot_be_read_leads_to_a_look_and_a_new_socket(frame):
    opened, child = [], SimpleNamespace(id="child")

    async def garble(request):
        if request.path.startswith("/api"):
            return web.json_response({"id": "child"})
        await (socket := web.WebSocketResponse()).prepare(request)
        opened.append(socket)
        await socket.send_str('{"type":"sync"}')
        await socket.send_str(frame)
        async for _ in socket:
            pass
        return socket

    async with client_of(garble) as client:
        listener = SimpleNamespace(changed=lambda child: streams.follow(child), lost_track=lambda: None)
        streams = Streams(client, Posts(client), listener)
        streams.follow(child)
        await until(lambda: len(opened) > 1, 10)
        assert len(opened) == 2  # not in a tight loop
        await streams.close()


async def test_the_key_follows_no_redirect():
    paths = []

    async def redirect(request):
        paths.append(request.path)
        return web.Response(status=307, headers={"Location": "/elsewhere"})

    async with client_of(redirect) as client:
        with pytest.raises(EvexError, match="307"):
            await client.get("/api")
        with pytest.raises(EvexError, match="307"):
            async with client.socket("/socket"):
                pass
    assert paths == ["/api", "/socket"]
