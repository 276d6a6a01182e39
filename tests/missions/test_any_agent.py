"""One suite for every place where a Child can live."""

import asyncio
from pathlib import Path

import pytest

from evex.core.missions import child_id
from evex.demo.script import fail, mcp, reply, shell, wait_for
from tests.rigs import until
from tests.rigs.gateway import Refused
from tests.rigs.repos import git

pytestmark = [pytest.mark.anyio, pytest.mark.real]

COMMIT = "git add -A && git commit -qm 'Add the feature'"


@pytest.fixture(params=["native", "acp", "codex"])
async def main(request, gateway, acp_gateway):
    if request.param == "acp":
        return await acp_gateway.main()
    return await gateway.main(child_agent="codex" if request.param == "codex" else None)


def report(key="done", summary="It works", **more):
    return mcp("send_to_parent", message_key=key, summary=summary, **more)


async def all_it_gets(main, task_key):
    """Its messages, once nothing more can come: a resume goes out only after the last turn is accounted for."""
    await main.resume(task_key, "last", reply("the end"))

    async def ended():
        messages = await main.messages()
        return messages and messages[-1].get("terminal_response") == "the end" and messages

    return (await until(ended))[:-1]


async def test_a_writer_reports_once_with_evidence_and_causes_no_wake(main):
    steps = shell(f"echo done > feature.txt; {COMMIT}"), report(data={"n": 1}), report(summary="again"), reply("bye")
    created = await main.create("feature", *steps, mission={"checks": ["has-feature", "fails"]})
    assert (created["created"], created["status"], created["child_id"]) == (True, "started", main.child_id("feature"))

    [result] = await all_it_gets(main, "feature")
    assert (result["kind"], result["summary"], result["data"]) == ("RESULT", "It works", {"n": 1})
    assert (result["task_key"], result["message_key"]) == ("feature", "done")
    evidence = result["evidence"]
    assert evidence["base_sha"] == main.gateway.sample.head
    assert evidence["head_sha"] == git(main.gateway.sample.mirror, "rev-parse", main.branch("feature"))
    assert (evidence["changed_files"], evidence["dirty"], evidence["violations"]) == (["feature.txt"], False, [])
    checks = [(check["name"], check["exit_code"], check["output"].strip()) for check in evidence["checks"]]
    assert checks == [("has-feature", 0, "done"), ("fails", 3, "broken")]


async def test_each_silent_turn_gives_one_wake_with_its_own_answer(main):
    await main.create("quiet", reply("é", times=20_001))
    [wake] = await main.receives(1)
    assert (wake["kind"], wake["status"], wake["truncated"]) == ("RECOVERY_WAKE", "finished", True)
    assert wake["terminal_response"] == "é" * 20_000
    assert (wake["evidence"]["commits"], wake["evidence"]["changed_files"]) == ([], [])

    assert (await main.resume("quiet", "again", reply("second")))["status"] in ("resumed", "queued")
    await main.receives(2)
    assert (await main.resume("quiet", "again", reply("third")))["status"] == "duplicate"
    _, second = await all_it_gets(main, "quiet")
    assert (second["terminal_response"], second["truncated"]) == ("second", False)


async def test_a_question_is_answered_and_a_turn_that_repeats_an_old_key_still_wakes(main):
    links = mcp("publish_navigation_links", links={"PR": "https://example.com/pr/1"})
    await main.create("ask", links, mcp("request_user_decision", question="Which?", options=["red", "blue"]))
    navigation, question = await main.receives(2)
    assert (navigation["kind"], navigation["links"]) == ("NAVIGATION", {"PR": "https://example.com/pr/1"})
    assert (question["kind"], question["options"]) == ("NEEDS_INPUT", {"A": "red", "B": "blue"})

    await main.resume("ask", "answer", report())
    await main.resume("ask", "more", report(summary="lost, since its key was used"), reply("said it again"))
    *_, result, wake = await main.receives(4)
    assert (result["summary"], wake["terminal_response"]) == ("It works", "said it again")


