import asyncio
import unicodedata

import pytest
from hypothesis import given
from hypothesis import strategies as st

from evex.core.consent import Cost
from evex.manus.rate_limiter import RateLimiter
from evex.manus.rules import approvals
from evex.manus.rules import requests as calls
from evex.manus.rules.approvals import visible
from evex.manus.rules.events import TaskEvent, boundary_of, events_of
from evex.settings import Settings
from evex.settings.manus import ManusAccount
from tests.rigs.manus import Task

CHOICES = st.lists(st.integers(0, 20), max_size=30)


def walk(table, state, choices):
    for choice in choices:
        if moves := list(table[state]):
            move = moves[choice % len(moves)]
            yield move, (state := table[state][move])


@given(CHOICES)
def test_an_approval_is_used_at_most_once_and_only_straight_after_a_yes(choices):
    moves = [move for move, _ in walk(approvals.MOVES, "pending", choices)]
    assert "consume" not in moves or moves == ["approve", "consume"]


@given(CHOICES)
def test_a_post_is_repeated_only_after_it_bounced_and_reconciling_stops_nothing(choices):
    moves = [move for move, _ in walk(calls.MOVES, "cleared", choices)]
    assert all(moves[place - 1] == "bounce" for place, move in enumerate(moves) if move == "post" and place)
    reconciling = moves[moves.index("reopen") :] if "reopen" in moves else []
    assert not {"post", "cancel", "time_out"} & set(reconciling)


def test_no_state_of_a_call_leaves_its_session_stuck():
    for state, moves in calls.MOVES.items():
        rest = moves.get("leave", state)
        assert "leave" not in calls.MOVES[rest]
        assert "reopen" in calls.MOVES[rest] or rest in ("unsent", "failed", "not_found")


@given(st.integers(1, 10**11))
def test_whole_cents_are_counted_exactly(cents):
    assert Cost(amount=cents / 100).cents() == cents


@given(st.text())
def test_visible_text_holds_no_control_or_format_character(text):
    assert all(c == " " or unicodedata.category(c)[0] not in "CZ" for c in visible(text))


@given(st.lists(st.integers(0, 1), min_size=8, max_size=8), st.booleans())
def test_a_follow_up_sees_nothing_of_the_previous_turn_however_times_tie(steps, rewritten):
    task, steps = Task("title"), iter(steps)

    def add(type, **payload):
        task.step_ms = next(steps)
        task.add(type, **payload)
        return [TaskEvent(**event) for event in task.events]

    add("user_message", content="same")
    add("assistant_message", content="old")
    boundary = boundary_of(add("status_update", agent_status="stopped"))
    fixed = {"provider": {}, "data_classification": "public", "cleared_at": 0, "timeout_sec": 1}
    call = calls.ManusRequest(
        verb="task.sendMessage", body={"message": {"content": "same"}}, boundary=boundary, **fixed
    )
    add("assistant_message", content="old, and late")
    assert events_of(call, add("status_update", agent_status="stopped")) == []
    add("user_message", content="" if rewritten else "same")
    own = events_of(call, add("assistant_message", content="new"))
    assert [event.assistant_message.content for event in own if event.assistant_message] == ["new"]


@pytest.mark.parametrize(
    ("url", "development", "allowed"),
    [
        ("https://api.manus.ai/", False, True),
        ("https://eu.api.manus.ai", False, True),
        ("http://api.manus.ai", False, False),
        ("https://api.manus.ai:8443", False, False),
        ("https://api.manus.ai/v2", False, False),
        ("https://api.manus.ai.example.com", False, False),
        ("https://notapi.manus.ai", False, False),
        ("https://me@api.manus.ai", False, False),
        ("https://example.com#.api.manus.ai", False, False),
        ("http://127.0.0.1:9", False, False),
        ("http://127.0.0.1:9", True, True),
        ("http://[::1]:9", True, True),
        ("http://localhost:99999", True, False),
        ("http://localhost:9@example.com", True, False),
        ("https://api.manus.ai", True, False),
    ],
)
def test_the_key_may_go_only_to_manus_or_in_development_to_loopback(url, development, allowed):
    values = {"baseUrl": url, "allowDevelopmentBaseUrl": development}
    if allowed:
        assert ManusAccount(**values).endpoint == url.rstrip("/")
    else:
        with pytest.raises(ValueError, match=r"baseUrl|Port"):
            ManusAccount(**values)


def test_egress_roots_lie_inside_the_roots(tmp_path):
    egress = {"allowedRoots": [str(tmp_path)]}
    with pytest.raises(ValueError, match="outside"):
        Settings(allowedRoots=[str(tmp_path / "inner")], policy={"remoteEgress": egress})


@pytest.mark.anyio
async def test_callers_share_the_limit_and_a_429_holds_them_all_for_ever_longer():
    now, sent = [0.0], []

    async def sleep(seconds):
        now[0] += seconds

    async def send():
        await pace.slot()
        sent.append(now[0])

    pace = RateLimiter(10, lambda: now[0], sleep)
    await asyncio.gather(*(send() for _ in range(21)))
    assert sent == [0] * 10 + [61] * 10 + [122]
    for retry_after in (0, 0, 0, 100):
        pace.back_off(2, retry_after)
        await send()
    assert sent[-4:] == [124, 128, 136, 236]
