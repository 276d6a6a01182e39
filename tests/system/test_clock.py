"""A machine that sleeps, on a platform where the event loop's clock runs on meanwhile."""

import asyncio
import os

import pytest

from evex.system import process
from tests.rigs import until
from tests.rigs.local import Echo, processes_in, running


class Laptop(asyncio.SelectorEventLoop):
    slept = 0

    def time(self):
        return super().time() + self.slept

    async def sleep_for_a_night(self):
        self.slept += 8 * 3600
        await asyncio.sleep(0.001)  # behind every timer that the night made due


@pytest.fixture
def runner():
    with asyncio.Runner(loop_factory=Laptop) as runner:
        yield runner


@pytest.mark.parametrize(("timeout_sec", "times_out"), [(60, False), (2.5, True)])
def test_a_program_gets_its_time_awake_and_no_more(runner, tmp_path, timeout_sec, times_out):
    async def scenario():
        argv = ["sh", "-c", "until test -e go; do sleep 0.05; done"]
        program = asyncio.create_task(
            process.run(argv, env={"PATH": os.defpath}, cwd=tmp_path, timeout_sec=timeout_sec)
        )
        await until(lambda: processes_in(tmp_path))
        await runner.get_loop().sleep_for_a_night()
        if not times_out:
            (tmp_path / "go").touch()
        return await program

    assert runner.run(scenario()).timed_out == times_out


def test_a_turn_outlasts_the_night(runner, tmp_path):
    async def scenario():
        config = {"allowedRoots": [str(tmp_path / "root")], "stateDir": str(tmp_path / "state")}
        (tmp_path / "root").mkdir()
        async with running(config, {"codex": (echo := Echo())}) as bridge:
            await bridge("delegate_task", agent="codex", prompt="hold", timeout_sec=60, wait_sec=0)
            await until(lambda: echo.jobs)
            await runner.get_loop().sleep_for_a_night()
            echo.release.set()
            return (await bridge("wait"))["messages"]

    assert [message["status"] for message in runner.run(scenario())] == ["completed"]
