"""A person may delete a Child's conversation at any moment. Its Main hears of it once, and then all is quiet."""

import asyncio
import random

import pytest

from evex.demo.script import shell, wait_for
from tests.rigs import until
from tests.rigs.gateway import Gateway
from tests.rigs.proxy import Proxy

pytestmark = [pytest.mark.anyio, pytest.mark.real]


async def delete(main, task_key):
    await main.gateway.openhands.api("DELETE", f"/conversations/{main.child_id(task_key)}")


async def statuses_heard(main, count):
    return sorted((wake["task_key"], wake["status"]) for wake in await main.receives(count, timeout=60))


async def test_children_that_are_deleted_just_after_they_start(openhands, tmp_path):
    with Proxy(openhands.url) as proxy, Gateway(tmp_path, openhands, openhands_url=proxy.url) as gateway:
        main, dice, keys = await gateway.main(), random.Random(1), [f"job-{number:02}" for number in range(12)]

        async def start_and_delete(key, delay_sec):
            await main.create(key, dice.choice([wait_for(tmp_path / "never"), shell("sleep 600")]))
            await asyncio.sleep(delay_sec)
            await delete(main, key)

        for first in range(0, len(keys), 4):
            await asyncio.gather(*(start_and_delete(key, dice.random() ** 4) for key in keys[first : first + 4]))
        assert await statuses_heard(main, len(keys)) == [(key, "deleted") for key in keys]
        assert await gateway.watched() == 0
        assert await proxy.falls_silent(for_sec=3)
        assert len(await main.messages()) == len(keys)


async def test_a_child_that_is_deleted_while_it_is_paused(openhands, tmp_path):
    with Gateway(tmp_path, openhands) as gateway:
        main = await gateway.main()
        created = await main.create("held", wait_for(tmp_path / "never"))
        await openhands.reaches(created["child_id"], "running")
        await openhands.api("POST", f"/conversations/{created['child_id']}/interrupt")
        await main.receives(1)
        await until(lambda: not gateway.waiting())
        await openhands.reaches(main.id, "finished")
        await delete(main, "held")
        assert await statuses_heard(main, 2) == [("held", "deleted"), ("held", "paused")]
        assert await gateway.watched() == 0


async def test_a_child_that_is_deleted_while_no_gateway_runs(openhands, tmp_path):
    with Proxy(openhands.url) as proxy, Gateway(tmp_path, openhands, openhands_url=proxy.url) as gateway:
        main = await gateway.main()
        await main.create("unseen", wait_for(tmp_path / "never"))
        gateway.kill()
        await delete(main, "unseen")
        gateway.start()
        assert await statuses_heard(main, 1) == [("unseen", "deleted")]
        assert await proxy.falls_silent(for_sec=2)
