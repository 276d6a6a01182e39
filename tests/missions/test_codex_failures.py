"""The Codex ACP agent ends a turn normally when its model fails."""

import pytest

from evex.demo.script import fail, reply, shell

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
