import asyncio
import json
import os

import pytest

from evex.core.sizes import json_bytes
from evex.sessions import news
from tests.rigs import until
from tests.rigs.local import running

pytestmark = pytest.mark.anyio


async def start(bridge, prompt, host=None):
    return (await bridge("delegate_task", agent="codex", prompt=prompt, wait_sec=0, host=host))["session_id"]


async def heard(bridge, host=None, **more):
    return [message["output"] for message in (await bridge("wait", host=host, **{"wait_sec": 0, **more}))["messages"]]


async def release(bridge, echo):
    echo.release.set()
    await until(lambda: not bridge.local.busy)


async def test_wait_blocks_until_news_and_says_it_once(bridge, echo):
    await bridge("delegate_task", agent="codex", prompt="answered in the call")
    session = await start(bridge, "hold")
    before = await bridge("wait", wait_sec=0.05)
    assert (before["messages"], before["pending"]) == ([], [session])
    waiting = asyncio.create_task(bridge("wait", wait_sec=200))
    await asyncio.sleep(0.05)
    echo.release.set()
    [message] = (await waiting)["messages"]
    assert (message["id"], message["kind"], message["output"]) == (session, "TURN_ENDED", "hold")
    assert await heard(bridge, wait_sec=200) == []
    assert await heard(bridge, after=before["cursor"]) == ["hold"]
    assert await heard(bridge, after=0, ids=[session]) == ["hold"]
    assert await bridge.refusal("wait", ids=["nope"]) == "ID_UNKNOWN"


async def test_a_waiting_caller_gets_the_progress_of_its_own_turns(bridge, echo, config):
    bridge.configure({**config, "limits": {"maxConcurrentTurns": 1}})
    other = bridge.connect()
    await start(bridge, "hold", other)
    await bridge("delegate_task", agent="claude", prompt="mine", wait_sec=0)
    await until(lambda: echo.jobs)
    bridge.progress.clear()
    waiting = asyncio.create_task(bridge("wait"))
    await asyncio.sleep(0.1)
    echo.release.set()
    await waiting
    assert bridge.progress == ["claude: started"]


async def test_two_hosts_never_take_each_others_results(bridge, echo):
    a, b = bridge.connect(), bridge.connect()
    of_a, of_b = await start(bridge, "a hold", a), await start(bridge, "b hold", b)
    assert (await bridge("wait", host=b, wait_sec=0))["pending"] == [of_b]
    await release(bridge, echo)
    assert await heard(bridge, b) == ["b hold"]
    assert await heard(bridge, b, ids=[of_a]) == ["a hold"]
    await bridge.local.news.goodbye(b)
    assert await heard(bridge, b, ids=[of_a]) == []
    assert await heard(bridge, bridge.connect()) == []
    assert await heard(bridge, a) == ["a hold"]


async def test_only_a_later_host_of_the_project_finds_what_one_left(bridge, echo, root):
    neighbour, first = bridge.connect(), bridge.connect()
    session = await start(bridge, "hold", first)
    first.connected = False
    second, stranger = bridge.connect(), bridge.connect(cwd=root / "elsewhere")
    assert (await bridge("wait", host=second, wait_sec=0))["pending"] == [session]
    await release(bridge, echo)
    assert [await heard(bridge, host) for host in (neighbour, stranger, second)] == [[], [], ["hold"]]
    await bridge.local.news.goodbye(second)
    second.connected = False
    assert await heard(bridge, bridge.connect()) == []
    assert await heard(bridge, bridge.connect(), ids=[session]) == ["hold"]


async def test_a_reply_that_was_given_up_on_or_dropped_comes_again(bridge, monkeypatch):
    await bridge("delegate_task", agent="codex", prompt="result")
    bridge.local.news.gave_up(bridge.host)
    assert await heard(bridge) == ["result"]
    bridge.host.connected = False
    monkeypatch.setattr(news, "SETTLE_SEC", 0)
    again = bridge.connect(connection_id=bridge.host.connection_id)
    assert await heard(bridge, again) == ["result"]

    async def all_read():
        return not await bridge.local.database.read(
            lambda db: db.execute("SELECT 1 FROM events WHERE unread").fetchall()
        )

    await until(all_read)
    again.connected = False
    assert await heard(bridge, bridge.connect()) == []


async def test_a_host_that_has_not_reconnected_yet_keeps_its_results(config, echo):
    async with running(config, {"codex": echo}) as bridge:
        living = bridge.connect(pid=os.getpid())
        await start(bridge, "hold", living)
    async with running(config) as bridge:
        assert await heard(bridge) == []
        [message] = (await bridge("wait", host=bridge.connect(connection_id=living.connection_id)))["messages"]
        assert message["status"] == "interrupted"


async def test_a_watcher_of_the_project_is_woken_once_and_takes_nothing(bridge, echo):
    watcher = bridge.connect(whole_project=True)
    watching = asyncio.create_task(heard(bridge, watcher, wait_sec=200))
    await start(bridge, "hold")
    echo.release.set()
    assert await watching == ["hold"]
    await bridge.local.news.goodbye(watcher)
    assert await heard(bridge, bridge.connect(whole_project=True)) == []
    assert await heard(bridge) == ["hold"]


async def test_any_subject_can_have_news_and_none_of_it_is_cut(bridge):
    local = bridge.local
    project, data = await local.news.project(bridge.host), {"summary": '"한\n' * 20_000}

    async def children(project):
        return {f"child-{number:036}" for number in range(1000)}

    def append(db):
        return local.events.append(db, project=project, subject="child", kind="RESULT", data=data, key="k")

    local.news.sources.append(children)
    assert [await local.database.write(append) for _ in range(2)] == [True, False]
    await local.news.follow(bridge.host, "child")
    assert (await bridge("wait", host=bridge.connect(), wait_sec=0))["messages"] == []
    replies = [await bridge("wait")]
    while replies[-1].get("more"):
        replies.append(await bridge("wait"))
    assert max(map(json_bytes, replies)) < 40_000
    assert replies[0]["pending_count"] == 1000
    assert json.loads("".join(message["json"] for reply in replies for message in reply["messages"])) == data
