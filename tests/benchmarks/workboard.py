"""How close the scheduler comes to the ideal schedule: `python -m tests.benchmarks.workboard`.

Sessions, SQLite and git are real. The agents are stand-ins whose turns take a fixed time, so the ideal is known.
"""

import asyncio
import json
import math
import tempfile
import time
from pathlib import Path

import uvloop

from tests.rigs.boards import Boards, item, writer
from tests.rigs.repos import make_repository


async def measure(*, items=16, max_parallel=8, turn_sec=1.0, writing=False):
    async def act(turn):
        if turn.job.sandbox == "workspace-write":
            (turn.job.cwd / turn.key).touch()
        await asyncio.sleep(turn_sec)

    with tempfile.TemporaryDirectory() as folder:
        async with Boards(Path(folder).resolve(), limits={"maxConcurrentTurns": max_parallel}).running() as rig:
            make_repository(rig.project)
            rig.act = act
            await rig.create(*((writer if writing else item)(f"i{n}") for n in range(items)), max_parallel=max_parallel)
            start = time.perf_counter()
            board = await rig.run(wait_sec=240)
            seconds = time.perf_counter() - start
    assert board["item_counts"] == {"accepted": items}, board
    ideal = max(math.ceil(2 * items / max_parallel), 2) * turn_sec  # a run and a review for each item
    return {
        "writing": writing,
        "turn_sec": turn_sec,
        "ideal_sec": ideal,
        "sec": round(seconds, 2),
        "ratio": round(seconds / ideal, 3),
    }


if __name__ == "__main__":
    for case in ({}, {"writing": True}, {"writing": True, "turn_sec": 5.0}):
        print(json.dumps(uvloop.run(measure(**case))))
