"""The proxy, as a program in the sandbox meets it."""

import asyncio
import os

import pytest

from evex.system import sandbox
from evex.system.proxy import Proxy
from tests.rigs.indexes import Server

pytestmark = [pytest.mark.anyio, pytest.mark.slow]


async def curl(folder, proxy, arguments):
    confinement = sandbox.Confinement(directory=folder, writable=[folder], proxy=proxy)
    done = await sandbox.run(
        ["sh", "-c", f"curl -sS {arguments}"], confinement, env={"PATH": os.defpath}, timeout_sec=60
    )
    return done.stdout.decode()


@pytest.mark.parametrize("way", ["", "--proxytunnel"])
async def test_only_allowed_hosts_and_ports_are_reached(tmp_path, way):
    with Server() as allowed, Server() as other:
        proxy = Proxy({f"127.0.0.1:{allowed.port}", "*.localhost"}, {})
        output = await curl(tmp_path, proxy, f"{way} {allowed.url}/a?b=c {other.url}/port localhost:{other.port}/name")

    assert ("reached" in output, allowed.paths, other.paths) == (True, ["/a?b=c"], [])
    assert (proxy.reached, proxy.refused) == ({f"127.0.0.1:{allowed.port}"}, {"127.0.0.1", "localhost"})


async def test_a_tunnel_goes_through_the_users_proxy_unless_its_host_is_exempt(tmp_path):
    heads = []

    async def upstream(reader, writer):
        heads.append(await reader.readuntil(b"\r\n\r\n"))
        writer.write(b"HTTP/1.1 200 OK\r\n\r\n")
        await reader.readuntil(b"\r\n\r\n")
        writer.write(b"HTTP/1.0 200 OK\r\n\r\ntunnelled")
        writer.close()

    async with await asyncio.start_server(upstream, "127.0.0.1", 0) as users:
        address = f"me:p%40ss@127.0.0.1:{users.sockets[0].getsockname()[1]}"
        with Server() as exempt:
            proxy = Proxy(None, {"https": address, "no": "127.0.0.1"})
            assert await curl(tmp_path, proxy, f"--proxytunnel index.test {exempt.url}") == "tunnelledreached"

    [head] = heads
    assert head.startswith(b"CONNECT index.test:80 ")
    assert b"Proxy-Authorization: Basic bWU6cEBzcw==" in head


async def test_a_socks_proxy_is_refused_by_name(tmp_path):
    assert "the user's is socks5" in await curl(tmp_path, Proxy(None, {"all": "socks5://127.0.0.1:1"}), "-i index.test")
