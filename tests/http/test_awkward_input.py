"""Every argument of every tool, given values that parsers, databases, git and command lines are apt to choke on."""

import json
import re
from uuid import uuid4

import psutil
import pytest
from jsonschema import Draft202012Validator

from evex import main_capability_token
from evex.api.arguments import as_meant
from evex.core.capabilities import MAX_TOKEN_CHARS
from tests.rigs import BIN, until
from tests.rigs.bridge import Bridge
from tests.rigs.gateway import HOST_TOKEN, SECRET, call_tool, http, rpc
from tests.rigs.repos import make_repository

pytestmark = pytest.mark.slow

MEMORY_CAP = 500 * 2**20
HOLE = "<hole>"
AWKWARD = (  # as JSON
    *(r'"a\u0000b"', r'"\ud800"', r'"\u202e\n\u001b"', '"-x"', '"~nobody/.."', '""', f'"{"é" * 4000}"'),
    *("-1", "9" * 30, "9" * 5000, "1e999", "NaN", "null", r'["\u0000"]', r'{"\ud800":1}', r'{"a":NaN,"\u0000":1e999}'),
    "[" * 150 + "]" * 150,
)
BOMBS = ("[" * 10**6, "[" * 10**5 + "]" * 10**5, f"[{'{},' * 2_700_000}0]", f"[{'[[]],' * 1_600_000}0]")
MCP = {"Accept": "application/json", "Content-Type": "application/json"}


def with_a_hole(value):
    yield HOLE
    if isinstance(value, dict):
        yield from ({**value, key: holed} for key in value for holed in with_a_hole(value[key]))
    elif isinstance(value, list):
        yield from ([holed, *value[1:]] for holed in with_a_hole(value[0]))


def call_with(value, tool, arguments=HOLE, request_id=1):
    request = {"jsonrpc": "2.0", "id": request_id, "method": "tools/call"}
    request["params"] = {"name": tool, "arguments": arguments}
    return json.dumps(request).replace(f'"{HOLE}"', value).replace("<new>", uuid4().hex).encode()


def awkward_calls(tool, valid):
    holed = [
        *with_a_hole(valid),
        *({**valid, name: HOLE} for name in tool["inputSchema"].get("properties", {}).keys() - valid),
    ]
    return [call_with(value, tool["name"], arguments) for arguments in holed for value in AWKWARD]


def flaw(tool, request, answer):
    """What is wrong with the answer, if anything. A refusal explains itself, and only what is published is accepted."""
    if len(json.dumps(answer, ensure_ascii=False).encode()) > 100_000:
        return "too large"
    if "error" in answer:
        return None if answer["error"]["code"] in (-32700, -32600, -32602) else "a fault of ours"
    content = answer["result"]["structuredContent"]
    if json.loads(answer["result"]["content"][0]["text"]) != content:
        return "its text and its structure differ"
    if answer["result"]["isError"]:
        code, message = content["error"]["code"], content["error"]["message"]
        explained = re.fullmatch(r"[A-Z_]+", code) and code != "INTERNAL_ERROR" and len(message.split()) > 3
        return None if explained else f"refused with {code}"
    schema, arguments = tool["inputSchema"], json.loads(request)["params"]["arguments"]
    errors = Draft202012Validator(schema).iter_errors(as_meant(arguments or {}, schema))
    return next((f"accepted: {error.message[:99]}" for error in errors), None)


def mission(checkout):
    lists = {name: ["a"] for name in ("allowed_mutations", "allowed_paths", "skills")}
    task = {"immediate_task": "Do", "checkout": checkout, "links": {"a": "b"}, **lists}
    return {"task_key": "<new>", "role": "writer", "mission": task}


@pytest.mark.anyio
async def test_through_http(serve, provider, sample, caplog):
    main = main_capability_token(SECRET, main_id := str(uuid4()))
    order = {"task_key": "child", "message_key": "<new>"}
    valid = {
        "create_child": mission(sample.checkout("work/<new>")),
        "resume_mission": {**order, "context": {"a": "b"}},
        "cancel_mission": order,
        "send_to_parent": {"message_key": "<new>", "kind": "NEEDS_INPUT", "summary": "s", "data": {"a": "b"}},
        "request_user_decision": {"question": "<new>", "options": ["a", "b"]},
        "publish_navigation_links": {"links": {"<new>": "https://example.com"}},
    }
    faults = []
    async with serve(EVEX_LIMITS__MAX_CHILDREN_PER_MAIN=1000) as client:
        await call_tool(client, main, "create_child", **mission(sample.checkout("work/a")) | {"task_key": "child"})
        for token in (provider.access["child"].token, main):
            headers = {"Authorization": f"Bearer {token}", **MCP}
            for tool in (await rpc(client, token, "tools/list", {}))["tools"]:
                control = call_with("", tool["name"], valid.get(tool["name"], {}))
                assert not (await client.post("/mcp", content=control, headers=headers)).json()["result"]["isError"]
                for body in awkward_calls(tool, valid.get(tool["name"], {})):
                    if wrong := flaw(tool, body, (await client.post("/mcp", content=body, headers=headers)).json()):
                        faults.append((wrong, body[:500]))
        client.headers["Authorization"] = f"Bearer {HOST_TOKEN}"
        for holed in with_a_hole({"main_id": main_id, "ttl_sec": 1}):
            for value in AWKWARD:
                body = json.dumps(holed).replace(f'"{HOLE}"', value)
                assert (await client.post("/capabilities", content=body)).status_code in (400, 413)
        for name in ("%00", "%ff", "..%2f..", "x" * 5000):
            assert (await client.delete(f"/capabilities/{name}")).status_code in (400, 404)
            for page in ("children/", "sessions/", "workboards/", "static/", "sign-in?code="):
                assert (await client.get(f"/{page}{name}")).status_code < 500
        assert faults == []
        await until(lambda: not client.app.state.service.missions.sender.reconciler.subjects, 30)
    assert [record for record in caplog.records if record.exc_info and record.name.startswith("evex")] == []
    for message in (message for held in provider.held.values() for message in held):
        json.loads(message.as_text().partition("\n")[2].encode(), parse_constant=pytest.fail)