async def test_a_failure_wakes_with_its_cause_and_is_not_run_again(main):
    created = await main.create("frail", reply("an earlier answer"))
    await main.receives(1)
    await main.resume("frail", "break", shell("echo ran >> runs.log"), fail(400))
    _, wake = await all_it_gets(main, "frail")
    assert wake["status"] == "error"
    assert "scripted failure" in wake["error"]
    assert "earlier" not in wake["terminal_response"]
    assert Path(created["checkout_path"], "runs.log").read_text() == "ran\n"


async def test_cancel_stops_a_child_without_a_wake_and_resume_does_not_rerun_it(main, tmp_path):
    steps = shell("echo ran >> runs.log"), wait_for(tmp_path / "go"), shell("echo late >> runs.log")
    runs = Path((await main.create("long", *steps))["checkout_path"], "runs.log")
    await until(runs.exists)

    cancel = {"task_key": "long", "message_key": "stop", "reason": "Not needed"}
    assert (await main.call("cancel_mission", **cancel))["status"] == "canceled"
    assert await main.statuses() == {"long": "canceled"}
    (tmp_path / "go").touch()

    await main.resume("long", "go on", report())
    [result] = await main.receives(1)
    assert (await main.call("cancel_mission", **cancel))["status"] == "duplicate"
    assert await all_it_gets(main, "long") == [result]
    assert result["kind"] == "RESULT"
    assert runs.read_text() == "ran\n"


async def test_identical_creates_give_one_child_and_a_replay_touches_no_work(main):
    request = main.request("once", shell("echo ran >> runs.log; echo work > draft.txt"), report())
    answers = await asyncio.gather(*(main.call("create_child", **request) for _ in range(10)))
    assert sorted(answer["created"] for answer in answers) == [False] * 9 + [True]
    assert {answer["status"] for answer in answers} == {"started"}
    await main.reaches("once", "finished")

    replay = await main.call("create_child", **request)
    assert (replay["created"], replay["status"]) == (False, "finished")
    with pytest.raises(Refused, match="TASK_KEY_REUSED"):
        await main.create("once", reply("something else"))
    assert len(await all_it_gets(main, "once")) == 1
    checkout = Path(replay["checkout_path"])
    assert ((checkout / "runs.log").read_text(), (checkout / "draft.txt").read_text()) == ("ran\n", "work\n")


async def test_a_change_after_the_result_is_followed_by_a_wake(main, tmp_path):
    steps = report(), wait_for(tmp_path / "go"), shell("echo late > notes.txt"), reply("one more thing")
    await main.create("late", *steps, mission={"allowed_paths": ["src"]})
    [result] = await main.receives(1)
    (tmp_path / "go").touch()
    _, wake = await main.receives(2)
    assert result["evidence"]["violations"] == []
    assert (wake["changed_after_result"], wake["evidence"]["changed_files"]) == (True, ["notes.txt"])
    assert "notes.txt" in wake["evidence"]["violations"][0]


async def test_a_deputy_waits_for_its_children_without_waking_its_main(main, tmp_path):
    def asked_with(*words):
        bodies = [str(request.body) for request in main.gateway.openhands.model.requests]
        return any(all(word in body for word in words) for body in bodies)

    grandchild = main.request("part", wait_for(tmp_path / "go"), report(summary=f"part of {main.id} done"))
    another_deputy = main.request("nested", role="deputy")
    steps = mcp("create_child", **another_deputy), mcp("create_child", **grandchild)
    lead = await main.create("lead", *steps, role="deputy", mission={"allowed_mutations": ["edit and commit"]})
    await until(lambda: asked_with(child_id(lead["child_id"], "part"), "ROLE_DENIED"))
    assert (await main.statuses(), await main.messages()) == ({"lead": "running"}, [])

    (tmp_path / "go").touch()
    [wake] = await main.receives(1)  # its Child's result began a turn in which it told its Main nothing
    assert (wake["task_key"], wake["status"], wake["children"][0]["task_key"]) == ("lead", "finished", "part")
    assert asked_with(f"part of {main.id} done", "ROLE_DENIED")
    assert await all_it_gets(main, "lead") == [wake]
