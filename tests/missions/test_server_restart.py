"""A server that is at its limit of runs crashes. It takes long to start, so the tests share one crash."""

import json
from contextlib import ExitStack
from pathlib import Path
from types import SimpleNamespace

import pytest

from evex.demo.script import mcp, script, shell, wait_for
from tests.rigs import until
from tests.rigs.gateway import Gateway, gist
from tests.rigs.openhands import running_openhands

pytestmark = [pytest.mark.anyio, pytest.mark.real]

REPORT = mcp("send_to_parent", message_key="done", summary="done")


ENDLESS = shell("echo ran >> runs.log; sleep 600")


async def interrupted_in_its_call(openhands, conversation_id, log):
    """Returns the id of that call's event."""
    await until(log.exists)
    await openhands.api("POST", f"/conversations/{conversation_id}/interrupt")
    await openhands.reaches(conversation_id, "paused")
    return (await openhands.events(conversation_id, "kind=ActionEvent"))[-1]["id"]


def lose_the_result(openhands, conversation_id, call):
    """Leave what a crash does that comes after a call's result is logged, and before the branch's head is saved."""
    file = openhands.home / "workspace/conversations" / conversation_id.replace("-", "") / "base_state.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | {"execution_status": "running", "leaf_event_id": call}))


@pytest.fixture(scope="module")
async def crash(tmp_path_factory):
    folder, seen = tmp_path_factory.mktemp("crash"), SimpleNamespace(cut={}, in_call={})
    with running_openhands(folder / "openhands", OH_MAX_CONCURRENT_RUNS="3") as openhands, ExitStack() as stack:
        native, acp, impatient = (
            stack.enter_context(Gateway(folder / name, openhands, config))
            for name, config in {
                "native": {},
                "acp": {"openhands": {"agent": openhands.acp_agent()}},
                "impatient": {"limits": {"childStartSec": 2}},
            }.items()
        )
        calls = {}
        for how in ("resumed", "canceled"):
            created = await (main := await native.main()).create("job", ENDLESS)
            seen.in_call[how] = main, (log := Path(created["checkout_path"], "runs.log"))
            calls[created["child_id"]] = await interrupted_in_its_call(openhands, created["child_id"], log)
            await main.receives(1)
        await openhands.say((main := await native.main(openhands.native_agent())).id, script(ENDLESS))
        seen.in_call["main"] = main, (log := openhands.home / "work" / main.id / "runs.log")
        calls[main.id] = await interrupted_in_its_call(openhands, main.id, log)

        mains = {"native": await native.main(), "acp": await acp.main()}
        seen.patient, seen.hasty, seen.thinking = await native.main(), await impatient.main(), await native.main()
        await openhands.say(seen.thinking.id, script(wait_for(folder / "thought")))
        await seen.thinking.create("prompt", REPORT)
        await seen.thinking.receives(1)
        await seen.thinking.reaches("prompt", "finished")
        for kind, main in mains.items():
            created = await main.create("cut", shell("echo ran >> runs.log"), wait_for(folder / "never"))
            seen.cut[kind] = main, (log := Path(created["checkout_path"], "runs.log"))
            await until(log.exists)

        seen.created = [(await main.create("later", REPORT))["status"] for main in (seen.patient, seen.hasty)]
        seen.listed = await seen.patient.statuses()
        await seen.hasty.receives(1)

        openhands.stop()
        for conversation_id, call in calls.items():
            lose_the_result(openhands, conversation_id, call)
        (folder / "thought").touch()
        await openhands.start()
        yield seen


async def test_a_child_waits_for_room_on_the_server(crash):
    assert (crash.created, crash.listed) == (["queued", "queued"], {"later": "queued"})
    assert gist(await crash.patient.receives(1)) == [("later", "RESULT")]


async def test_one_that_finds_no_room_in_time_is_refused_with_the_servers_setting(crash):
    [wake] = await crash.hasty.messages()
    assert wake["status"] == "failed_to_start"
    assert "OH_MAX_CONCURRENT_RUNS" in wake["error"]


async def test_a_message_that_the_crash_cut_off_its_mains_branch_is_posted_again(crash):
    assert gist(await until(crash.thinking.received)) == [("prompt", "RESULT")]


@pytest.mark.parametrize("kind", ["native", "acp"])
async def test_a_turn_that_was_cut_is_an_error_and_a_resume_does_not_repeat_it(crash, kind):
    main, log = crash.cut[kind]
    [wake] = await main.receives(1)
    assert (wake["status"], "restarted" in wake["error"]) == ("error", True)
    await main.resume("cut", "go on", shell("env > env.log"), REPORT)
    assert gist(await main.receives(2)) == [("cut", "RESULT"), ("cut", "error")]
    assert log.read_text() == "ran\n"
    assert main.gateway.openhands.api_key not in log.with_name("env.log").read_text()


@pytest.mark.parametrize("how", ["resumed", "canceled"])
async def test_a_childs_call_whose_result_was_lost_is_not_made_again(crash, how):
    main, log = crash.in_call[how]
    if how == "canceled":
        await main.call("cancel_mission", task_key="job")
    await main.resume("job", "go on", shell("echo next >> runs.log"))
    await until(lambda: log.read_text() != "ran\n")
    assert log.read_text() == "ran\nnext\n"


async def test_nor_is_that_of_a_main_which_a_message_wakes(crash):
    main, log = crash.in_call["main"]
    await main.create("job", mcp("send_to_parent", message_key="done", summary=script(shell("echo next >> runs.log"))))
    await until(lambda: log.read_text() != "ran\n")
    assert log.read_text() == "ran\nnext\n"
