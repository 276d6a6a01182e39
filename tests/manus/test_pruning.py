import time

import pytest

from evex.service.history import prune_history

pytestmark = pytest.mark.anyio


async def test_a_task_that_waits_and_the_record_of_spending_outlast_pruning(desk, manus):
    finished = await desk.delegate()
    manus.work = lambda task, text: task.wait_for("videoGenerate")
    waiting = await desk.delegate("a video")
    approvals, committed = await desk("list_approvals"), await desk.committed()
    await desk.local.news.goodbye(desk.host)

    await prune_history(desk.local.database, time.time() + 1)

    assert await desk.refusal("get_session", session_id=finished["session_id"]) == "SESSION_NOT_FOUND"
    query = "SELECT session_id FROM manus_calls UNION SELECT subject FROM events"
    assert await desk.local.database.read(lambda db: [id for (id,) in db.execute(query)]) == [waiting["session_id"]]
    assert (await desk("list_approvals"), await desk.committed()) == (approvals, committed)
    assert committed
