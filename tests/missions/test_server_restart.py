"""A server that is at its limit of runs crashes. It takes long to start, so the tests share one crash."""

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


@pytest.fixture(scope="module")
async def crash(tmp_path_factory):
    folder, seen = tmp_path_factory.mktemp("crash"), SimpleNamespace(cut={})
    with running_openhands(folder / "openhands", OH_MAX_CONCURRENT_RUNS="3") as openhands, ExitStack() as stack:
        native, acp, impatient = (
            stack.enter_context(Gateway(folder / name, openhands, config))
            for name, config in {
                "native": {},
                "acp": {"openhands": {"agent": openhands.acp_agent()}},
                "impatient": {"limits": {"childStartSec": 2}},
            }.items()
        )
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
