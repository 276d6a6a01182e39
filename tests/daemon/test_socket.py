"""The real shim and socket in front of a server whose tools do what no tool of ours does yet, or never return."""

import asyncio
import json
import os

import mcp_types as types
import pytest
from mcp.server.lowlevel import Server

from evex.daemon import socket
from evex.daemon.connections import MAX_IN_FLIGHT, Connections
from evex.daemon.lifecycle import Daemon
from evex.daemon.reload import Reloader
from evex.settings.load import load_settings
from evex.wiring.service import Service
from mcp_bridge import handshake
from mcp_bridge.errors import EvexError
from mcp_bridge.link import Dialer
from tests.rigs import until

pytestmark = [pytest.mark.anyio, pytest.mark.slow]

SCHEMA = {"type": "object", "properties": {"word": {"type": "string"}}}


async def list_tools(context, params):
    return types.ListToolsResult(tools=[types.Tool(name="ask", input_schema={"type": "object"})])


async def call_tool(context, params):
    if params.name == "hang":
        await asyncio.Event().wait()
    if params.name == "flood":
        return types.CallToolResult(content=[types.TextContent(text="x" * 2**20)])
    await context.session.report_progress(1, message="asking")
    if context.protocol_version < "2026":
        answer = await context.session.elicit_form("Which?", SCHEMA)
    elif not params.input_responses:
        question = types.ElicitRequest(params=types.ElicitRequestFormParams(message="Which?", requested_schema=SCHEMA))
        return types.InputRequiredResult(input_requests={"question": question})
    else:
        answer = params.input_responses["question"]
    return types.CallToolResult(content=[types.TextContent(text=answer.content["word"])])


@pytest.fixture
async def board(bridge):
    service = Service(load_settings())
    board = Connections(service, Reloader(service))
    board.for_hosts = Server("test", on_list_tools=list_tools, on_call_tool=call_tool)
    listener = socket.SocketListener(service.settings.address)
    await listener.open(board, Daemon(board, background=False).admit)
    yield board
    listener.stop_accepting()
    await listener.close()


@pytest.mark.parametrize("mode", ["legacy", "auto"])
async def test_elicitation_and_progress_pass_through(bridge, board, mode):
    async def answer(context, params):
        return types.ElicitResult(action="accept", content={"word": params.message + " 이것"})

    async def note(progress, total, message):
        notes.append(message)

    notes = []
    async with bridge.client(mode=mode, elicitation_callback=answer) as client:
        assert (await client.call_tool("ask", progress_callback=note)).content[0].text == "Which? 이것"
    assert set(notes) == {"asking"}


async def test_requests_in_flight_are_bounded_and_a_cancelled_one_makes_room(bridge, board):
    def crowd():
        host = bridge.host().initialize()
        first, *_ = [host.start_call("hang") for _ in range(MAX_IN_FLIGHT)]
        assert host.call("hang")["error"]["code"] == "IN_FLIGHT_LIMIT"
        host.send(method="notifications/cancelled", params={"requestId": first})
        assert host.request("ping")["result"] == {}
        host.process.kill()

    await asyncio.to_thread(crowd)
    await until(lambda: not board.open)


async def test_a_host_that_does_not_read_is_dropped(bridge, board, monkeypatch):
    monkeypatch.setattr(socket, "MAX_UNREAD_BYTES", 2**20)
    host = await asyncio.to_thread(bridge.host().initialize)
    call = {"jsonrpc": "2.0", "method": "tools/call", "params": {"name": "flood"}}
    host.write("".join(json.dumps({**call, "id": f"flood-{number}"}) + "\n" for number in range(8)).encode())
    await until(lambda: not board.open)


async def test_connections_are_bounded_and_a_silent_one_is_dropped(bridge, board, monkeypatch):
    monkeypatch.setattr(socket, "MAX_CONNECTIONS", 1)
    host = await asyncio.to_thread(bridge.host().initialize)
    refused = await asyncio.to_thread(bridge.host().fault)
    assert refused["code"] == "CONNECTION_LIMIT"
    await asyncio.to_thread(host.leave)
    await until(lambda: not board.open)

    monkeypatch.setattr(socket, "HANDSHAKE_SEC", 0.05)
    with board.service.settings.address.connect() as silent:
        assert await asyncio.to_thread(silent.recv, 100) == b""


async def test_another_user_is_refused(bridge, board, monkeypatch):
    monkeypatch.setattr(os, "getuid", lambda: os.geteuid() + 1)
    refused = await asyncio.to_thread(bridge.host().fault)
    assert refused["code"] == "WRONG_USER"


async def test_a_shim_of_another_protocol_is_told_so(board, monkeypatch):
    hello = handshake.hello
    monkeypatch.setattr(handshake, "hello", lambda config: hello(config) | {"protocol": handshake.PROTOCOL + 1})
    with pytest.raises(EvexError, match="PROTOCOL_MISMATCH"):
        await asyncio.to_thread(Dialer(None).connect)
