"""The real shim and the real daemon."""

import json
import os
import shutil
import socket
import stat
import subprocess
from pathlib import Path

import pytest

from mcp_bridge import handshake
from mcp_bridge.address import Address
from mcp_bridge.errors import EvexError
from mcp_bridge.framing import MAX_FRAME_BYTES
from mcp_bridge.link import Link
from tests.rigs import BIN
from tests.rigs.bridge import INITIALIZE, Bridge, eventually, is_gone

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def warm(tmp_path_factory):
    """Its socket lies deeper than a socket's path may be long."""
    (home := tmp_path_factory.mktemp("warm") / ("déep " * 25).strip()).mkdir()
    with Bridge(home).configure() as rig:
        rig.host().initialize()
        yield rig


@pytest.mark.anyio
@pytest.mark.parametrize("mode", ["legacy", "auto"])
async def test_the_sdk_client_works_in_both_eras(warm, mode):
    async with warm.client(mode=mode) as client:
        assert client.protocol_version == ("2025-11-25" if mode == "legacy" else "2026-07-28")
        assert f"{BIN}/evex wait --config" in client.instructions
        assert "get_creator_status" in [tool.name for tool in (await client.list_tools()).tools]
        assert (await client.call_tool("get_creator_status")).structured_content["health_checked"] is False


def test_a_host_that_opens_with_content_length_is_answered_so(warm):
    body = json.dumps({"jsonrpc": "2.0", "id": "é", "method": "initialize", "params": INITIALIZE}, indent=1).encode()
    output, _ = warm.host().process.communicate(b"Content-Length: %d\r\n\r\n%b" % (len(body), body))
    header, _, reply = output.partition(b"\r\n\r\n")
    assert header == b"Content-Length: %d" % len(reply)
    assert json.loads(reply)["id"] == "é"


def test_a_host_may_fall_back_from_discover_to_initialize(warm):
    host = warm.host()
    meta = {"io.modelcontextprotocol/protocolVersion": "2026-07-28", "io.modelcontextprotocol/clientCapabilities": {}}
    assert "result" in host.request("server/discover", {"_meta": meta})
    assert "get_creator_status" in host.initialize().tools()


def test_bad_messages_are_answered_and_the_connection_lives(warm):
    host = warm.host().initialize()
    host.write(b"not json\n")
    assert host.read()["error"]["code"] == -32700
    deep = json.loads("[" * 300 + "]" * 300)
    for params, code in [
        ({"text": "x" * MAX_FRAME_BYTES}, "FRAME_TOO_LARGE"),
        ({"text": "\ud800"}, "FRAME_MALFORMED"),
        ({"deep": deep}, "FRAME_MALFORMED"),
        ([1], "FRAME_MALFORMED"),
    ]:
        assert host.request("tools/call", params)["error"]["data"]["code"] == code
    assert host.request("ping")["result"] == {}
    assert host.leave() == (0, "")


def test_a_host_cannot_ask_for_an_operation(warm):
    reply = warm.host().initialize().request("evex/operate", {"name": "describe", "arguments": {}})
    assert reply["result"]["structuredContent"]["error"]["code"] == "OPERATION_NOT_ALLOWED"


def test_the_socket_serves_nobody_without_the_key(warm):
    address = Address(str(warm.state), None)
    for file in (address.socket, address.host_key, address.holder_key, address.log):
        assert stat.S_IMODE(os.stat(file).st_mode) == 0o600
    with address.connect() as end, pytest.raises(EvexError, match="HANDSHAKE_INVALID"):
        Link(end).exchange({"jsonrpc": "2.0", "id": 1, "method": "tools/list"})
    with address.connect() as end:
        link, hello = Link(end), handshake.hello(str(warm.config))
        challenge = link.exchange(hello)
        with pytest.raises(EvexError, match="DAEMON_AUTH_FAILED"):  # a holder's key does not make a host
            handshake.answer(Path(address.holder_key).read_bytes(), hello, challenge)
        with pytest.raises(EvexError, match="CLIENT_AUTH_FAILED"):
            link.exchange({"proof": "0" * 64, "connection_id": "a"})


