import json
import shutil
import socket
import threading
from functools import partial

import pytest

from evex.core.errors import EvexError
from evex.turns.records import TurnRequest
from tests.rigs import until
from tests.rigs.manus import CONSENT, PAID

pytestmark = pytest.mark.anyio


def go_on(task, text):
    """The task keeps running."""


def outcome(turn):
    return turn["status"], turn["task_status"], turn.get("error", {}).get("code")


async def reconcile(desk, turn, **more):
    return await desk("reconcile_manus_task", session_id=turn["session_id"], **CONSENT, **more)


async def test_a_late_task_a_long_answer_and_attachments(desk, manus):
    def work(task, text):
        task.as_time = str
        for number in range(450):
            task.add("assistant_message", content=str(number))
        files = [{"filename": "a.pdf", "url": "https://files.example/a"}, {"filename": "b", "url": f"/{task.id}/b"}]
        task.answer(f"see {task.id}", attachments=files)

    manus.work, manus.faults["task.listMessages"] = work, [404, 404, 429, 500]
    turn = await desk.delegate()
    assert turn["output"].split("\n\n") == [*map(str, range(450)), "see [task]"]
    assert turn["attachments"] == [{"filename": "a.pdf", "url": "https://files.example/a"}, {"filename": "b"}]


async def test_stopped_is_not_final_while_a_job_runs_or_the_answer_lags(desk, manus):
    def work(task, text):
        task.wait_for("cascadeJobCall")
        task.later = [
            partial(task.status, "stopped"),
            partial(setattr, task, "background", True),
            partial(task.answer, "early"),
            lambda: None,
            partial(task.answer, "final"),
            partial(setattr, task, "background", False),
        ]

    manus.work = work
    assert (await desk.delegate())["output"] == "early\n\nfinal"


async def test_after_the_grace_a_task_is_unknown_or_not_found(open_desk, manus):
    async with open_desk(visibilityGraceSec=0.03) as desk:
        manus.faults["task.listMessages"] = [404] * 50
        turn = await desk.delegate()
        assert outcome(turn) == ("failed", "unknown", "MANUS_MESSAGES_NOT_VISIBLE")
        with pytest.raises(EvexError, match="MANUS_RECONCILIATION_REQUIRED"):
            await desk.follow(turn)
        manus.faults["task.detail"] = [404]
        assert outcome(await reconcile(desk, turn)) == ("failed", "not_found", "MANUS_TASK_NOT_FOUND")
        manus.faults.clear()
        assert (await desk.follow(turn))["continuity"] == "context-replay"
        assert manus.posts == ["task.create"] * 2


async def test_a_follow_up_never_reads_the_previous_answer(desk, manus):
    first = await desk.delegate("one")

    def slowly(task, text):
        task.step_ms = 0
        task.later = [partial(task.answer, "straggler"), lambda: None, partial(manus.take, task, text)]

    manus.receive = slowly
    second = await desk.follow(first, "two", expected_session_revision=1)
    assert (second["output"], second["continuity"]) == ("answer to: two", "native-resume")
    assert manus.last("task.sendMessage")["clear_connectors"] is True
    with pytest.raises(EvexError, match="SESSION_REVISION_MISMATCH"):
        await desk.follow(first, expected_session_revision=1)
    with pytest.raises(EvexError, match="MANUS_RECONCILIATION_NOT_REQUIRED"):
        await reconcile(desk, first)
    manus.task.status("running")  # the user has gone on in Manus
    with pytest.raises(EvexError, match="MANUS_RECONCILIATION_REQUIRED"):
        await desk.follow(first)
    assert await desk.committed() == 60


async def test_a_question_is_answered_by_an_approved_follow_up(desk, manus):
    answering = manus.work
    manus.work = lambda task, text: (task.add("assistant_message", content="Which?"), task.wait_for("messageAskUser"))
    turn = await desk.delegate()
    assert (outcome(turn), turn["output"]) == (("waiting", "question", None), "Which?")
    manus.work = answering
    assert (await desk.follow(turn, "B"))["output"] == "answer to: B"
    assert (manus.posts, len(desk.questions)) == (["task.create", "task.sendMessage"], 2)


async def test_a_handoff_is_fitted_to_the_limit_in_bytes(desk, manus):
    turn = await desk("delegate_task", agent="echo", prompt="목표 " + "가" * 9000)
    assert await desk.refusal(
        "handoff", session_id=turn["session_id"], to_agent="manus", prompt="x" * 4400, **PAID
    ) == ("PROMPT_TOO_LARGE")
    await desk("handoff", session_id=turn["session_id"], to_agent="manus", **PAID)
    sent = manus.last("task.create")["message"]["content"]
    assert 4400 < len(sent.encode()) <= 4500
    assert all(f"| {line}\n" in desk.questions[0] for line in sent.splitlines())
    assert "목표" in sent


