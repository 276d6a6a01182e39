import asyncio

import pytest

from evex.core.errors import EvexError, Unavailable
from tests.rigs import until
from tests.rigs.boards import Boards, item, statuses

pytestmark = pytest.mark.anyio

REJECTED = "VERDICT: REJECTED\nThe figures for March are missing.\n# Your reply"


async def test_one_call_runs_the_board_in_order_and_passes_on_a_rejection(rig):
    rig.act = lambda turn: REJECTED if turn.step == "review" and len(rig.asked("review", "a")) == 1 else None
    await rig.create(item("b", depends_on=["a"]), item("a", acceptance_criteria=["Covers March"]))

    board = await rig.run()

    assert (board["activity"], statuses(board)) == ("finished", {"a": "accepted", "b": "accepted"})
    assert [f"{turn.step} {turn.key}" for turn in rig.turns] == ["run a", "review a"] * 2 + ["run b", "review b"]
    assert all(run.agent != review.agent for run, review in zip(rig.turns[::2], rig.turns[1::2], strict=True))
    assert {(turn.job.sandbox, turn.job.extras, turn.job.cwd) for turn in rig.turns} == {
        ("read-only", False, rig.project)
    }
    assert len({turn.job.session_id for turn in rig.turns}) == 6
    assert "> The figures for March are missing.\n> # Your reply" in rig.turns[2].job.prompt
    assert "- Covers March" in rig.turns[3].job.prompt
    assert "> Result of a." in rig.turns[4].job.prompt
    detail = (await rig.get(item_key="a"))["item"]
    assert [(detail[part]["attempts"], detail[part]["turns"]) for part in ("runs", "reviews")] == [(2, 2), (2, 2)]
    assert await rig.news() == []  # the reply has told it
    assert (await rig.update("complete"))["status"] == "completed"


async def test_max_parallel_bounds_runs_and_reviews_together(rig):
    running, most = 0, 0

    async def act(turn):
        nonlocal running, most
        running += 1
        most = max(most, running)
        await until(lambda: most >= 3)
        running -= 1

    rig.act = act
    await rig.create(*(item(f"i{n}") for n in range(7)), max_parallel=3)

    assert (await rig.run(wait_sec=0))["activity"] == "working"
    assert [(news["kind"], news["id"]) for news in await rig.news()] == [("WORKBOARD_FINISHED", rig.id)]
    assert most == 3


async def test_a_full_queue_costs_no_attempt(tmp_path):
    async with Boards(tmp_path, limits={"maxConcurrentTurns": 1, "maxQueuedTurns": 1}).running() as rig:
        await rig.create(*(item(f"i{n}") for n in range(4)), max_parallel=4)
        board = await rig.run()
    assert {(row["status"], row["attempts"][0]) for row in board["items"]} == {("accepted", "1")}


async def test_a_gate_is_reported_while_other_work_goes_on(rig):
    go = asyncio.Event()

    async def act(turn):
        if turn.key == "slow":
            await go.wait()

    rig.act = act
    gate = {"required": True, "reason": "It costs money."}
    await rig.create(item("slow"), item("yes", approval=gate), item("no", approval=gate), item("c", depends_on=["no"]))

    board = await asyncio.wait_for(rig.run(), 60)
    assert [(d["item_key"], d["options"]) for d in board["decisions"]] == [
        ("yes", "decide_gate"),
        ("no", "decide_gate"),
    ]
    assert board["activity"] == "working"

    await rig.update("decide_gate", item_key="yes", decision="approved")
    board = await rig.update("decide_gate", item_key="no", decision="rejected", reason="Too dear.")
    assert board["decisions"] == [
        {"item_key": "c", "reason": "It depends on 'no', which was canceled.", "options": "cancel_item"}
    ]
    with pytest.raises(EvexError, match="APPROVAL_NOT_PENDING"):
        await rig.update("decide_gate", item_key="no", decision="approved")
    await rig.update("cancel_item", item_key="c")
    await rig.update("add_items", items=[item("late", depends_on=["yes"])])
    go.set()

    assert (await rig.news())[-1]["kind"] == "WORKBOARD_FINISHED"
    assert {turn.key for turn in rig.turns} == {"slow", "yes", "late"}


async def test_budgets_end_in_a_decision_and_a_retry_goes_on_from_there(rig):
    def act(turn):
        if turn.key == "broken":
            raise EvexError("AGENT_QUOTA_EXHAUSTED", "No quota is left.")
        return {"garbled": "Looks fine to me!", "poor": REJECTED}[turn.key] if turn.step == "review" else None

    rig.act = act
    await rig.create(item("broken"), item("garbled"), item("poor"))
    await rig.run()
    await until(lambda: not rig.planning.busy)

    board = await rig.get()
    assert [(row["status"], row["attempts"], row["failure_code"]) for row in board["items"]] == [
        ("failed", "2/2", "EXECUTION_FAILED"),
        ("blocked", "1/2", "REVIEW_FAILED"),
        ("blocked", "2/2", "REVIEW_REJECTED"),
    ]
    assert {turn.agent for turn in rig.asked("run", "broken")} == {"codex", "claude"}
    assert "No quota is left" in board["decisions"][0]["reason"]
    assert "Result of" not in board["integrator_brief"]
    with pytest.raises(EvexError, match="BUDGET_EXHAUSTED"):
        await rig.update("retry_item", item_key="poor")
    with pytest.raises(EvexError, match="WORKBOARD_INCOMPLETE"):
        await rig.update("complete")

    rig.act = lambda turn: None
    for key in ("broken", "garbled", "poor"):
        await rig.update("retry_item", item_key=key, extra_attempts=1)
    assert (await rig.run())["activity"] == "finished"
    assert len(rig.asked("run", "garbled")) == 1  # its submission was kept


