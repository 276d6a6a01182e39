"""A message reaches its Main once, whatever the Main is doing, and disturbs nothing."""

import asyncio
import json
import subprocess

import pytest

from evex.demo.script import mcp, reply, script, shell, wait_for
from tests.rigs import until
from tests.rigs.gateway import Gateway

pytestmark = [pytest.mark.anyio, pytest.mark.real]

REPORT = mcp("send_to_parent", message_key="done", summary="done")


def long_tool(folder):
    """Runs until `folder/go` exists. OpenHands would end a command that printed nothing for 30 s."""
    return shell(f"touch {folder}/inside; until [ -e {folder}/go ]; do sleep 0.2; printf .; done")


async def nothing_waits(gateway, main):
    outboxes = [gateway.workspace / "control/outbox" / main.child_id(key) for key in await main.statuses()]
    await until(lambda: not any(outbox.exists() for outbox in outboxes))


def has_read(openhands, text):
    return any(text in json.dumps(request.body) for request in reversed(openhands.model.requests))


@pytest.mark.parametrize("kind", ["native", "acp"])
async def test_a_real_main_creates_a_child_and_is_started_by_its_result(gateway, openhands, tmp_path, kind):
    main = await gateway.main(openhands.acp_agent() if kind == "acp" else openhands.native_agent(tools=[]))
    answer = mcp("send_to_parent", message_key="done", summary=f"answer for {main.id}")
    await openhands.say(main.id, script(mcp("create_child", **main.request("job", wait_for(tmp_path / "go"), answer))))
    await main.reaches("job", "running")
    await openhands.reaches(main.id, "finished")
    (tmp_path / "go").touch()
    await until(lambda: has_read(openhands, f'answer for {main.id}\\",\\"branch'))


async def test_a_pending_action_is_not_approved_and_a_paused_main_stays_paused(gateway, openhands, tmp_path):
    asking = await gateway.main(openhands.native_agent(), confirmation_policy={"kind": "AlwaysConfirm"})
    await openhands.say(asking.id, script(shell(f"touch {tmp_path}/approved")))
    await openhands.reaches(asking.id, "waiting_for_confirmation")
    paused = await gateway.main()
    await openhands.api("POST", f"/conversations/{paused.id}/pause")

    for main, status in ((asking, "waiting_for_confirmation"), (paused, "paused")):
        await main.create("job", REPORT)
        await main.receives(1)
        await nothing_waits(gateway, main)
        assert await openhands.status(main.id) == status
    assert not (tmp_path / "approved").exists()


async def test_the_turn_of_an_acp_main_is_not_canceled(gateway, openhands, tmp_path):
    main = await gateway.main(openhands.acp_agent())
    await openhands.say(main.id, script(wait_for(tmp_path / "go"), shell(f"echo once >> {tmp_path}/runs")))
    await openhands.reaches(main.id, "running")
    await main.create("job", mcp("send_to_parent", message_key="done", summary=f"news for {main.id}"))
    await main.receives(1)
    await nothing_waits(gateway, main)
    (tmp_path / "go").touch()
    await until(lambda: has_read(openhands, f'news for {main.id}\\",\\"branch'))
    assert await openhands.events(main.id, "kind=InterruptEvent") == []
    assert (tmp_path / "runs").read_text() == "once\n"