@pytest.mark.parametrize(
    ("awaited", "decision", "sent", "cents"),
    [
        ("needConnectMyBrowser", "browser_skip", {"action": "skip"}, 0),
        ("outlookSendMailsAction", "email_save_draft", {"accept": True, "save_draft": True}, 0),
        ("videoGenerate", "video_standard", {"choice": "standard"}, 30),
        ("apiHighCreditNotice", "high_credit_reject", {"action": "reject"}, 0),
    ],
)
async def test_the_four_decisions(desk, manus, awaited, decision, sent, cents):
    answering, manus.work = manus.work, lambda task, text: task.wait_for(awaited)
    turn = await desk.delegate()
    manus.work = answering
    action = (await desk("get_manus_waiting_action", session_id=turn["session_id"]))["action"]
    assert action == turn["action"] == {"event_id": manus.task.awaited, "event_type": awaited, "decisions": [decision]}
    with pytest.raises(EvexError, match="MANUS_WAITING_ACTION_REQUIRES_CONFIRMATION"):
        await desk.follow(turn)
    choice = {"session_id": turn["session_id"], "event_id": action["event_id"], "decision": decision}
    preview = await desk("preview_manus_confirmation", **choice, **CONSENT)
    assert "COST" in await desk.refusal("confirm_manus_action", **choice, **(CONSENT if cents else PAID))
    done = await desk("confirm_manus_action", **choice, **(PAID if cents else CONSENT))
    assert (done["output"], await desk.committed()) == (f"answer to: {json.dumps(sent)}", 30 + cents)
    assert (await desk("list_approvals"))["approvals"][0]["scope"] == preview["approval_scope"]
    assert (await desk.follow(turn))["continuity"] == "native-resume"


async def test_a_decision_is_checked_live_and_no_other_is_made(desk, manus):
    manus.work = lambda task, text: task.wait_for("videoGenerate")
    turn = await desk.delegate()
    choice = {"session_id": turn["session_id"], "event_id": manus.task.awaited}
    confirm = partial(desk.refusal, "confirm_manus_action")
    assert await confirm(**choice, decision="browser_skip", **CONSENT) == "MANUS_CONFIRMATION_INPUT_DENIED"
    manus.task.wait_for("deployAction")
    assert await confirm(**choice, decision="video_standard", **PAID) == "MANUS_WAITING_ACTION_STALE"
    assert (await reconcile(desk, turn))["action"]["decisions"] == []
    choice["event_id"] = manus.task.awaited
    assert await confirm(**choice, decision="browser_skip", **CONSENT) == "MANUS_WAITING_ACTION_UNSUPPORTED"
    assert (manus.posts, await desk.committed()) == (["task.create"], 30)


async def test_a_decision_that_manus_does_not_take_leaves_the_task_waiting(desk, manus):
    manus.work = lambda task, text: task.wait_for("needConnectMyBrowser")
    turn = await desk.delegate()
    manus.task.awaited, session = "another", {"session_id": turn["session_id"]}
    choice = {"event_id": turn["action"]["event_id"], "decision": "browser_skip"}
    done = await desk("confirm_manus_action", **session, **choice, **CONSENT)
    assert outcome(done) == ("failed", "unsent", "MANUS_CONFIRMATION_UNACCEPTED")
    assert (await desk("get_manus_waiting_action", **session))["action"] == turn["action"]


async def test_only_a_post_that_surely_did_not_arrive_is_repeated(desk, manus):
    manus.faults["task.create"] = [429, 429, lambda: "vanish"]
    turn = await desk.delegate("one")
    assert (turn["output"], len(manus.tasks)) == ("answer to: one", 1)
    manus.faults["task.sendMessage"] = [lambda: 502]
    assert (await desk.follow(turn, "two"))["output"] == "answer to: two"
    assert manus.posts == ["task.create"] * 3 + ["task.sendMessage"]


@pytest.mark.parametrize("fault", ["vanish", 307])
async def test_a_post_in_doubt_is_settled_by_reading_and_never_refunded(open_desk, manus, fault):
    async with open_desk(visibilityGraceSec=0) as desk:
        manus.faults["task.create"] = [fault]
        turn = await desk.delegate()
        assert outcome(turn) == ("failed", "in_doubt", "MANUS_NOT_ARRIVED")
        assert turn["last_fault"]["code"] == ("MANUS_REDIRECTED" if fault == 307 else "MANUS_UNREACHABLE")
        assert outcome(await reconcile(desk, turn)) == ("failed", "unsent", "MANUS_NOT_ARRIVED")
        assert ([verb for verb, _ in manus.requests], await desk.committed()) == (
            ["task.create", "task.list", "task.list"],
            30,
        )


