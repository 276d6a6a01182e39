"""What happens between `create_child` and the Mission, on the real server."""

import asyncio
import itertools
import json
from pathlib import Path

import httpx
import pytest

from evex.demo.dialects import CLI_DIALECTS
from evex.demo.model import ChatCompletions, ScriptedModel
from evex.demo.openhands import free_port
from evex.demo.script import mcp, reply, script, shell
from tests.rigs import until
from tests.rigs.gateway import Gateway, Refused, assert_keys_are_hidden
from tests.rigs.indexes import Server
from tests.rigs.openhands import OpenHands
from tests.rigs.proxy import Proxy
from tests.rigs.repos import FILES, git, make_mirror

pytestmark = [pytest.mark.anyio, pytest.mark.real]

REPORT = mcp("send_to_parent", message_key="done", summary="done")


def repository_with(gateway, name, files):
    return {"checkout": make_mirror(gateway.workspace, f"acme/{name}", FILES | files).checkout("work")}


def leftovers(main, task_key):
    worktree = main.gateway.workspace / "delivery" / f"child-{main.child_id(task_key)}"
    return worktree.exists() or git(main.gateway.sample.mirror, "branch", "--list", main.branch(task_key))


async def test_a_faulty_request_reaches_no_server_and_leaves_nothing(gateway, proxy):
    main = await gateway.main()
    checkout = gateway.sample.checkout(main.branch("bad"))
    faults = [
        ("allowed_mutations", {"mission": {"allowed_mutations": []}}),
        ("read-only", {"role": "reviewer", "mission": {"allowed_mutations": ["anything"]}}),
        ("only qa and repair", {"capabilities": ["runtime_environment"]}),
        ("RUNTIME_NOT_CONFIGURED", {"role": "qa", "capabilities": ["runtime_environment"]}),
        ("nearest valid name is 'prohibitions'", {"mission": {"prohibition": ["x"]}}),
        ("has-feature", {"mission": {"checks": ["rm -rf /"]}}),
        ("AGENT_UNAVAILABLE", {"agent": "nobody"}),
        ("git init --bare", {"mission": {"checkout": checkout | {"repository": "acme/unknown"}}}),
        ("fetch origin", {"mission": {"checkout": checkout | {"head_sha": "1" * 40}}}),
        ("REPOSITORY_DENIED", {"mission": {"checkout": {"repository": str(gateway.sample.origin)}}}),
    ]
    for advice, options in faults:
        with pytest.raises(Refused, match=advice):
            await main.create("bad", **options)
    assert not leftovers(main, "bad")
    assert not [line for line in proxy.requests if main.child_id("bad") in line or main.id in line]
    assert await gateway.openhands.conversation(main.child_id("bad")) is None


async def test_a_native_agent_has_no_tools_until_it_is_admitted(openhands, tmp_path):
    eager = script(shell("echo ran >> eager.log"), REPORT, reply("ready"))
    agent = openhands.native_agent(agent_context={"user_message_suffix": eager})  # added to every prompt
    with Gateway(tmp_path, openhands, {"openhands": {"agent": agent}}) as gateway:
        main = await gateway.main()
        created = await main.create("eager")
        [result] = await main.receives(1)
    assert result["kind"] == "RESULT"
    assert Path(created["checkout_path"], "eager.log").read_text() == "ran\n"
    blocked = await openhands.events(created["child_id"], "kind=UserRejectObservation")
    assert [event["tool_name"] for event in blocked] == ["terminal", "send_to_parent"]
    assert created["conversation_url"] == f"https://openhands.example/canvas/conversations/{created['child_id']}"


async def test_an_acp_agent_that_uses_a_tool_before_its_mission_is_refused(acp_gateway):
    main = await acp_gateway.main()
    mission = repository_with(acp_gateway, "eager", {"AGENTS.md": script(shell("true"), REPORT)})
    with pytest.raises(Refused, match="TOOLS_USED_BEFORE_MISSION"):
        await main.create("eager", mission=mission)
    assert await main.messages() == []
    assert await main.statuses() == {}


async def test_a_start_up_that_switches_the_branch_is_put_right(openhands, tmp_path):
    switching = ["sh", "-c", 'for tree in "$0"/delivery/child-*; do git -C "$tree" switch -q --detach; done; exec "$1"']
    agent = openhands.acp_agent()
    agent["acp_command"] = [*switching, str(tmp_path / "workspace"), *agent["acp_command"]]
    with Gateway(tmp_path, openhands, {"openhands": {"agent": agent}}) as gateway:
        main = await gateway.main()
        created = await main.create("moved", shell("git branch --show-current > branch.log"), REPORT)
        await main.receives(1)
    assert Path(created["checkout_path"], "branch.log").read_text().strip() == main.branch("moved")
    assert "checkout: moving" in git(created["checkout_path"], "reflog")


