"""What becomes of a Child that is queued, slow, canceled, deleted or cannot be heard."""

import asyncio
import shutil
from pathlib import Path

import pytest

from evex.core.errors import EvexError, RequestFailed, Unavailable
from evex.missions import service
from tests.rigs.missions import soon

pytestmark = pytest.mark.anyio


@pytest.fixture
def slow_checkouts(world, monkeypatch):
    """Each waits for the event that this gives. `begun` counts them."""
    monkeypatch.setattr(service, "MAIN_PATIENCE_SEC", 0.05)
    prepare, release = type(world.service.worktrees).prepare, asyncio.Event()
    release.begun = []

    async def slow(self, name, **options):
        release.begun.append(name)
        await release.wait()
        return await prepare(self, name, **options)

    monkeypatch.setattr(type(world.service.worktrees), "prepare", slow)
    return release


async def test_a_call_does_not_wait_out_a_checkout_and_checkouts_do_not_wait_for_each_other(world, slow_checkouts):
    good = await world.host.create("good")
    bad = await world.host.create("bad", checkout={"head_sha": "0" * 40})
    assert (good["status"], bad["status"]) == ("queued", "queued")
    await soon(lambda: len(slow_checkouts.begun) == 2)
    assert await world.host.statuses() == {"good": "queued", "bad": "queued"}
    assert (await world.host.resume("good"))["status"] == "queued"

    slow_checkouts.set()
    turn = await world.turn(good)
    assert turn.messages[0]["mission"]["checkout"]["head_sha"]
    [wake] = await world.host.news()
    assert (wake["task_key"], wake["status"], wake["error"][:14]) == ("bad", "failed_to_start", "COMMIT_MISSING")
    turn.end()
    await world.quiet()
    assert (await world.turn(good)).messages[0]["kind"] == "RESUME_MISSION"


async def test_a_checkout_that_a_restart_cut_off_is_taken_up(world, slow_checkouts, monkeypatch):
    monkeypatch.setattr(service, "_DRAIN_SEC", 0)
    created = await world.host.create("job")
    await world.stop()
    slow_checkouts.set()
    await world.start()
    await world.turn(created)


async def test_a_child_that_was_canceled_while_queued_never_runs_unless_it_is_resumed(world, slow_checkouts):
    created = await world.host.create("job", "writer")
    assert (await world.host.cancel("job"))["status"] == "canceling"
    slow_checkouts.set()
    await world.quiet()
    world.jump(days=30)
    await world.stop()
    world.service.tokens.tidy()
    await world.restart()
    assert (world.turns, await world.host.statuses(), await world.host.news()) == ([], {"job": "canceled"}, [])

    world.jump(days=-30)
    await world.host.resume("job")
    assert (await world.turn(created)).messages[0]["kind"] == "MISSION"


async def test_the_cancel_of_a_child_that_could_not_start_does_not_reach_the_next_try(world, slow_checkouts):
    await world.host.create("job", checkout={"head_sha": "0" * 40})
    await soon(lambda: slow_checkouts.begun)
    await world.host.cancel("job")
    slow_checkouts.set()
    await world.quiet()
    await world.turn(await world.host.create("job"))


async def test_a_cancel_that_a_crash_cut_off_is_carried_out(world):
    turn = await world.turn(await world.host.create("job", agent="openhands"))
    await world.quiet()
    [sighting] = await world.service.missions.statuses.of_all()
    await world.service.tokens.cancel(sighting.child)
    assert await world.host.statuses() == {"job": "canceling"}
    await world.restart()
    assert (turn.ending.cancelled(), await world.host.statuses()) == (True, {"job": "canceled"})


async def test_a_child_without_a_slot_is_queued_however_long_the_queue(world):
    world.configure(limits={"maxConcurrentTurns": 1, "maxQueuedTurns": 1})
    created = [await world.host.create(key) for key in "abc"]
    assert [each["status"] for each in created] == ["started", "queued", "queued"]
    assert await world.host.statuses() == {"a": "running", "b": "queued", "c": "queued"}
    for each in created:
        (await world.turn(each)).end()
    assert len(await world.host.news()) == 3


async def test_turns_that_had_not_begun_outlast_a_restart(world):
    world.configure(limits={"maxConcurrentTurns": 1})
    await world.turn(await world.host.create("running"))
    waiting = await world.host.create("waiting")
    await world.host.call("delegate_task", agent="codex", prompt="Hello", wait_sec=0)
    await world.restart()

    assert [(wake["task_key"], wake["status"]) for wake in await world.host.news()] == [("running", "error")]
    for _ in range(2):
        [turn] = world.running()
        if turn.child_id == waiting["child_id"]:
            await turn.report()
        turn.end(turn.prompt)
        await world.quiet()
    news = {message["kind"]: message for message in await world.host.news()}
    assert (news.keys(), news["TURN_ENDED"]["output"], len(world.turns)) == ({"RESULT", "TURN_ENDED"}, "Hello", 3)


@pytest.mark.slow
async def test_a_child_whose_checks_run_is_not_finished(world, tmp_path):
    (signals := tmp_path / "signals").mkdir()
    check = ["sh", "-c", f"until [ -e {signals}/go ]; do sleep 0.05; done"]
    world.configure(projects={str(world.project): {"checks": {"slow": check}, "readable": [signals]}})
    (await world.turn(await world.host.create("job", "writer", checks=["slow"]))).end()
    await soon(lambda: world.service.missions.sender.reconciler.subjects)
    assert await world.host.statuses() == {"job": "running"}
    (signals / "go").touch()
    [wake] = await world.host.news()
    assert (wake["evidence"]["checks"][0]["passed"], await world.host.statuses()) == (True, {"job": "finished"})