async def test_a_connection_that_never_opens_is_tried_again(desk, manus):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        desk.config["agents"]["manus"]["baseUrl"] = f"http://127.0.0.1:{closed.getsockname()[1]}"
        desk.configure(desk.config)
        turn = await desk.delegate(wait_sec=0)
        tries = partial(
            desk.local.database.read, lambda db: db.execute("SELECT 1 FROM ledger WHERE number > 3").fetchall()
        )
        await until(tries)
        ended = await desk("cancel_turn", session_id=turn["session_id"])
    assert (ended["status"], ended["last_fault"]["code"]) == ("canceled", "MANUS_UNREACHABLE")


async def test_refusals_and_failures_name_no_id_or_key(desk, manus):
    manus.work = lambda task, text: (task.add("error_message", content=f"{task.id} broke"), task.status("error"))
    turn = await desk.delegate()
    assert outcome(turn) == ("failed", "error", "MANUS_TASK_FAILED")
    assert "[task] broke" in turn["error"]["message"]
    assert (await reconcile(desk, turn))["task_status"] == "failed"
    manus.faults["task.create"] = [400]
    assert outcome(await desk.follow(turn)) == ("failed", "unsent", "MANUS_REFUSED")
    for faults, auth in (([], "authenticated"), ([403], "unauthenticated")):
        manus.faults["task.list"] = faults
        assert [each["auth"] for each in (await desk("list_agents"))["agents"] if each["id"] == "manus"] == [auth]


async def test_cancelling_during_the_post_still_stops_the_task(desk, manus):
    manus.work, held = go_on, threading.Event()
    manus.faults["task.create"] = [lambda: held.wait(60) and None]
    turn = await desk.delegate(wait_sec=0)
    await until(lambda: manus.tasks)
    threading.Timer(0.05, held.set).start()
    assert outcome(await desk("cancel_turn", session_id=turn["session_id"])) == ("canceled", "aborted", None)
    assert outcome(await reconcile(desk, turn)) == ("failed", "stopped", "MANUS_NO_ANSWER")
    assert manus.posts == ["task.create", "task.stop"]


@pytest.mark.slow
async def test_a_time_out_stops_the_task_and_one_of_reconciling_does_not(desk, manus):
    manus.work, manus.faults["task.stop"] = go_on, [500]
    turn = await desk.delegate(timeout_sec=2)
    assert (outcome(turn), turn["stop_requested"]) == (("timed_out", "timed_out", "TURN_TIMED_OUT"), False)
    assert (await reconcile(desk, turn, timeout_sec=1))["task_status"] == "unknown"
    manus.task.answer("at last")
    assert (await reconcile(desk, turn))["output"] == "at last"
    assert manus.posts == ["task.create", "task.stop"]


async def test_a_task_outlasts_a_restart(open_desk, manus):
    manus.work = go_on
    async with open_desk() as desk:
        turn = await desk.delegate(wait_sec=0)
        await until(lambda: manus.tasks)
    manus.task.answer("while you were out")
    async with open_desk() as desk:
        [ended] = (await desk("wait", ids=[turn["session_id"]]))["messages"]
    assert (ended["output"], manus.posts) == ("while you were out", ["task.create"])


async def test_a_copy_from_before_the_post_does_not_send_it_again(open_desk, manus, tmp_path):
    async with open_desk() as desk:
        desk.config["limits"] = {"maxConcurrentTurns": 1}
        desk.configure(desk.config)
        await desk("delegate_task", agent="echo", prompt="hold", wait_sec=0)
        ids = [(await desk.delegate(wait_sec=0))["session_id"]]
    shutil.copy(tmp_path / "state/evex.db", tmp_path / "older")
    for status in ("completed", "failed"):
        async with open_desk() as desk:
            assert (await desk("wait", ids=ids))["messages"][0]["status"] == status
        shutil.copy(tmp_path / "older", tmp_path / "state/evex.db")
    assert manus.posts == ["task.create"]


async def test_missions_and_workboards_cannot_use_manus(desk, manus):
    request = TurnRequest(prompt="hi", project="p", agent="manus", cwd=desk.host.cwd, owner="board")
    with pytest.raises(EvexError, match="COOPERATIVE_AGENT_INCOMPATIBLE"):
        await desk.local.turns.start(request)
    assert "manus" not in [each["id"] for each in await desk.local.turns.agents.probe(remote=False)]
    assert not manus.requests
