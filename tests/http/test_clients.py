import httpx2
import pytest
from mcp import Client
from mcp.client.streamable_http import streamable_http_client

from evex.core.roles import MAIN_ACTIONS
from evex.demo.openhands import free_port
from tests.rigs.gateway import Gateway, http

pytestmark = [pytest.mark.anyio, pytest.mark.real]


async def test_the_official_client_in_both_eras_and_a_clean_stop(openhands, tmp_path):
    with Gateway(tmp_path, openhands) as gateway:
        headers = {"Authorization": f"Bearer {(await gateway.main()).token}"}
        versions = []
        for mode in ("legacy", "auto"):
            async with (
                httpx2.AsyncClient(headers=headers, trust_env=False) as session,
                Client(streamable_http_client(f"{gateway.url}/mcp", http_client=session), mode=mode) as client,
            ):
                assert {tool.name for tool in (await client.list_tools()).tools} == MAIN_ACTIONS
                assert (await client.call_tool("list_children")).structured_content["children"] == []
                versions.append(client.protocol_version)
        assert versions == ["2025-11-25", "2026-07-28"]
        assert (await gateway.as_host("GET", "/readyz")).status_code == 200
    assert gateway.process.returncode == 0


async def test_it_is_alive_but_not_ready_without_openhands(openhands, tmp_path):
    with Gateway(tmp_path, openhands, openhands_url=f"http://127.0.0.1:{free_port()}") as gateway:
        async with http(base_url=gateway.url) as client:
            assert (await client.get("/healthz")).status_code == 200
            assert (await client.get("/readyz")).json()["error"]["code"] == "OPENHANDS_UNREACHABLE"
