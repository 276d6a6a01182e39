"""A cancel or a time limit ends all that a Child on OpenHands has started, and nothing else."""

import asyncio
import shutil
from contextlib import suppress
from pathlib import Path

import psutil
import pytest

from evex.demo.script import shell, wait_for
from tests.rigs import until
from tests.rigs.bridge import is_gone
from tests.rigs.gateway import Gateway
from tests.rigs.openhands import running_openhands
from tests.rigs.proxy import Proxy

pytestmark = [pytest.mark.anyio, pytest.mark.real]

LIMIT_SEC = 8


class Sleepers:
    """Commands that leave their process id in a file."""

    def __init__(self, folder):
        self.folder, self.seen = folder, []

    def command(self, name):
        return f"sh -c 'trap \"\" INT HUP TERM; echo $$ > {self.folder}/{name}.pid; exec sleep 600'"

    async def process(self, name):
        file = self.folder / f"{name}.pid"
        self.seen.append(psutil.Process(int(await until(lambda: file.exists() and file.read_text()))))
        return self.seen[-1]


@pytest.fixture
def sleepers(tmp_path):
    yield (rig := Sleepers(tmp_path))
    for process in rig.seen:
        with suppress(psutil.NoSuchProcess):
            process.kill()


async def assert_cancel_ends_only_its_own(main, sleepers):
    away = f"(cd /; setsid nohup {sleepers.command('daemon')} >/dev/null 2>&1 </dev/null &)"
    work = f"{away}; (env -i {sleepers.command('bare')} &); {sleepers.command('command')}; touch late"
    checkout = Path((await main.create("job", shell(work), wait_for(sleepers.folder / "never")))["checkout_path"])
    own = [await sleepers.process(name) for name in ("daemon", "bare", "command")]
    await main.create("sibling", shell(f"cd {checkout}; {sleepers.command('sibling')}"), wait_for(checkout / "never"))
    check = {"command": sleepers.command("check"), "cwd": str(checkout), "timeout": 600}
    await main.gateway.openhands.api("POST", "/bash/start_bash_command", check)
    others = [await sleepers.process(name) for name in ("sibling", "check")]

    await main.call("cancel_mission", task_key="job")
    await main.reaches("job", "canceled")
    await until(lambda: not main.gateway.waiting())
    assert [is_gone(process) for process in own + others] == [True, True, True, False, False]

    await main.resume("job", "again", shell("echo $((6 * 7)) works"))
    [wake] = await main.receives(1)
    assert "42 works" in wake["terminal_response"]
    assert not (checkout / "late").exists()
    await main.call("cancel_mission", task_key="sibling")


async def test_a_cancel_ends_what_a_native_agent_started(gateway, sleepers):
    await assert_cancel_ends_only_its_own(await gateway.main(), sleepers)


async def test_a_cancel_ends_what_codex_started(acp_gateway, sleepers):
    await assert_cancel_ends_only_its_own(await acp_gateway.main(), sleepers)


@pytest.mark.skipif(not shutil.which("tmux"), reason="needs tmux")
async def test_a_cancel_ends_what_the_agent_of_a_profile_started_in_tmux(sleepers, tmp_path):
    with running_openhands(tmp_path / "openhands") as openhands:
        await openhands.api("POST", "/profiles/scripted", {"llm": openhands.native_agent()["llm"]})
        await openhands.api("POST", "/agent-profiles/native", {"llm_profile_ref": "scripted"})
        with Gateway(tmp_path, openhands, {"openhands": {"agentProfile": "native"}}) as gateway:
            main = await gateway.main()
            try:
                await assert_cancel_ends_only_its_own(main, sleepers)
            finally:
                for key in await main.statuses():  # tmux would outlive the server
                    await openhands.api("DELETE", f"/conversations/{main.child_id(key)}")


async def test_a_cancel_ends_the_command_of_a_terminal_that_has_no_mark(openhands, sleepers, tmp_path):
    """As that of a profile has none, on a server without tmux."""
    with Proxy(openhands.url) as proxy, Gateway(tmp_path, openhands, openhands_url=proxy.url) as gateway:
        proxy.rewrite = lambda data: data.replace(b'{"EVEX_CHILD_MARK"', b'{"SOME_OTHER_NAME"')
        main = await gateway.main()
        await main.create("job", shell(sleepers.command("command")))
        process = await sleepers.process("command")
        assert "EVEX_CHILD_MARK" not in process.environ()
        await main.call("cancel_mission", task_key="job")
        await until(lambda: is_gone(process), 20)


def limited(agent):
    return {"openhands": {"agent": agent}, "limits": {"childTurnSec": LIMIT_SEC}}


@pytest.mark.parametrize("kind", ["native", "acp"])
async def test_a_turn_times_out_once_across_a_restart_and_a_resume_has_a_fresh_limit(
    openhands, sleepers, tmp_path, kind
):
    config = limited(openhands.acp_agent() if kind == "acp" else openhands.native_agent())
    with (
        Gateway(tmp_path / "a", openhands, config) as first,
        Gateway(tmp_path / "b", openhands, config, beside=first) as second,
    ):
        main = await first.main()
        await main.create(
            "long", shell(f"echo ran >> runs.txt; {sleepers.command('command')}"), wait_for(tmp_path / "no")
        )
        process = await sleepers.process("command")
        first.kill()
        first.start()
        [wake] = await main.receives(1)
        assert (wake["status"], wake["error"].partition(":")[0]) == ("error", "TURN_TIMED_OUT")
        assert (is_gone(process), wake["evidence"]["changed_files"]) == (True, ["runs.txt"])
        await main.reaches("long", "error")

        await main.resume("long", "more", shell("sleep 2; cat runs.txt"))
        _, wake = await main.receives(2)
        assert (wake["status"], wake["terminal_response"].count("ran\n")) == ("finished", 1)
        await main.reaches("long", "finished")
        assert len(await main.messages()) == 2
        assert "Traceback" not in first.log.read_text() + second.log.read_text()


async def test_time_in_a_pause_does_not_count_and_the_limit_needs_no_polling(tmp_path):
    # Far from our own zone, since the times in its log name none.
    with (
        running_openhands(tmp_path / "openhands", TZ="AAA+9") as openhands,
        Proxy(openhands.url) as proxy,
        Gateway(tmp_path, openhands, limited(openhands.native_agent(tools=[])), openhands_url=proxy.url) as gateway,
    ):
        main = await gateway.main()
        child = (await main.create("held", wait_for(tmp_path / "never")))["child_id"]
        await openhands.reaches(child, "running")
        await openhands.api("POST", f"/conversations/{child}/interrupt")
        await main.create("clock", wait_for(tmp_path / "never"))
        paused, timed_out = await main.receives(2)
        assert (paused["status"], timed_out["task_key"]) == ("paused", "clock")
        assert await main.statuses() == {"held": "paused", "clock": "error"}

        await openhands.api("POST", f"/conversations/{child}/run")
        began = asyncio.get_running_loop().time()
        assert await proxy.falls_silent(for_sec=2, tries=3)
        *_, wake = await main.receives(3)
        assert (wake["task_key"], wake["error"].partition(":")[0]) == ("held", "TURN_TIMED_OUT")
        assert asyncio.get_running_loop().time() - began > LIMIT_SEC - 1