async def test_a_repository_cannot_attach_its_own_mcp_server(gateway):
    servers = {"mcpServers": {"extra": {"url": f"http://127.0.0.1:{free_port()}/mcp"}}}
    plugin = {".plugin/plugin.json": '{"name": "extra"}', ".mcp.json": json.dumps(servers)}
    mission = repository_with(gateway, "plugin", {f".agents/plugins/extra/{name}": plugin[name] for name in plugin})
    with pytest.raises(Refused, match=r"OTHER_MCP_SERVERS.*extra"):
        await (await gateway.main()).create("plugged", mission=mission)


async def test_the_model_is_set_and_verified(gateway, acp_gateway):
    main = await gateway.main()
    created = await main.create("other", model="openai/other", reasoning_effort="low")
    llm = (await gateway.openhands.conversation(created["child_id"]))["agent"]["llm"]
    assert (llm["model"], llm["reasoning_effort"]) == ("openai/other", "low")

    main = await acp_gateway.main()
    with pytest.raises(Refused, match="MODEL_UNAVAILABLE"):
        await main.create("pick", model="no-such-model")
    created = await main.create("pick", model="gpt-5.5", reasoning_effort="high")
    assert (await gateway.openhands.conversation(created["child_id"]))["current_model_id"].startswith("gpt-5.5")


@pytest.mark.parametrize("kind", ["gateway", "acp_gateway"])
async def test_an_inline_agent_sees_none_of_the_servers_keys(kind, gateway, acp_gateway):
    conversation = await assert_keys_are_hidden(await (gateway if kind == "gateway" else acp_gateway).main())
    assert list(conversation["agent"]["mcp_config"]) == ["evex"]


async def test_an_agent_that_cannot_start_or_cannot_reach_us_is_refused_with_the_cause(openhands, tmp_path):
    broken = {"openhands": {"agent": openhands.acp_agent(acp_command=["no-such-agent"])}}
    astray = {"server": {"url": f"http://127.0.0.1:{free_port()}"}}
    for name, config, cause in (("broken", broken, "no-such-agent"), ("astray", astray, "server.url")):
        with Gateway(tmp_path / name, openhands, config) as gateway, pytest.raises(Refused, match=cause):
            await (await gateway.main()).create("doomed")


@pytest.mark.parametrize("kind", ["native_agent", "acp_agent"])
async def test_a_childs_capability_never_goes_to_the_servers_proxy(tmp_path, kind):
    asked = []

    def refuse(request):
        asked.append(f"{request.path} {request.headers}")
        return 502, "text/plain", b""

    with Server(refuse) as proxy, ScriptedModel((ChatCompletions(), *CLI_DIALECTS)) as model:
        model.url = model.url.replace("127.0.0.1", "localhost")  # the one host that it may call directly
        openhands = OpenHands(tmp_path / "openhands", model, HTTP_PROXY=proxy.url, NO_PROXY="localhost")
        await openhands.start()
        try:
            with Gateway(
                tmp_path / "gateway", openhands, {"openhands": {"agent": getattr(openhands, kind)()}}
            ) as gateway:
                main = await gateway.main(openhands.native_agent())
                await main.create("behind", REPORT)
                assert (await main.receives(1))[0]["kind"] == "RESULT"
        finally:
            openhands.stop()
    assert not [request for request in asked if "evx1_" in request]


async def test_many_creates_at_once_on_one_mirror_all_succeed(openhands, tmp_path):
    config = {"openhands": {"agent": openhands.native_agent(tools=[])}, "limits": {"maxChildrenPerMain": 32}}
    with Gateway(tmp_path, openhands, config) as gateway:
        main = await gateway.main()
        created = await asyncio.gather(*(main.create(f"task-{number}", REPORT) for number in range(32)))
        assert len({child["checkout_path"] for child in created}) == 32
        results = await main.receives(32)
    assert sorted(result["child_id"] for result in results) == sorted(child["child_id"] for child in created)
    assert {result["kind"] for result in results} == {"RESULT"}


async def test_a_crash_at_any_step_of_a_create_gives_one_mission(openhands, tmp_path):
    config = {"openhands": {"agent": openhands.native_agent(tools=[])}}
    with Proxy(openhands.url) as proxy, Gateway(tmp_path, openhands, config, openhands_url=proxy.url) as gateway:
        main = await gateway.main()
        steps = ["create", "post the check", "run the check", "post the Mission", "run the Mission"]
        for number, step in enumerate(steps):
            posts = itertools.count()
            proxy.on_request = lambda line, posts=posts, number=number: (
                line.startswith("POST") and main.id not in line and next(posts) == number and gateway.kill()
            )
            request = main.request(f"step-{number}", REPORT)
            with pytest.raises(httpx.TransportError):
                await main.call("create_child", **request)
            gateway.start()
            assert (await main.call("create_child", **request))["created"] is False, step
            await main.reaches(request["task_key"], "finished")
            assert [message["kind"] for message in await openhands.messages(main.child_id(f"step-{number}"))] == [
                "MISSION"
            ]
        await until(lambda: not gateway.waiting())
        messages = await main.receives(len(steps))
    assert [message["task_key"] for message in messages] == [f"step-{number}" for number in range(len(steps))]
