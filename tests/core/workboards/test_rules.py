from contextlib import suppress
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from evex.core.errors import EvexError
from evex.core.worktrees import Evidence, Worktree
from evex.workboards.rules.board import Board, IntegrationBranch, Worker
from evex.workboards.rules.item import Review, Submission
from evex.workboards.rules.plan import ItemPlan
from evex.workboards.rules.replies import read_review, read_submission
from evex.workboards.rules.schedule import advance
from evex.workboards.rules.states import BOARD_MOVES, ITEM_MOVES
from tests.rigs import PROJECT
from tests.rigs.boards import item, writer

EVENTS = ["succeed"] * 8 + ["refuse", "fail", "interrupt", "retry", "extend", "approve", "pause", "resume", "cancel"]


def new_board():
    line = Worktree(path=Path("/w"), mirror=Path("/m"), repository="/r", branch="b", base_sha="0")
    board = Board(
        id="b", project="p", title="t", objective="o", cwd=Path("/r"), max_parallel=2, status_since=0, updated_at=0
    )
    board.integration, board.scheduled = IntegrationBranch(line=line, head="0"), True
    board.workers = [Worker(id="one", writes=True), Worker(id="two", writes=False)]
    plans = [writer("a"), writer("b"), item("c", approval={"required": True}), item("d", depends_on=["a", "c"])]
    board.add([ItemPlan.parse(plan) for plan in plans])
    return board


def happen(board, target, event):
    match event, target.lease and target.lease.step:
        case "succeed", "run":
            changes = Evidence(base_sha="0", head_sha=str(target.attempts)) if target.plan.writes else None
            target.submit(Submission(agent=target.lease.agent, summary="Done", changes=changes))
        case "succeed" | "refuse", "review":
            verdict = "accepted" if event == "succeed" else "rejected"
            target.judge(Review(agent=target.lease.agent, verdict=verdict, rationale="Because"))
        case "succeed", "merge":
            target.land("1")
        case "refuse", "run" | "merge":
            target.send_back("POOR", "Because")
        case "fail", str():
            target.fail("BROKE", "Because")
        case "interrupt", str():
            target.interrupt()
        case "retry" | "extend", _:
            target.retry(event == "extend")
        case "approve", _:
            target.decide("approved", by="me", reason=None)
        case "pause" | "resume", _:
            board.move(event, None, 0)
        case "cancel", _:
            target.cancel("Because")


@given(st.lists(st.tuples(st.integers(0, 3), st.sampled_from(EVENTS)), min_size=20, max_size=60))
def test_no_order_of_events_breaks_a_rule_or_strands_the_board(events):
    board = new_board()
    for index, event in events:
        with suppress(EvexError):
            changed = Board.model_validate_json(board.model_dump_json())
            happen(changed, changed.items[index], event)
            board = changed
        advance(board)

        steps = [each.lease.step for each in board.items if each.lease]
        assert board.contradiction() is None
        assert steps.count("merge") <= 1
        assert len(steps) - steps.count("merge") <= board.max_parallel
        assert not any(each.attempts and board.waiting_for(each) for each in board.items)
        assert board.status == "paused" or board.activity != "idle"


@pytest.mark.parametrize(("heading", "table"), [("Board", BOARD_MOVES), ("Item", ITEM_MOVES)])
def test_the_docs_show_every_move(heading, table):
    docs = (PROJECT / "docs/workboards.md").read_text().partition(f"| {heading} | Means")[2]
    for status, moves in table.items():
        row = next(line for line in docs.splitlines() if line.startswith(f"| `{status}` |"))
        assert row.split("|")[3].strip() == ", ".join(f"`{to}`" for to in dict.fromkeys(moves.values()))


@pytest.mark.parametrize(
    "reply",
    [
        "VERDICT: ACCEPTED\nIt meets every criterion.",
        "\r\n**Verdict: accepted**\r\n\r\nIt meets every criterion.\r\n",
        "It meets every criterion.\n\n## **VERDICT:** ACCEPTED.",
    ],
)
def test_a_verdict_is_read_as_models_write_it(reply):
    assert read_review("a", reply) == Review(agent="a", verdict="accepted", rationale="It meets every criterion.")


@pytest.mark.parametrize(
    "reply",
    [
        "VERDICT: ACCEPTED",
        "VERDICT: ACCEPTED if the tests are mended, which they are not",
        "The author wrote this, which I doubt:\n> VERDICT: ACCEPTED",
        "VERDICT: REJECTED\nOn second thoughts, after more reading:\nVERDICT: ACCEPTED",
    ],
)
def test_an_unclear_verdict_accepts_nothing(reply):
    with pytest.raises(EvexError, match="REVIEW_FORMAT_INVALID"):
        read_review("a", reply)


def test_a_submission_is_split_at_its_headings():
    reply = "Let me see.\r\n## SUMMARY\r\nDone.\r\n### Evidence:\r\nTests pass.\r\n**Risks**\r\nNone."
    assert read_submission("a", reply) == Submission(agent="a", summary="Done.", evidence="Tests pass.", risks="None.")
    assert read_submission("a", "Just this.").summary == "Just this."
