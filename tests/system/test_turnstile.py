import asyncio

import pytest

from evex.system.turnstile import Turnstile

pytestmark = pytest.mark.anyio


async def test_it_bounds_quick_work_and_is_not_held_up_by_slow_work(monkeypatch):
    inside, most = set(), []

    async def visit(turnstile, stay):
        async with turnstile.passage():
            inside.add(asyncio.current_task())
            most.append(len(inside))
            await stay()
            inside.remove(asyncio.current_task())

    patient = Turnstile(2, long_sec=600)
    await asyncio.gather(*(visit(patient, lambda: asyncio.sleep(0)) for _ in range(10)))
    assert max(most) == 2

    impatient, everyone = Turnstile(2, long_sec=0.05), asyncio.Barrier(10)
    await asyncio.gather(*(visit(impatient, everyone.wait) for _ in range(10)))
    # No place was given back twice. The clock stands still, so that nobody stays long on a busy machine.
    loop = asyncio.get_running_loop()
    now = loop.time()
    most.clear()
    with monkeypatch.context() as patch:
        patch.setattr(loop, "time", lambda: now)
        await asyncio.gather(*(visit(impatient, lambda: asyncio.sleep(0)) for _ in range(10)))
    assert max(most) == 2
