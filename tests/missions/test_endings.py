"""Turns that do not end in a normal finish, for which OpenHands runs no hook."""

import asyncio
from pathlib import Path

import pytest

from evex.demo.script import fail, mcp, reply, script, shell, wait_for
from tests.rigs import until
from tests.rigs.gateway import Gateway, Refused, gist
from tests.rigs.proxy import Proxy

pytestmark = [pytest.mark.anyio, pytest.mark.real]

REPORT = mcp("send_to_parent", message_key="done", summary="done")


async def test_a_stuck_child(gateway):
    main = await gateway.main()
    await main.create("loop", *[mcp("publish_navigation_links", links={"no": "link"})] * 12)
    [wake] = await main.receives(1)
    assert wake["status"] == "stuck"
    assert "repeating" in wake["error"]


async def test_a_child_that_runs_out_of_iterations(openhands, tmp_path):
    config = {"openhands": {"agent": openhands.native_agent(), "maxIterations": 3}}
    with Gateway(tmp_path, openhands, config) as gateway:
        main = await gateway.main()
        await main.create("long", REPORT, *[shell(f"echo {number}") for number in range(5)])
        result, wake = await main.receives(2)
    assert (result["kind"], wake["status"]) == ("RESULT", "error")
    assert "MaxIterationsReached" in wake["error"]


async def test_a_child_that_waits_for_a_person_is_reported_and_then_followed_to_its_end(gateway, openhands, tmp_path):
    main = await gateway.main()
    steps = wait_for(tmp_path / "go"), shell(f"touch {tmp_path}/approved"), reply("after approval")
    await main.create("careful", reply("first"))
    await main.receives(1)
    child = f"/conversations/{main.child_id('careful')}"
    await openhands.api("POST", f"{child}/confirmation_policy", {"policy": {"kind": "AlwaysConfirm"}})
    await main.resume("careful", "more", *steps)
    (tmp_path / "go").touch()
    _, waiting = await main.receives(2)
    assert (waiting["status"], waiting["terminal_response"]) == ("waiting_for_confirmation", "")
    assert not (tmp_path / "approved").exists()

    await openhands.api("POST", f"{child}/events/respond_to_confirmation", {"accept": True})
    *_, finished = await main.receives(3)
    assert (finished["status"], finished["terminal_response"]) == ("finished", "after approval")


async def test_children_that_a_person_pauses_or_deletes(gateway, acp_gateway, openhands, tmp_path):
    async def pause_and_resume(main):
        steps = shell("echo ran >> runs.log"), wait_for(tmp_path / "never")
        runs = Path((await main.create("held", *steps))["checkout_path"], "runs.log")
        await until(runs.exists)
        await openhands.api("POST", f"/conversations/{main.child_id('held')}/interrupt")
        await main.receives(1)
        await main.resume("held", "go on", REPORT)
        assert gist(await main.receives(2)) == [("held", "RESULT"), ("held", "paused")]
        assert runs.read_text() == "ran\n"

    async def delete(main):
        created = await main.create("gone", wait_for(tmp_path / "never"))
        await openhands.reaches(created["child_id"], "running")
        await openhands.api("DELETE", f"/conversations/{created['child_id']}")
        assert gist(await main.receives(1)) == [("gone", "deleted")]

    native, acp, other = await gateway.main(), await acp_gateway.main(), await gateway.main()
    await asyncio.gather(pause_and_resume(native), pause_and_resume(acp), delete(other))


async def test_a_turn_that_ends_while_the_gateway_is_down_and_control_is_lost(openhands, tmp_path):
    with Gateway(tmp_path, openhands) as gateway:
        main = await gateway.main()
        created = await main.create("unseen", wait_for(tmp_path / "go"), reply("while you were out"))
        gateway.kill()
        (gateway.workspace / "control").rename(tmp_path / "lost")
        (tmp_path / "go").touch()
        await openhands.reaches(created["child_id"], "finished")
        gateway.start()
        [wake] = await main.receives(1)
        assert wake["terminal_response"] == "while you were out"
        await main.resume("unseen", "more", REPORT)
        assert (await main.receives(2))[1]["kind"] == "RESULT"