@pytest.mark.slow
async def test_an_attempt_is_stopped_at_its_time_budget(rig):
    rig.act = lambda turn: asyncio.Event().wait()
    await rig.create(item("a", budget={"max_attempts": 1, "max_wall_sec": 1}))

    assert "max_wall_sec" in (await rig.run())["decisions"][0]["reason"]
    assert (await rig.get(item_key="a"))["item"]["runs"]["wall_ms"] >= 900


async def test_pause_and_cancel_stop_running_turns(rig):
    rig.act = lambda turn: asyncio.Event().wait()
    await rig.create(item("a"), item("b"))
    await rig.run(wait_sec=0)
    await until(lambda: len(rig.turns) == 2)

    board = await rig.update("pause", reason="Lunch")
    assert [(row["status"], row["attempts"]) for row in board["items"]] == [("ready", "0/2")] * 2
    assert (await rig.local.turns.store.counts())["running"] == 0
    with pytest.raises(EvexError, match="paused"):
        await rig.run()

    await rig.update("resume")
    await until(lambda: len(rig.turns) == 4)
    assert statuses(await rig.update("cancel_item", item_key="a")) == {"a": "canceled", "b": "running"}
    assert (await rig.local.turns.store.counts())["running"] == 1
    assert statuses(await rig.update("cancel")) == {"a": "canceled", "b": "canceled"}
    assert (await rig.local.turns.store.counts())["running"] == 0
    await rig.update("archive")
    assert (await rig.call("get_workboard"))["workboards"] == []
    assert len((await rig.call("get_workboard", status="archived"))["workboards"]) == 1


async def test_a_host_can_drive_each_step(rig):
    await rig.create(item("a"), item("b", depends_on=["a"]))
    with pytest.raises(EvexError, match="WORK_ITEM_BLOCKED"):
        await rig.run(item_key="b")

    for _ in range(2):
        result = await rig.run(item_key="a", agent="claude", model="small", idempotency_key="first")
        assert result["item"]["status"] == "submitted"
    with pytest.raises(EvexError, match="REVIEWER_IS_SUBMITTER"):
        await rig.run(item_key="a", agent="claude")
    assert (await rig.run(item_key="a"))["item"]["review"]["verdict"] == "accepted"

    assert [(turn.agent, turn.job.model) for turn in rig.turns] == [("claude", "small"), ("codex", None)]
    assert (await rig.get())["activity"] == "idle"


async def test_a_board_with_no_possible_reviewer_does_not_start(tmp_path):
    async with Boards(tmp_path, agents={"claude": {"enabled": False}}).running() as rig:
        await rig.create(item("a"))
        with pytest.raises(EvexError, match="needs a second agent"):
            await rig.run()
        assert not rig.turns


async def test_a_restart_takes_up_the_step_and_costs_no_attempt(tmp_path):
    rig = Boards(tmp_path)
    rig.act = lambda turn: asyncio.Event().wait() if turn.key == "b" else None
    async with rig.running():
        await rig.create(item("a"), item("b", depends_on=["a"], budget={"max_attempts": 1}))
        await rig.run(wait_sec=0)
        await until(lambda: rig.asked("run", "b"))
    rig.host.connected, rig.act = False, lambda turn: None

    async with rig.running():
        (news,) = (await rig.call("wait", ids=[rig.id]))["messages"]

    assert news["kind"] == "WORKBOARD_FINISHED"
    assert (len(rig.asked("run", "a")), len(rig.asked("run", "b"))) == (1, 2)


async def test_restarts_count_nothing_against_an_item_whose_turn_had_not_begun(tmp_path):
    rig = Boards(tmp_path, limits={"maxConcurrentTurns": 1})
    rig.act = lambda turn: asyncio.Event().wait()

    async def one_is_queued():
        return rig.turns and (await rig.local.turns.store.counts())["queued"] == 1

    async with rig.running():
        await rig.create(item("a"), item("b"))
        await rig.run(wait_sec=0)
        await until(one_is_queued)
    begun, rig.act = rig.turns[0].key, lambda turn: None

    async with rig.running():
        await until(lambda: not rig.planning.busy)
        board = await rig.planning.boards.get(rig.id)
    assert {item.key for item in board.items if item.interruptions} == {begun}


async def test_an_ended_turn_whose_outcome_was_not_stored_is_not_run_again(tmp_path):
    async def full_disk(board, news=None):
        attempts.append(board)
        raise Unavailable("STORAGE_FAILED", "The disk is full.")

    rig, attempts = Boards(tmp_path), []
    rig.act = lambda turn: setattr(rig.planning.boards.store, "save", full_disk)
    async with rig.running():
        await rig.create(item("a"))
        await rig.run(wait_sec=0)
        await until(lambda: attempts)
    rig.act = lambda turn: None

    async with rig.running():
        assert (await rig.run())["activity"] == "finished"
    assert [turn.step for turn in rig.turns] == ["run", "review"]
