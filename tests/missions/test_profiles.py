"""Children whose agent is one of the server's profiles."""

import subprocess

import pytest

from evex.demo.openhands import scripted_llm
from evex.demo.script import mcp
from tests.rigs.gateway import Gateway, Refused, assert_keys_are_hidden
from tests.rigs.openhands import running_openhands

pytestmark = [pytest.mark.anyio, pytest.mark.real]


def native_profile(server):
    return {"llm_profile_ref": "scripted", "tools": server.native_agent()["tools"]}


@pytest.fixture(scope="module")
async def server(tmp_path_factory):
    with running_openhands(tmp_path_factory.mktemp("profiles")) as server:
        await server.api("POST", "/profiles/scripted", {"llm": scripted_llm(server.model.url)})
        await server.api("POST", "/profiles/b", {"llm": scripted_llm(server.model.url) | {"model": "openai/b"}})
        command = subprocess.list2cmdline(server.acp_agent()["acp_command"])
        acp = {"agent_kind": "acp", "acp_server": "codex", "acp_command": command, "mcp_server_refs": []}
        await server.api("POST", "/agent-profiles/native", native_profile(server))
        await server.api("POST", "/agent-profiles/acp", acp)
        listed = {profile["name"]: profile for profile in (await server.api("GET", "/agent-profiles"))["profiles"]}
        await server.api("POST", f"/agent-profiles/{listed['native']['id']}/activate")
        yield server


@pytest.fixture(scope="module")
def named(server, tmp_path_factory):
    with Gateway(tmp_path_factory.mktemp("named"), server, {"openhands": {"agentProfile": "acp"}}) as gateway:
        yield gateway


@pytest.fixture(scope="module")
async def active(server, named, tmp_path_factory):
    """It names no agent, and so has the active profile."""
    # Any MCP server will do for the runtime; this one shows whether its header arrived.
    runtime = {"url": f"{named.url}/mcp", "headers": {"Authorization": f"Bearer {(await named.main()).token}"}}
    with Gateway(tmp_path_factory.mktemp("active"), server, {"openhands": {"runtimeEnvironment": runtime}}) as gateway:
        yield gateway


async def test_a_named_profile_runs_without_the_servers_keys(named):
    assert (await assert_keys_are_hidden(await named.main()))["agent"]["kind"] == "ACPAgent"


async def test_so_does_the_active_one_and_it_has_only_our_tools(active):
    assert list((await assert_keys_are_hidden(await active.main()))["agent"]["mcp_config"]) == ["evex"]


async def test_a_child_can_have_another_model_and_the_runtime_whose_token_stays_out_of_the_workspace(active):
    main, use_runtime = await active.main(), mcp("list_children", server="runtime")
    await main.create("qa", use_runtime, role="qa", capabilities=["runtime_environment"], model="openai/b")
    assert '{"children":[]' in (await main.receives(1))[0]["terminal_response"]
    assert not any("evx1_" in file.read_text() for file in active.workspace.glob("control/plugins/*/.m*"))


async def test_a_profile_that_lets_no_secret_through_is_refused(server, active):
    await server.api("POST", "/agent-profiles/native", native_profile(server) | {"secret_refs": []})
    try:
        with pytest.raises(Refused, match="secret_refs"):
            await (await active.main()).create("no-secrets")
    finally:
        await server.api("POST", "/agent-profiles/native", native_profile(server))


async def test_a_profile_that_brings_other_mcp_servers_is_refused(server, active, named):
    await server.api("POST", "/settings/mcp/other", {"url": f"{named.url}/mcp"})
    try:
        with pytest.raises(Refused, match=r"'other'.*mcp_server_refs"):
            await (await active.main()).create("crowded")
    finally:
        await server.api("DELETE", "/settings/mcp/other")