def test_a_daemon_in_use_refuses_other_settings(warm):
    other = shutil.copy(warm.config, warm.home / "other.json")
    for host, named in [
        (warm.host(BIN / "agent-bridge", "--config", other), "other.json"),
        (warm.host(EVEX_POLICY__SANDBOX_CEILING="read-only"), "EVEX_POLICY__SANDBOX_CEILING"),
    ]:
        error = host.fault()
        assert error["code"] == "CONFIG_MISMATCH"
        assert named in error["message"]
    second = warm.run("serve")
    assert second.returncode == 1
    assert f"process {warm.daemon().pid}" in second.stderr


def test_the_shim_imports_little(warm):
    host = warm.host(PYTHONPROFILEIMPORTTIME="1").initialize()
    imported = {line.rpartition("|")[2].strip().partition(".")[0] for line in host.leave()[1].splitlines()}
    assert "mcp_bridge" in imported
    assert not imported & {"evex", "pydantic", "typing", "asyncio", "subprocess", "argparse", "pathlib"}


def test_an_impostor_is_not_shown_the_capability(bridge):
    path = bridge.home / "impostor.sock"
    Path(f"{path}.key").write_text("the real key")
    with socket.socket(socket.AF_UNIX) as listener:
        listener.bind(str(path))
        listener.listen()
        host = bridge.host(EVEX_SERVER__SOCKET=str(path), EVEX_CAPABILITY="evx1_secret")
        request = host.ask("initialize", INITIALIZE)
        with listener.accept()[0] as end, end.makefile("rb") as heard:
            hello = heard.readline()
            end.sendall(json.dumps(handshake.challenge(b"a guess", json.loads(hello))).encode() + b"\n")
            assert b"evx1_secret" not in hello + heard.read()
    assert host.reply(request)["error"]["data"]["code"] == "DAEMON_AUTH_FAILED"


def test_twenty_shims_start_one_daemon_which_exits_when_idle(bridge):
    bridge.configure(server={"idleExitSec": 0.5})
    for name in ("evex", "uvicorn", "typer"):
        (bridge.project / f"{name}.py").write_text("raise SystemExit('imported from the project')")
    hosts = [bridge.host(PYTHONPATH=str(bridge.project)) for _ in range(20)]
    requests = [host.ask("initialize", INITIALIZE) for host in hosts]
    assert all("result" in host.reply(request) for host, request in zip(hosts, requests, strict=True))
    daemon = bridge.daemon()
    assert daemon.ppid() not in [host.process.pid for host in hosts]
    assert [host.leave() for host in hosts] == [(0, "")] * 20
    eventually(lambda: is_gone(daemon))
    assert bridge.starts() == 1
    assert not (bridge.state / "bridge.sock").exists()


def test_a_start_up_fault_is_readable_and_the_same_shim_recovers(bridge):
    bridge.config.unlink()
    host, leaving = bridge.host(), bridge.host()
    assert "evex setup --root DIR" in leaving.fault()["message"]
    code, errors = leaving.leave()
    assert code == 1
    assert errors.startswith("agent-bridge: NOT_CONFIGURED")
    bridge.configure(handofMaxChars=2000)
    assert "the nearest valid name is 'handoffMaxChars'" in host.fault()["message"]
    bridge.configure()
    with socket.create_server(("127.0.0.1", 3101)):  # the default port
        eventually(lambda: "get_creator_status" in host.tools())
    assert host.notifications[0]["method"] == "notifications/tools/list_changed"


def test_a_bundle_whose_settings_changed_gets_a_new_daemon(bridge):
    bundle = {"AGENT_BRIDGE_BUNDLE_MODE": "1", "AGENT_BRIDGE_ALLOWED_ROOT": str(bridge.project)}
    for more, expected in [({"AGENT_BRIDGE_ENABLE_GEMINI": "true"}, True), ({}, False)]:
        host = bridge.host(**bundle, **more).initialize()
        assert ("gemini" in host.call("get_creator_status")["configured_backends"]) is expected
        host.leave()


def test_unknown_arguments_get_the_usage():
    done = subprocess.run([BIN / "agent-bridge", "--confg"], capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (2, "")
    assert "usage: agent-bridge" in done.stderr
