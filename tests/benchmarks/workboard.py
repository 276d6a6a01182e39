"""How close the scheduler comes to the ideal schedule.

Sessions, SQLite and git are real. The agents are stand-ins whose turns take a fixed time, so the ideal is known.
"""

import asyncio
import math
import time

from tests.benchmarks.figures import Figure
from tests.rigs.boards import Boards, item, writer
from tests.rigs.repos import make_repository


async def measure(folder, *, turn_sec, writing, items=16, max_parallel=8):
    async def act(turn):
        if turn.job.sandbox == "workspace-write":
            (turn.job.cwd / turn.key).touch()
        await asyncio.sleep(turn_sec)

    async with Boards(folder, limits={"maxConcurrentTurns": max_parallel}).running() as rig:
        make_repository(rig.project)
        rig.act = act
        await rig.create(*((writer if writing else item)(f"i{n}") for n in range(items)), max_parallel=max_parallel)
        start = time.perf_counter()
        board = await rig.run(wait_sec=240)
        seconds = time.perf_counter() - start
    assert board["item_counts"] == {"accepted": items}, board
    ideal = max(math.ceil(2 * items / max_parallel), 2) * turn_sec  # a run and a review for each item
    return seconds, ideal


async def workboards(folder):
    for writing, turn_sec in ((False, 1), (True, 1), (True, 5)):
        place = folder / f"{writing}-{turn_sec}"
        place.mkdir()
        seconds, ideal = await measure(place, turn_sec=turn_sec, writing=writing)
        case = f"16 {'writing' if writing else 'read-only'} items, 8 at once, {turn_sec} s a turn"
        yield Figure(f"Workboard: {case}", "s", seconds, ideal, 1.25)
