"""Schemas that every host accepts, and arguments as hosts send them."""

import json
import re
from uuid import uuid4

import pytest
from pydantic import create_model

from evex import main_capability_token
from evex.api.arguments import as_meant
from evex.core.schema import compact_schema
from evex.workboards.rules.plan import ItemPlan
from tests.rigs import until
from tests.rigs.gateway import SECRET, Refused, call_tool, rpc
from tests.rigs.manus import ManusServer


def largest_number(text):
    return max(map(float, re.findall(r"\d+(?:\.\d+)?(?:e\+?\d+)?", text)))


def test_no_schema_holds_a_number_past_32_bits(bridge):
    with ManusServer() as manus:
        host = bridge.configure(**manus.config(bridge.project, bridge.home)).host().initialize()
        tools = host.request("tools/list")["result"]["tools"]
    assert {"wait", "create_child", "create_workboard"} <= {tool["name"] for tool in tools}
    assert largest_number(json.dumps(tools)) < 2**31
    assert host.call("wait", after=2**63)["error"]["code"] == "INVALID_ARGUMENTS"


def test_strings_are_read_at_any_depth_of_a_boards_items():
    item = {"key": "a", "title": "a", "instructions": "[]", "approval": {"required": True}, "depends_on": ["b"]}
    sent = item | {name: json.dumps(item[name], indent=1) for name in ("approval", "depends_on")} | {"agent": ""}
    schema = compact_schema(create_model("Board", items=(list[ItemPlan], ...)))
    assert as_meant({"items": json.dumps([json.dumps(sent), sent])}, schema) == {"items": [item, item]}


@pytest.mark.anyio
async def test_no_schema_of_a_main_or_a_child_holds_one_either(serve, provider, sample):
    main, mission = main_capability_token(SECRET, uuid4()), {"immediate_task": "a", "checkout": sample.checkout("main")}
    async with serve() as client:
        await call_tool(client, main, "create_child", task_key="a", role="reviewer", mission=mission)
        child = await until(lambda: provider.access.get("a"))
        listed = json.dumps([await rpc(client, token, "tools/list", {}) for token in (main, child.token)])
    assert ("create_child" in listed, "send_to_parent" in listed) == (True, True)
    assert largest_number(listed) < 2**31


@pytest.mark.anyio
@pytest.mark.parametrize("blank", [None, "", "null"])
async def test_json_in_strings_and_blank_options_give_the_same_mission(serve, provider, sample, blank):
    main, task = main_capability_token(SECRET, uuid4()), '{"text": "stays text"}'
    plain = {"immediate_task": task, "checkout": sample.checkout("main"), "skills": ["[]"]}
    wrapped = plain | {name: json.dumps(plain[name]) for name in ("checkout", "skills")}
    wrapped |= dict.fromkeys(("links", "checks", "allowed_paths"), blank)
    async with serve() as client:
        created = [
            await call_tool(client, main, "create_child", task_key=key, role="reviewer", mission=mission, **more)
            for key, mission, more in (
                ("plain", plain, {}),
                ("wrapped", json.dumps(wrapped), {"add_dirs": blank, "model": None if blank else blank}),
            )
        ]
        facts = {"empty": "", "nothing": None, "list": "[1]"}
        await call_tool(client, main, "cancel_mission", task_key="plain")
        await call_tool(client, main, "resume_mission", task_key="plain", message_key="k", context=json.dumps(facts))
        assert await until(lambda: provider.held[created[0]["child_id"]][-1].fields.get("context")) == facts

    for child in created:
        mission = provider.held[child["child_id"]][0].fields["mission"]
        assert (mission["immediate_task"], list(mission["skills"])) == (task, ["[]"])


@pytest.mark.anyio
@pytest.mark.parametrize(
    ("mission", "said"),
    [
        (None, "mission"),
        ("", "mission"),
        ('{"immediate_task": ', "mission"),
        ("[" * 100_000, "mission"),
        ({"immediate_task": "Look", "skils": None}, "nearest valid name is 'skills'"),
        (f"[{'0,' * 500_000}0]", "at most 500,000"),
    ],
    ids=["null", "empty", "cut", "deep", "misspelled", "crowded"],
)
async def test_what_cannot_be_read_is_refused_by_name(serve, mission, said):
    main = main_capability_token(SECRET, uuid4())
    async with serve() as client:
        with pytest.raises(Refused, match=said):
            await call_tool(client, main, "create_child", task_key="a", role="reviewer", mission=mission)
