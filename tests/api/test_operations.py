import pytest

from evex.agents import kinds
from evex.core.errors import EvexError
from evex.core.operations import Call, Operator, Person
from tests.rigs import PROJECT
from tests.rigs.missions import World

pytestmark = pytest.mark.anyio


@pytest.fixture
async def world(tmp_path):
    async with World(tmp_path) as running:
        yield running


async def test_each_operation_is_served_to_its_audience_alone(world):
    table, turn = world.service.operations, await world.turn(await world.host.create("job"))
    child = await world.service.authenticate(turn.token)
    callers = {"host": world.host.host, "child": child, "operator": Operator(world.host.host), "person": Person()}
    served = {}
    for name in ("list_children", "send_to_parent", "repair_ledger", "cancel_child"):
        for who, caller in callers.items():
            with pytest.raises(EvexError) as refusal:
                await table.call(name, {"no such argument": 1}, Call(caller=caller))
            if refusal.value.code == "INVALID_ARGUMENTS":
                served.setdefault(name, []).append(who)
    audiences = {"list_children": "host", "send_to_parent": "child", "repair_ledger": "operator"}
    assert served == {name: [who] for name, who in (audiences | {"cancel_child": "person"}).items()}


async def test_a_host_a_terminal_and_the_dashboard_see_the_same_children(world):
    await world.turn(await world.host.create("runs"))
    (await world.turn(await world.host.create("fails"))).fail()
    await world.quiet()
    call = Call(
        caller=world.host.host, resolved=await world.service.missions.mains.of_host(world.host.host, "read-only")
    )
    views = [
        (await world.host.call("get_creator_status"))["children"],
        (await world.service.diagnostics.for_terminal(call))["children"],
        (await world.service.snapshots.current()).children,
    ]
    assert [{row["task_key"]: row["status"] for row in rows} for rows in views] == [
        {"runs": "running", "fails": "error"}
    ] * 3


async def test_a_person_is_told_that_the_main_answered_first(world):
    turn = await world.turn(created := await world.host.create("job"))
    await turn.report("Which?", "NEEDS_INPUT")
    turn.end()
    [question] = await world.host.news()
    await world.host.resume("job", answer="B")
    click = {"id": created["child_id"], "version": question["message_id"], "option": "A"}
    with pytest.raises(EvexError, match=r'ALREADY_ANSWERED: Its Main .*"B"'):
        await world.service.operations.call("resume_child", click, Call(caller=Person()))


async def test_the_list_of_agents_has_each_kind_and_a_wrong_kind_stops_no_other(world):
    off = {"enabled": False}
    world.configure(agents={"claude": off, "second": {"kind": "claude", "bin": "/none"}, "odd": {"kind": "abacus"}})
    listed = {agent["id"]: agent for agent in (await world.host.call("list_agents"))["agents"]}
    assert {name: agent["kind"] for name, agent in listed.items() if agent["enabled"]} == {
        "codex": "embedded",
        "second": "claude",
        "odd": "abacus",
        "openhands": "openhands",
    }
    assert "agents.second.bin" in listed["second"]["problem"]
    assert "agents.odd.kind to one of: claude, codex, gemini" in listed["odd"]["problem"]
    for agent, code in {"odd": "AGENT_UNKNOWN", "openhands": "AGENT_TAKES_ONLY_MISSIONS"}.items():
        with pytest.raises(EvexError, match=code):
            await world.host.call("delegate_task", agent=agent, prompt="Hello")
    assert (await world.host.create("job"))["status"] == "started"


async def test_the_kind_of_agent_in_the_docs_works_as_one_file(world, tmp_path, monkeypatch):
    example = (PROJECT / "docs/architecture.md").read_text().split("```python\n")[1].split("```")[0]
    (tmp_path / "parrot.py").write_text(example)
    monkeypatch.setattr(kinds, "__path__", [*kinds.__path__, str(tmp_path)])
    world.configure(agents={"polly": {"kind": "parrot"}})
    assert (await world.host.call("delegate_task", agent="polly", prompt="Hello"))["output"] == "polly says: Hello"
    await world.host.create("job", agent="polly")
    [wake] = (await world.host.call("wait"))["messages"]
    assert wake["terminal_response"].startswith("polly says: MISSION")
