"""The Codex ACP agent ends a turn normally when its model fails."""

import pytest

from evex.demo.script import fail, mcp, reply, shell, wait_for
from tests.rigs import until

pytestmark = [pytest.mark.anyio, pytest.mark.real]


async def test_a_failure_of_the_model_is_an_error_and_an_answer_that_reads_the_same_is_not(acp_gateway):
    main = await acp_gateway.main()
    await main.create("frail", shell("true"), fail(400))
    [wake] = await main.receives(1)
    assert wake["status"] == "error"
    assert "scripted failure 400" in wake["error"]
    await main.reaches("frail", "error")

    await main.resume("frail", "quote it", reply(f"{wake['error']}\n\n"))
    _, quoted = await main.receives(2)
    assert (quoted["status"], quoted["terminal_response"]) == ("finished", f"{wake['error']}\n\n")
    await main.reaches("frail", "finished")


async def test_a_deputy_that_has_failed_so_is_not_started_by_its_childs_result(acp_gateway, openhands, tmp_path):
    main = await acp_gateway.main()
    part = main.request("part", wait_for(tmp_path / "go"), mcp("send_to_parent", message_key="done", summary="done"))
    await main.create(
        "lead", mcp("create_child", **part), fail(400), role="deputy", mission={"allowed_mutations": ["edit"]}
    )
    await main.receives(1)

    async def holds_the_result():
        return "RESULT" in [message["kind"] for message in await openhands.messages(main.child_id("lead"))]

    (tmp_path / "go").touch()
    await until(holds_the_result)
    await main.resume("lead", "go on", reply("resumed"))

    async def last_wake():
        return (await main.messages())[-1]["terminal_response"] == "resumed"

    await until(last_wake)
    assert [wake["status"] for wake in await main.messages()] == ["error", "finished"]