async def test_a_replica_serves_any_call_and_takes_over_from_a_dead_one(openhands, tmp_path):
    with Gateway(tmp_path / "a", openhands) as first, Gateway(tmp_path / "b", openhands, beside=first) as second:
        main = await first.main()
        request = main.request("shared", wait_for(tmp_path / "go"), fail(400))
        answers = await asyncio.gather(
            *(one.call(main.token, "create_child", **request) for one in (first, second) * 3)
        )
        assert sorted(answer["created"] for answer in answers) == [False] * 5 + [True]
        assert {answer["status"] for answer in answers} == {"started"}
        await main.create(
            "watched by the first",
            wait_for(tmp_path / "go"),
            fail(400),
            mission={"checkout": first.sample.checkout("b")},
        )
        first.kill()
        main.url = second.url
        (tmp_path / "go").touch()
        assert gist(await main.receives(2)) == [("shared", "error"), ("watched by the first", "error")]
        assert len(await openhands.messages(main.child_id("shared"))) == 1


async def test_eight_native_children_inside_tools_stall_nothing_and_count_against_the_limit(openhands, tmp_path):
    with Gateway(tmp_path, openhands, {"limits": {"maxChildrenPerMain": 8}}) as gateway:
        main = await gateway.main()
        work = f"touch {tmp_path}/inside-$$; until [ -e {tmp_path}/go ]; do sleep 0.2; printf .; done"
        await asyncio.gather(*(main.create(f"job-{number}", shell(work), REPORT) for number in range(8)))
        await until(lambda: len(list(tmp_path.glob("inside-*"))) == 8)
        with pytest.raises(Refused, match="TOO_MANY_CHILDREN"):
            await main.create("ninth", REPORT)
        await main.call("cancel_mission", task_key="job-0")
        await main.create("ninth", REPORT)
        assert gist(await main.receives(1)) == [("ninth", "RESULT")]
        (tmp_path / "go").touch()
        assert {message["kind"] for message in await main.receives(8)} == {"RESULT"}


async def test_watching_sends_no_request_while_nothing_happens(openhands, tmp_path):
    with Proxy(openhands.url) as proxy, Gateway(tmp_path, openhands, openhands_url=proxy.url) as gateway:
        main = await gateway.main()
        await main.create("waiting", wait_for(tmp_path / "go"), fail(400))
        assert await proxy.falls_silent(for_sec=4)
        assert "evex_watched_children 1.0" in (await gateway.as_host("GET", "/metrics")).text
        proxy.drop_all()
        (tmp_path / "go").touch()
        assert gist(await main.receives(1)) == [("waiting", "error")]


async def test_capabilities_outlive_their_first_expiry_on_conversations_that_froze_them(openhands, tmp_path):
    with Gateway(tmp_path, openhands, {"limits": {"childCapabilitySec": 600}}) as gateway:
        main = await gateway.main(openhands.native_agent(tools=[]), ttl_sec=600)
        await openhands.say(main.id, script(mcp("list_children")))
        await main.create("slow", wait_for(tmp_path / "go"), REPORT, reply("was refused"))
        await openhands.reaches(main.id, "finished")

        gateway.restart_with_clock_ahead(900)
        with pytest.raises(Refused, match="CAPABILITY_EXPIRED"):
            await main.call("list_children")
        (tmp_path / "go").touch()
        assert (await main.receives(1))[0]["terminal_response"] == "was refused"

        await gateway.as_host("POST", "/capabilities", {"main_id": main.id})
        resume = mcp("resume_mission", task_key="slow", message_key="again", context={"next": script(REPORT)})
        await openhands.say(main.id, script(resume))
        assert (await main.receives(2))[1]["kind"] == "RESULT"
