"""Real Codex and Claude Code, through the real shim and daemon. Only the model is scripted."""

import json

import pytest

from evex.demo.script import reply, script, shell, wait_for
from tests.rigs.boards import ACCEPTED, item, statuses, writer
from tests.rigs.bridge import eventually, is_gone
from tests.rigs.repos import git, make_repository

pytestmark = pytest.mark.real

# The model follows the last script in its prompt: a report carries its reviewer's, a rejection the next attempt's.
ACCEPT = script(reply(ACCEPTED))


def work(*steps, review=ACCEPT):
    return script(*steps, reply(f"## Summary\nDone.\n## Risks\n{review}"))


def add_to_list(word):
    """Also resolves a conflict, by keeping both sides."""
    return shell(f"(grep -v '^[<=>]' list.txt; echo {word}) | sort -u > next && mv next list.txt")


def cleaning(bridge):
    """The last word of each worktree's name, by why `evex clean` would keep it."""
    found = {}
    for worktree in json.loads(bridge.run("clean", "--json").stdout)["worktrees"]:
        found.setdefault(worktree["kept_because"], []).append(worktree["path"].rpartition("-")[2])
    return found


def test_a_six_item_board_survives_a_conflict_a_rejection_and_a_killed_daemon(clis, bridge, tmp_path):
    project = make_repository(bridge.project, {"list.txt": "start\n"})
    checks = {"sorted": ["sh", "-c", "sort -c list.txt && ! grep '^[<=>]' list.txt"]}
    bridge.configure(agents={**clis.agents, "gemini": {}}, checks=checks)
    delivery = bridge.home / ".local/share/evex/delivery"
    together, restarted = tmp_path / "together", tmp_path / "restarted"
    reject = script(reply(f"VERDICT: REJECTED\nIt has to say final. {work(shell('echo final > notes.txt'))}"))
    items = [
        writer("apple", agent="codex", instructions=work(wait_for(together), add_to_list("apple"))),
        writer("banana", agent="claude", instructions=work(wait_for(together), add_to_list("banana"))),
        writer("notes", instructions=work(wait_for(together), shell("echo draft > notes.txt"), review=reject)),
        item("survey", instructions=work()),
        writer(
            "join",
            depends_on=["apple", "banana", "notes"],
            agent="claude",
            instructions=work(shell("cat list.txt notes.txt > all.txt"), wait_for(restarted)),
        ),
        item("audit", depends_on=["join", "survey"], agent="codex", instructions=work(shell("wc -l all.txt"))),
    ]
    host = bridge.host().initialize()
    plan = {"title": "Fruit", "objective": "List the fruit.", "items": items, "checks": ["sorted"]}
    board = {"workboard_id": host.call("create_workboard", **plan)["workboard_id"]}

    started = host.call("run_workboard", **board, wait_sec=0)
    assert [key for key, status in statuses(started).items() if status == "running"] == ["apple", "banana", "notes"]
    eventually(lambda: sum("# The item" in json.dumps(request.body) for request in clis.model.requests) >= 3)
    together.touch()

    eventually(lambda: list(delivery.glob("*-join/all.txt")) or host.call("wait", wait_sec=0.5)["messages"], 200)
    assert host.call("get_workboard", **board).get("decisions") is None
    daemon = bridge.daemon()
    daemon.kill()
    eventually(lambda: is_gone(daemon))
    host = bridge.host().initialize()
    assert statuses(host.call("get_workboard", **board))["join"] == "running"
    table = [line.split()[:4] for line in bridge.run("status").stdout.splitlines()]
    assert ["join", "join", "running", "claude"] in table
    assert "join" in cleaning(bridge)["still in use"]
    restarted.touch()
    (news,) = host.call("wait", ids=[board["workboard_id"]], wait_sec=200)["messages"]

    assert (news["kind"], news["item_counts"]) == ("WORKBOARD_FINISHED", {"accepted": 6})
    rows = {row["key"]: row for row in host.call("get_workboard", **board)["items"]}
    assert all({row["agent"], row["reviewer"]} == {"codex", "claude"} for row in rows.values())
    assert sorted(rows[key]["attempts"] for key in ("apple", "banana")) == ["1/2", "2/2"]
    assert (rows["notes"]["attempts"], rows["join"]["attempts"]) == ("2/2", "1/2")
    join = host.call("get_workboard", **board, item_key="join")["item"]
    assert (join["runs"]["turns"], join["evidence"]["checks"][0]["passed"]) == (2, True)
    branch = news["integration"]["branch"]
    assert git(project, "show", f"{branch}:all.txt").split() == ["apple", "banana", "start", "final"]
    assert git(project, "ls-tree", "--name-only", branch).split() == ["all.txt", "list.txt", "notes.txt"]
    assert any("4 all.txt" in json.dumps(request.body) for request in clis.model.requests)
    assert (git(project, "status", "--short"), git(project, "rev-list", "--count", "main")) == ("", "1")
    assert "Freed" in bridge.run("clean", "--apply").stdout
    assert not list(delivery.glob("*-item-*"))


def test_recommendations_from_two_vendors(clis, bridge):
    bridge.configure(agents=clis.agents)
    texts = {"rationale": "Slow.", "proposed_change": "Cache it.", "evidence": ["a.py"], "acceptance_tests": ["Fast."]}
    answer = json.dumps({"recommendations": [{"title": "Add a cache", "priority": "P1", **texts}]})
    targets = [{"agent": "codex"}, {"agent": "claude"}]

    host = bridge.host().initialize()
    objective = script(shell("touch applied"), reply(answer))
    result = host.call("collect_recommendations", objective=objective, targets=targets, wait_sec=110)

    assert [entry["sources"] for entry in result["recommendations"]] == [["codex", "claude"]]
    assert not (bridge.project / "applied").exists()