@pytest.fixture(scope="module")
def capped(tmp_path_factory):
    """A daemon under a memory cap, whose agents end at once."""
    agents = {name: {"bin": "true"} for name in ("codex", "claude")}
    with Bridge(tmp_path_factory.mktemp("capped")).configure(agents=agents, limits={"maxChildrenPerMain": 1000}) as rig:
        rig.env["EVEX_MESSAGING_SECRET"] = SECRET
        rig.host().initialize()
        daemon = rig.daemon()
        daemon.rlimit(psutil.RLIMIT_DATA, (MEMORY_CAP, MEMORY_CAP))
        yield rig
        assert rig.daemon() == daemon
        assert [event for event in rig.events() if "exc_info" in event and event["component"].startswith("evex")] == []


def test_through_the_shim(capped):
    repository = str(make_repository(capped.project))
    host = capped.host().initialize()
    turn = {"agent": "codex", "prompt": "p", "wait_sec": 0}
    session = {"session_id": host.call("delegate_task", **turn)["session_id"]}
    item = {"key": "a", "title": "t", "instructions": "i"}
    plan = {"title": "t", "objective": "o", "items": [item | {"allowed_paths": ["a"], "sandbox": "workspace-write"}]}
    board = {"workboard_id": host.call("create_workboard", **plan)["workboard_id"]}
    valid = {
        "delegate_task": turn,
        "continue_session": session | turn,
        "handoff": session | {"to_agent": "claude", "wait_sec": 0},
        **dict.fromkeys(("get_session", "cancel_turn"), session),
        "get_turn_output": session | {"turn": 0},
        "wait": {"ids": ["a"], "wait_sec": 0},
        "create_child": mission({"repository": repository}) | {"agent": "codex"},
        "create_workboard": plan,
        "get_workboard": board,
        "update_workboard": board | {"action": "cancel_item", "item_key": "a"},
    }
    for name, arguments in valid.items():
        # A refusal holds nothing but its error. A turn that has failed by now has one too, beside its other facts.
        assert name == "wait" or host.call(name, **arguments).keys() != {"error"}
    faults = []
    for tool in host.request("tools/list")["result"]["tools"]:
        for frame in awkward_calls(tool, valid.get(tool["name"], {})):
            host.write(frame + b"\n")
            while "method" in (answer := host.read()):
                pass
            if wrong := flaw(tool, frame, answer):
                faults.append((wrong, frame[:500]))
    assert faults == []


@pytest.mark.anyio
async def test_json_that_would_fill_the_memory_is_refused(capped):
    host = capped.host().initialize()
    psutil.Process(host.process.pid).rlimit(psutil.RLIMIT_DATA, (MEMORY_CAP // 4, MEMORY_CAP // 4))
    [url] = [event["url"] for event in capped.events() if event["event"] == "serving"]
    headers = {"Authorization": f"Bearer {main_capability_token(SECRET, uuid4())}", **MCP}
    async with http(base_url=url, headers=headers) as client:
        for bomb in BOMBS:
            host.write((frame := call_with(bomb, "list_children", {"a": HOLE})) + b"\n")
            assert host.read()["error"]["data"]["code"] in ("FRAME_MALFORMED", "FRAME_TOO_LARGE")
            assert (await client.post("/mcp", content=frame)).status_code in (400, 413)
        too_long = {"Authorization": f"Bearer evx1_{'a' * MAX_TOKEN_CHARS}"}
        assert (await client.post("/mcp", headers=too_long)).status_code == 401
    prompt = "{[," * 333_333  # only text, however much it looks like structure
    assert "session_id" in host.call("delegate_task", agent="codex", prompt=prompt, wait_sec=0)


@pytest.mark.parametrize(
    ("arguments", "stdin"),
    [
        (("delegate", "codex", "\udcff"), ""),
        (("delegate", "codex"), "\0" * 2**22),
        (("delegate", "codex", "p", "--timeout", "9" * 30), ""),
        (("cancel", "\udcff"), ""),
        (("mint", "\udcff"), ""),
        (("status", "--config", "/dev/zero"), ""),
        (("mirror", "a/b", "/\udcff"), ""),
    ],
    ids=lambda value: ascii(value)[:40],
)
def test_through_the_commands(capped, arguments, stdin):
    done = capped.run(*arguments, stdin=stdin)
    assert (done.returncode, done.stderr[:6]) == (1, "evex: "), done.stderr


def test_an_endless_prompt_is_refused(capped):
    command = f"ulimit -d {MEMORY_CAP // 1024}; exec '{BIN}/evex' delegate codex < /dev/zero"
    assert "The prompt is too long" in capped.host("sh", "-c", command).leave()[1]