@pytest.mark.parametrize("while_away", [False, True])
async def test_a_deleted_child_gives_one_wake_and_then_rests(world, while_away):
    running, done = [await world.host.create(key, agent="openhands") for key in ("running", "done")]
    (await world.turn(done)).end()
    await world.host.news()
    if while_away:
        await world.stop()
    for created in (running, done):
        world.server.delete(created["child_id"])
    await (world.restart() if while_away else world.quiet())

    assert [(wake["task_key"], wake["status"]) for wake in await world.host.news()] == [("running", "deleted")]
    looks = world.server.looks
    await world.restart()
    assert (world.server.looks, await world.host.news()) == (looks, [])
    assert await world.host.statuses() == {"running": "deleted", "done": "deleted"}


async def test_children_are_listed_while_one_provider_is_down(world):
    await world.turn(await world.host.create("here"))
    await world.turn(await world.host.create("there", agent="openhands"))
    world.server.down = Unavailable("OPENHANDS_UNREACHABLE", "It is down.")
    assert await world.host.statuses() == {"here": "running", "there": "unknown"}


def refusing(*keys, error=None, slow_in=None):
    """In the world `slow_in`, each try takes a minute."""

    def refuse(message):
        if not keys or message.message_key in keys:
            if slow_in:
                slow_in.jump(days=1 / 1440)
            raise error or EvexError("OPENHANDS_REFUSED", "A firewall answered 413.")

    return refuse


@pytest.mark.parametrize("error", [None, ValueError("a mistake of ours"), RequestFailed("OPENHANDS_FAILED", "500")])
async def test_a_message_that_cannot_be_delivered_is_told_of_and_kept_and_holds_up_no_other(world, error):
    main, world.server.refuse = world.conversation(), refusing("bad", error=error)
    turn = await world.turn(await main.create("job", checkout=main.checkout("job")))
    await turn.report("bad")
    await turn.report("good")
    world.jump(days=0.01)
    turn.end()
    await world.quiet()

    heard = {message.get("status", message["message_key"]): message for message in main.log}
    assert (heard.keys(), len(main.log)) == ({"good", "undeliverable"}, 2)
    kept = Path(heard["undeliverable"]["error"].split("kept in ")[1].split(". ")[0])
    assert '"summary":"bad"' in kept.read_text()


@pytest.mark.parametrize("error", [None, RequestFailed("OPENHANDS_FAILED", "500")])
async def test_a_deputy_is_told_of_a_message_that_it_cannot_be_given(world, error):
    lead = await world.host.create("lead", "deputy", agent="openhands")
    first, world.server.refuse = await world.turn(lead), refusing("bad", error=error, slow_in=world)
    part = await world.turn(await first.create("part"))
    await part.report("bad")
    await part.report("good")
    await world.quiet()
    first.end()
    await world.quiet()
    (await world.turn(lead)).end()
    await world.quiet()
    read = [message for turn in world.turns_of(lead["child_id"])[1:] for message in turn.messages]
    assert sorted(message.get("status", message["message_key"]) for message in read) == ["good", "undeliverable"]


async def test_a_resume_on_which_the_server_keeps_failing_is_refused_and_holds_up_no_later_one(world):
    (await world.turn(created := await world.host.create("job", agent="openhands"))).end()
    await world.host.news()
    world.server.refuse = refusing("bad", error=RequestFailed("OPENHANDS_FAILED", "500"), slow_in=world)
    assert (await world.host.resume("job", "bad"))["status"] == "queued"
    assert [wake["status"] for wake in await world.host.news()] == ["failed_to_start"]
    await world.host.resume("job", "good")
    assert [message["message_key"] for message in (await world.turn(created)).messages] == ["good"]


@pytest.mark.parametrize(
    ("back_for", "heard"), [("RESULT", ["RESULT"]), ("RECOVERY_WAKE", ["RECOVERY_WAKE", "RESULT"])]
)
async def test_a_main_that_refuses_everything_for_a_while_loses_nothing_and_the_fault_shows(world, back_for, heard):
    def come_back(message):
        """Just as the message is tried again, or between that and its stand-in."""
        if message.kind != back_for:
            refusing()(message)
        world.server.refuse = None

    main = world.conversation()
    turn = await world.turn(await main.create("job", checkout=main.checkout("job")))
    world.server.refuse = refusing()
    await turn.report("one")
    await soon(lambda: world.service.missions.sender.faults)
    turn.end()
    [row] = (await main.call("list_children"))["children"]
    assert (row["status"], "413" in row["undelivered"]) == ("finished", True)
    world.server.refuse = come_back
    await world.quiet()
    assert [message["kind"] for message in main.log] == heard
    assert "undelivered" not in (await main.call("list_children"))["children"][0]


async def test_a_child_is_pruned_once_it_is_old_and_heard_and_its_worktree_has_gone(world):
    world.configure(limits={"keepDays": 10})
    created = {key: await world.host.create(key) for key in ("gone", "has worktree", "running")}
    for key in ("gone", "has worktree"):
        (await world.turn(created[key])).end()
    await world.host.news()
    (await world.turn(unread := await world.host.create("unread"))).end()
    await world.quiet()
    for each in (created["gone"], unread):
        shutil.rmtree(each["checkout_path"])
    await world.service.housekeeping.tidy()
    assert len(await world.host.statuses()) == 4

    world.jump(days=11)
    await world.service.housekeeping.tidy()
    assert await world.host.statuses() == {"has worktree": "finished", "running": "running", "unread": "finished"}
    assert (await world.service.local.turns.store.counts())["sessions"] == 3
    assert (await world.host.create("gone"))["branch"] != created["gone"]["branch"]
