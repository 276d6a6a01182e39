"""The shim against `mcp-proxy` and against a bare server on the SDK, and the size of what hosts are shown."""

import json
import os
from itertools import count
from unittest.mock import patch
from uuid import uuid4

from evex.core.sizes import json_bytes
from evex.settings import Settings
from evex.wiring.keys import open_control
from mcp_bridge.link import Dialer
from tests.benchmarks.figures import Figure, in_turn, resident_mb, timed
from tests.benchmarks.load import Connection
from tests.benchmarks.messages import HERE, SDK_PYTHON, sample_child
from tests.rigs import TOOLS
from tests.rigs.bridge import INITIALIZE, Bridge, eventually, is_gone

CALLS = 200


class StraightToSocket:
    def __init__(self, bridge, token):
        with patch.dict(os.environ, bridge.env, EVEX_CAPABILITY=token):
            self._link = Dialer(bridge.config).connect()
        self._link.exchange({"jsonrpc": "2.0", "id": 0, "method": "initialize", "params": INITIALIZE})
        self._link.send(b'{"jsonrpc": "2.0", "method": "notifications/initialized"}')
        self._ids = count(1)

    def call(self, tool, **arguments):
        params = {"name": tool, "arguments": arguments, "_meta": {"progressToken": tool}}
        return self._link.exchange({"jsonrpc": "2.0", "id": next(self._ids), "method": "tools/call", "params": params})


async def shim(folder):
    with Bridge(folder).configure() as bridge:

        async def listing(*argv, **env):
            hosts = []
            milliseconds = await timed(
                lambda: hosts.append(bridge.host(*argv, **env).initialize()) or hosts[0].tools()
            )()
            hosts[0].leave()
            return milliseconds

        def cold():
            if daemon := bridge.daemon():
                daemon.terminate()
                eventually(lambda: is_gone(daemon))
            return listing()

        ours, theirs = await in_turn(7, cold, lambda: listing(SDK_PYTHON, HERE / "sdk_servers.py", "stdio"))
        yield Figure("Shim: spawn to `tools/list`, daemon cold", "ms", ours, theirs, 2)

        local = bridge.host().initialize()
        url = json.loads(bridge.run("status", "--json").stdout)["daemon"]["url"]
        token = bridge.run("mint", uuid4()).stdout.strip()
        proxy = TOOLS / "baselines/proxy/bin/mcp-proxy", "--log-level=ERROR", "--transport=streamablehttp", f"{url}/mcp"
        ours, theirs = await in_turn(
            15, lambda: listing(EVEX_CAPABILITY=token), lambda: listing(*proxy, API_ACCESS_TOKEN=token)
        )
        yield Figure("Shim: spawn to `tools/list`, daemon warm", "ms", ours, theirs, 0.1)

        shimmed = bridge.host(EVEX_CAPABILITY=token).initialize()
        proxied = bridge.host(*proxy, API_ACCESS_TOKEN=token).initialize()
        async for figure in added_time(bridge, shimmed, proxied, url, token):
            yield figure

        settings = Settings.model_validate({"allowedRoots": [folder], "stateDir": bridge.state})
        child_token, _ = open_control(lambda: settings)[1].child_tokens(sample_child(str(uuid4()), "task", folder))
        child = bridge.host(EVEX_CAPABILITY=child_token).initialize()
        for who, host, target in (
            ("a Child", child, 2.5),
            ("an OpenHands Main", shimmed, 5),
            ("a local host", local, 13),
        ):
            yield Figure(
                f"`tools/list`: {who}", "KB", json_bytes(host.request("tools/list")["result"]) / 1000, target=target
            )


async def added_time(bridge, shimmed, proxied, url, token):
    """Each relay, less the same call made straight to the transport behind it. The call is refused without any I/O."""
    straight = StraightToSocket(bridge, token)
    async with Connection(int(url.rpartition(":")[2]), token) as connection:
        for chars in (10, 1_000_000):
            arguments = {"task_key": "x" * chars}
            calls = [
                lambda host=host, arguments=arguments: host.call("resume_mission", **arguments)
                for host in (shimmed, straight, proxied)
            ]
            calls.append(lambda arguments=arguments: connection.call("resume_mission", **arguments))
            shim_ms, socket_ms, proxy_ms, http_ms = await in_turn(CALLS if chars < 1000 else 30, *map(timed, calls))
            measure = f"Shim: time added to a call of {chars:,} characters"
            yield Figure(measure, "ms", shim_ms - socket_ms, proxy_ms - http_ms, 0.1)
            yield Figure(
                f"Shim: memory after calls of {chars:,} characters", "MB", resident_mb(shimmed.process.pid), target=16
            )
