import asyncio
import json

import pytest

from evex.core.errors import EvexError
from tests.rigs import until
from tests.rigs.boards import Boards

pytestmark = pytest.mark.anyio

BOTH = [{"agent": "codex"}, {"agent": "claude"}]


def entry(title, priority="P2", evidence="app.py:1"):
    texts = {
        "rationale": "Because.",
        "proposed_change": f"Do {title}",
        "evidence": [evidence],
        "acceptance_tests": ["t"],
    }
    return {"title": title, "priority": priority, **texts}


def reply(*entries):
    return json.dumps({"recommendations": entries})


async def collect(rig, **more):
    return await rig.call("collect_recommendations", **{"objective": "What next?", "targets": BOTH} | more)


async def test_opinions_are_gathered_in_parallel_then_merged_and_ranked(rig):
    claude = reply(entry("ZERO COPY reads!", "P1", "io.py:9"), entry("Bad", "P9"))
    replies = {
        "codex": reply(entry("Add a cache", "P1"), entry("Tidy", "P3"), entry("Zero-copy reads")),
        "claude": f"Here they are:\n```json\n{claude}\n```",
    }

    async def act(turn):
        await until(lambda: len(rig.turns) == 2)
        return replies[turn.agent]

    rig.act = act
    result = await collect(rig)

    assert [(r["title"], r["priority"], r["sources"], r["evidence"]) for r in result["recommendations"]] == [
        ("ZERO COPY reads!", "P1", ["codex", "claude"], ["app.py:1", "io.py:9"]),
        ("Add a cache", "P1", ["codex"], ["app.py:1"]),
        ("Tidy", "P3", ["codex"], ["app.py:1"]),
    ]
    assert [run["status"] for run in result["runs"]] == ["completed", "partial-output"]
    assert {(turn.job.sandbox, turn.job.extras) for turn in rig.turns} == {("read-only", False)}
    assert await rig.news() == []


async def test_a_failure_leaves_partial_results(rig):
    def act(turn):
        if turn.agent == "codex":
            raise EvexError("AGENT_QUOTA_EXHAUSTED", "No quota is left.")
        return reply(entry("Tidy")) if len(rig.turns) <= 2 else "I have no opinion."

    rig.act = act
    result = await collect(rig, idempotency_key="k")
    assert (result["status"], len(result["recommendations"])) == ("partial", 1)
    assert result["runs"][0]["detail"] == "No quota is left."
    assert await collect(rig, idempotency_key="k") == result

    result = await collect(rig)
    assert (result["status"], [run["status"] for run in result["runs"]]) == (
        "failed",
        ["agent-error", "invalid-output"],
    )
    with pytest.raises(EvexError, match="2 to 4 different agents"):
        await collect(rig, targets=[{"agent": "codex"}] * 2)


async def test_a_slow_collection_ends_as_news_even_after_a_restart(tmp_path):
    rig = Boards(tmp_path)
    rig.act = lambda turn: reply(entry("Tidy")) if turn.agent == "codex" else asyncio.Event().wait()
    async with rig.running():
        started = await collect(rig, wait_sec=0, max_parallel=1)
        assert (await rig.call("wait", wait_sec=0))["pending"] == [started["collection_id"]]
        await until(lambda: len(rig.turns) == 2)

    async with rig.running():
        (news,) = await rig.news()
    assert (news["kind"], news["status"], len(news["recommendations"])) == ("RECOMMENDATIONS", "partial", 1)