async def test_twenty_children_end_while_their_main_is_in_a_tool(openhands, tmp_path):
    with Gateway(tmp_path, openhands, {"openhands": {"agent": openhands.native_agent(tools=[])}}) as gateway:
        main, bystander = await gateway.main(openhands.native_agent()), await gateway.main()
        await openhands.say(main.id, script(long_tool(tmp_path)))
        await until((tmp_path / "inside").exists)
        keys = [f"job-{number}" for number in range(20)]
        # All use one message key. Half say nothing, and those that report end with the answer that they were given.
        await asyncio.gather(*(main.create(key, *[REPORT] * (number % 2)) for number, key in enumerate(keys)))
        for key in keys:
            await main.reaches(key, "finished")
        answer = await openhands.api("GET", f"/conversations/{main.child_id('job-1')}/agent_final_response")
        assert '"status":"queued"' in answer["response"]

        await bystander.create("other", REPORT)
        await bystander.receives(1)
        assert await main.messages() == []

        gateway.kill()  # its post to the Main is still blocked inside OpenHands, and will land
        gateway.start()
        (tmp_path / "go").touch()
        await main.receives(20)
        await until(lambda: not gateway.waiting())
        messages = await main.messages()
    assert sorted(message["task_key"] for message in messages) == sorted(keys)
    assert [message["kind"] for message in messages].count("RESULT") == 10


async def test_a_post_whose_answer_is_lost_is_not_sent_again(gateway, openhands, proxy, tmp_path):
    main = await gateway.main(openhands.native_agent())
    await openhands.say(main.id, script(long_tool(tmp_path)))
    await until((tmp_path / "inside").exists)
    post = f"POST /api/conversations/{main.id}/events"
    proxy.cut_after = post.__eq__
    try:
        await main.create("job", REPORT)
        await until(lambda: f"PATCH /api/conversations/{main.id}" in proxy.requests)
    finally:
        proxy.cut_after = None
        (tmp_path / "go").touch()
    await nothing_waits(gateway, main)
    assert len(await main.messages()) == proxy.requests.count(post) == 1


async def test_repeated_hooks_give_no_second_wake_even_a_thousand_events_later(gateway, openhands, proxy):
    main = await gateway.main()
    request = main.request("quiet", reply("all done"))
    child_id = (await main.call("create_child", **request))["child_id"]
    await main.receives(1)
    await nothing_waits(gateway, main)
    filler = {"content": [{"type": "text", "text": "filler"}], "run": False}
    for _ in range(1000):
        await openhands.api("POST", f"/conversations/{main.id}/events", filler)
    conversation = await openhands.conversation(child_id)
    del conversation["tags"]["evexsettled"]  # as if the gateway had died just after the wake
    await openhands.api("PATCH", f"/conversations/{child_id}", {"tags": conversation["tags"]})

    hook = conversation["hook_config"]["stop"][0]["hooks"][0]["command"]
    for _ in range(3):
        subprocess.run(["sh", "-c", hook], check=True)

    async def settled_again():
        return "evexsettled" in (await openhands.conversation(child_id))["tags"]

    await until(settled_again)
    await nothing_waits(gateway, main)
    assert (await main.call("create_child", **request))["created"] is False
    assert len(await main.messages()) == 1
    assert [message["kind"] for message in await openhands.messages(child_id)] == ["MISSION"]


async def test_sigterm_lets_a_call_finish_and_the_log_follows_each_message(openhands, tmp_path):
    slow_start = {"user_message_suffix": script(wait_for(tmp_path / "go"), reply("a private answer"))}
    config = {"openhands": {"agent": openhands.native_agent(tools=[], agent_context=slow_start)}}
    with Gateway(tmp_path, openhands, config) as gateway:
        main = await gateway.main()
        creating = asyncio.create_task(main.create("job"))
        await until(lambda: openhands.conversation(main.child_id("job")))
        await openhands.reaches(main.child_id("job"), "running")
        gateway.process.terminate()
        await until(lambda: '"signal"' in gateway.log.read_text())
        (tmp_path / "go").touch()
        assert (await creating)["status"] == "started"
        assert await asyncio.to_thread(gateway.process.wait) == 0
        gateway.start()
        [wake] = await main.receives(1)
        await until(lambda: not gateway.waiting())
    lines = [json.loads(line) for line in gateway.log.read_text().splitlines()]
    trail = [line["event"] for line in lines if line.get("message_id") == wake["message_id"]]
    assert trail[:2] == ["message accepted", "message delivered"]
    assert "a private answer" not in gateway.log.read_text()
