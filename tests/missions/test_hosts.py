"""Several hosts share a project's Main, for years, and a person can act beside them."""

import asyncio
import errno
from unittest.mock import patch

import pytest

from evex.core.errors import EvexError
from evex.missions.queue import MessageQueue

pytestmark = pytest.mark.anyio


def responses(messages):
    return [message["terminal_response"] for message in messages]


async def test_two_hosts_use_one_key_and_each_hears_its_own(world):
    first, second = world.host, world.connect()
    created = [await host.create("review", task=task) for host, task in ((first, "One"), (second, "Two"))]
    for each, reply in zip(created, ("one", "two"), strict=True):
        (await world.turn(each)).end(reply)
    assert (responses(await second.news()), responses(await first.news())) == (["two"], ["one"])
    assert [(await host.resume("review"))["child_id"] for host in (first, second)] == [c["child_id"] for c in created]


async def test_a_call_that_is_refused_or_repeated_takes_no_news_from_the_other_host(world):
    first, second = world.host, world.connect()
    turn = await world.turn(created := await first.create("review"))
    with pytest.raises(EvexError, match="CHILD_IN_USE"):
        await second.resume("review")
    with pytest.raises(EvexError, match="AGENT_UNAVAILABLE"):
        await second.create("review", agent="nobody")
    repeated = await second.create("review")
    assert (repeated["child_id"], repeated["created"]) == (created["child_id"], False)
    assert "Another host" in repeated["next"]
    turn.end("mine")
    assert (await second.news(), responses(await first.news())) == ([], ["mine"])


async def test_a_host_hears_when_another_cancels_its_child(world):
    second = world.connect()
    await world.turn(await world.host.create("review"))
    assert (await second.cancel("review"))["status"] == "canceled"
    [wake] = await world.host.news()
    assert (wake["status"], wake["error"], await second.news()) == ("canceled", "Canceled by another host.", [])


async def test_a_key_is_free_again_once_its_child_is_done(world):
    turn = await world.turn(old := await world.host.create("review", task="Old"))
    with pytest.raises(EvexError, match="TASK_KEY_REUSED"):
        await world.host.create("review", task="New")
    turn.end()
    await world.host.news()
    world.jump(days=3)

    repeated = await world.host.create("review", task="Old")
    assert (repeated["created"], repeated["status"], world.running()) == (False, "finished", [])
    assert "new task_key" in repeated["next"]
    new = await world.host.create("review", task="New")
    assert (new["created"], new["status"]) == (True, "started")
    assert (await world.host.create("review", task="New"))["child_id"] == new["child_id"] != old["child_id"]
    assert (await world.host.resume(old["child_id"]))["child_id"] == old["child_id"]


async def test_a_conversations_key_names_one_child_for_good(world):
    main = world.conversation()
    (await world.turn(created := await main.create("job", checkout=main.checkout("a")))).end()
    await world.quiet()
    with pytest.raises(EvexError, match="TASK_KEY_REUSED"):
        await main.create("job", checkout=main.checkout("b"))
    with pytest.raises(EvexError, match="UNKNOWN_CHILD"):
        await world.host.cancel(created["child_id"])


@pytest.fixture
async def asking(world):
    """Gives the person's way to answer a Child that has asked."""
    turn = await world.turn(await world.host.create("job"))
    await turn.report("Which?", "NEEDS_INPUT")
    turn.end()
    await world.host.news()
    missions = world.service.missions
    [sighting] = await missions.statuses.of_all()
    return lambda: missions.resume_for_person(sighting.child, "click", {"answer": "A"})


@pytest.mark.parametrize("has_finished", [False, True])
async def test_the_main_is_refused_after_the_person_has_answered_and_hears_what_they_said(world, asking, has_finished):
    await asking()
    await world.quiet()
    if has_finished:
        world.turns[1].end()
        await world.quiet()
    for _ in range(2):
        with pytest.raises(EvexError, match=r'ALREADY_ANSWERED: A person .*"answer":"A"'):
            await world.host.resume("job", answer="B")
    notice, *_ = await world.host.news()
    assert (notice["kind"], notice["answer"], len(world.turns)) == ("ANSWERED", {"answer": "A"}, 2)
    assert (await world.host.resume("job", "more"))["status"] == ("resumed" if has_finished else "queued")


async def test_a_main_that_has_heard_the_outcome_resumes_as_usual(world, asking):
    await asking()
    await world.quiet()
    world.turns[1].end()
    assert [message["kind"] for message in await world.host.news()] == ["ANSWERED", "RECOVERY_WAKE"]
    assert (await world.host.resume("job"))["status"] == "resumed"


@pytest.mark.parametrize("order", [1, -1])
async def test_of_two_answers_at_once_one_runs(world, asking, order):
    results = await asyncio.gather(*[asking(), world.host.resume("job")][::order], return_exceptions=True)
    assert [result.code for result in results if isinstance(result, Exception)] == ["ALREADY_ANSWERED"]
    await world.quiet()
    world.turns[1].end()
    await world.quiet()
    assert len(world.turns) == 2


async def test_an_answer_that_could_not_be_stored_leaves_the_question_open(world, asking):
    full_disk = patch.object(MessageQueue, "_store", side_effect=OSError(errno.ENOSPC, "No space left on device"))
    with full_disk, pytest.raises(EvexError, match="STORAGE_FAILED"):
        await asking()
    await asking()
    assert [(notice["kind"], notice["answer"]) for notice in await world.host.news()] == [("ANSWERED", {"answer": "A"})]


async def test_an_answer_from_a_host_that_is_refused_leaves_the_question_open(world):
    turn = await world.turn(created := await world.host.create("job"))
    await turn.report("Which?", "NEEDS_INPUT")
    await world.host.news()
    with pytest.raises(EvexError, match="CHILD_IN_USE"):
        await world.connect().resume("job", answer="A")
    assert (await world.host.resume("job", "2", answer="B"))["status"] == "queued"
    turn.end()
    assert (await world.turn(created)).messages[-1]["context"] == {"answer": "B"}
