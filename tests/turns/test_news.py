import asyncio
import json
import os
from contextlib import contextmanager

import pytest

from evex.core.sizes import json_bytes
from evex.inbox import hosts as news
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


async def blocked_wait(bridge, **arguments):
    """Start a call of `wait`, and return it once it has looked for news and found none."""
    looking = asyncio.Event()

    async def source(project):
        looking.set()
        return set()

    bridge.local.inbox.sources.append(source)
    waiting = asyncio.create_task(bridge("wait", **arguments))
    await looking.wait()
    await bridge.local.database.read(lambda db: None)  # it comes after the look
    assert not waiting.done()
    return waiting


async def test_wait_blocks_until_news_and_says_it_once(bridge, echo):
    await bridge("delegate_task", agent="codex", prompt="answered in the call")
    session = await start(bridge, "hold")
    before = await bridge("wait", wait_sec=0.05)
    assert (before["messages"], before["pending"]) == ([], [session])
    waiting = await blocked_wait(bridge, wait_sec=200)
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
    waiting = await blocked_wait(bridge)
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
    await bridge.local.inbox.goodbye(b)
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
    await bridge.local.inbox.goodbye(second)
    second.connected = False
    assert await heard(bridge, bridge.connect()) == []
    assert await heard(bridge, bridge.connect(), ids=[session]) == ["hold"]


@contextmanager
def packing(parcel):
    token = news.current_parcel.set(parcel)
    yield parcel
    news.current_parcel.reset(token)


@pytest.mark.parametrize("received", [False, True])
async def test_an_answer_that_is_taken_back_comes_again_and_no_other_does(bridge, received):
    await bridge("delegate_task", agent="codex", prompt="kept")
    with packing(news.Parcel()) as parcel:
        session = (await bridge("delegate_task", agent="codex", prompt="result"))["session_id"]
    if received:
        await bridge.local.inbox.received(bridge.host, parcel)
    assert await heard(bridge, ids=[session]) == []
    await bridge.local.inbox.take_back(bridge.host, parcel)
    with packing(parcel):  # a call that goes on for a moment after it was cancelled
        assert await heard(bridge) == ["result"]
    assert await heard(bridge, ids=[session]) == ["result"]
    assert await heard(bridge) == []


async def test_a_receipt_for_another_database_marks_nothing(bridge):
    with packing(news.Parcel()) as parcel:
        await bridge("delegate_task", agent="codex", prompt="result")
    await bridge.local.inbox.received(bridge.host, news.Parcel(dict.fromkeys(parcel.events, "another session")))
    bridge.local.inbox.left(bridge.host)
    assert await heard(bridge, bridge.connect()) == ["result"]


async def test_a_host_that_has_not_reconnected_yet_keeps_its_results(config, echo):
    async with running(config, {"codex": echo}) as bridge:
        living = bridge.connect(pid=os.getpid())
        await start(bridge, "hold", living)
        await until(lambda: echo.jobs)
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
    await bridge.local.inbox.goodbye(watcher)
    assert await heard(bridge, bridge.connect(whole_project=True)) == []
    assert await heard(bridge) == ["hold"]


async def test_any_subject_can_have_news_and_none_of_it_is_cut(bridge):
    local = bridge.local
    project, data = await local.inbox.project(bridge.host), {"summary": '"한\n' * 20_000}

    async def children(project):
        return {f"child-{number:036}" for number in range(1000)}

    def append(db):
        return local.events.append(db, project=project, subject="child", kind="RESULT", data=data, key="k")

    local.inbox.sources.append(children)
    assert [await local.database.write(append) for _ in range(2)] == [True, False]
    await local.inbox.follow(bridge.host, "child")
    assert (await bridge("wait", host=bridge.connect(), wait_sec=0))["messages"] == []
    replies = [await bridge("wait")]
    while replies[-1].get("more"):
        replies.append(await bridge("wait"))
    assert max(map(json_bytes, replies)) < 40_000
    assert replies[0]["pending_count"] == 1000
    assert json.loads("".join(message["json"] for reply in replies for message in reply["messages"])) == data
