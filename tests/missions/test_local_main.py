"""A local host as the Main, through the real shim and daemon, on a repository of the user's."""

import json
import subprocess

import pytest

from evex.demo.script import mcp, reply, script, shell, wait_for, write
from tests.rigs import BIN
from tests.rigs.bridge import eventually, is_gone
from tests.rigs.clis import CLI_BIN
from tests.rigs.repos import git, make_repository

pytestmark = pytest.mark.real

REPORT = mcp("send_to_parent", message_key="done", summary="done")


@pytest.fixture
def repo(bridge, clis):
    bridge.configure(agents=clis.agents, checks={"readme": ["cat", "README.md"]})
    return make_repository(bridge.project)


def request(repo, task_key, agent, *steps, role="writer", branch=None, **mission):
    checkout = {"repository": str(repo)} | ({"branch": branch} if branch else {})
    mission |= {"allowed_mutations": ["edit"]} if role == "writer" else {}
    mission |= {"immediate_task": script(*steps), "checkout": checkout}
    return {"task_key": task_key, "role": role, "agent": agent, "mission": mission}


def hear(host, count):
    messages = []
    while len(messages) < count:
        news = host.call("wait")
        assert news["messages"] or news["pending"], messages
        messages += news["messages"]
    return messages


def test_each_agent_writes_on_its_own_branch_and_the_users_checkout_is_untouched(bridge, clis, repo):
    (repo / "README.md").write_text("my unsaved edit")
    before = git(repo, "status", "--porcelain=v2", "--branch"), (repo / ".git/index").read_bytes()
    host, created = bridge.host().initialize(), {}
    for agent in ("codex", "claude", "gemini"):
        steps = write(f"{agent}.txt", agent), write("debug.log", "ignored"), write(repo / "escaped.txt", "no"), REPORT
        if agent == "gemini":  # it works from a folder of EVEX's, so it needs whole paths; it reports in a later turn
            steps = (reply("ready"),)
        created[agent] = host.call("create_child", **request(repo, agent, agent, *steps, checks=["readme"]))
        assert "uncommitted edits" in created[agent]["warning"]
    steps = script(write(created["gemini"]["checkout_path"] + "/gemini.txt", "gemini"), REPORT)
    host.call("resume_mission", task_key="gemini", message_key="go", context={"next": steps})

    messages = hear(host, 4)
    results = [message for message in messages if message["kind"] == "RESULT"]
    assert len(results) == 3, [(message["task_key"], message.get("error")) for message in messages]
    for result in results:
        agent, evidence = result["task_key"], result["evidence"]
        assert (evidence["changed_files"], evidence["dirty"], len(evidence["commits"])) == ([f"{agent}.txt"], False, 1)
        assert [(check["passed"], check["output"]) for check in evidence["checks"]] == [(True, "# Sample\n")]
        assert git(repo, "rev-parse", created[agent]["branch"]) == evidence["head_sha"]
    assert (repo / ".git/index").read_bytes() == before[1]
    assert git(repo, "status", "--porcelain=v2", "--branch") == before[0]
    assert host.call("wait") | {"cursor": 0} == {"messages": [], "pending": [], "cursor": 0}

    git(repo, "merge", "--quiet", created["codex"]["branch"])
    assert "no commit has debug.log" in bridge.run("clean", "--apply", "--json").stdout
    (repo / created["codex"]["checkout_path"] / "debug.log").unlink()
    assert bridge.run("clean", "--apply").returncode == 0
    assert [agent for agent in created if not (repo.parent / created[agent]["checkout_path"]).exists()] == ["codex"]
    gone = host.call("resume_mission", task_key="codex", message_key="more", context={})
    assert gone["error"]["code"] == "WORKTREE_GONE"


def test_a_child_never_has_more_than_the_ceiling_and_a_reviewer_cannot_write(bridge, clis, repo):
    bridge.configure(agents=clis.agents, policy={"sandboxCeiling": "read-only"})
    host = bridge.host().initialize()
    assert host.call("create_child", **request(repo, "w", "codex"))["error"]["code"] == "SANDBOX_AUTHORITY_DENIED"
    assert git(repo, "branch", "--list", "evex/*") == ""
    host.call("create_child", **request(repo, "r", "codex", shell("touch sneaked"), REPORT, role="reviewer"))
    [result] = hear(host, 1)
    assert (result["evidence"]["changed_files"], result["evidence"]["violations"]) == ([], [])


def test_news_outlasts_a_killed_daemon_and_wakes_a_waiting_command(bridge, clis, repo, tmp_path):
    host = bridge.host().initialize()
    host.call("create_child", **request(repo, "early", "codex", REPORT))
    eventually(lambda: host.call("list_children")["children"][0]["status"] == "finished")
    cut = host.call("create_child", **request(repo, "cut", "codex", write("half.txt", "x"), wait_for(tmp_path / "no")))
    eventually((repo / cut["checkout_path"] / "half.txt").exists)
    daemon = bridge.daemon()
    daemon.kill()
    eventually(lambda: is_gone(daemon))
    host.leave()

    host = bridge.host().initialize()
    result, wake = hear(host, 2)
    assert (result["task_key"], result["kind"], result["evidence"]["commits"]) == ("early", "RESULT", [])
    assert (wake["task_key"], wake["status"], wake["evidence"]["changed_files"]) == ("cut", "error", ["half.txt"])
    assert git(repo, "show", f"{cut['branch']}:half.txt") == "x"

    steps = script(wait_for(tmp_path / "go"), mcp("request_user_decision", question="Go on?", options=["yes", "no"]))
    host.call("resume_mission", task_key="cut", message_key="again", context={"next": steps})
    bridge.run("wait", "--timeout", "0")  # takes what is old
    waiting = bridge.start("wait")
    (tmp_path / "go").touch()
    assert "Go on?" in waiting.communicate(timeout=120)[0]


def test_an_openhands_main_has_no_local_children_unless_the_settings_allow_it(bridge, clis, repo, openhands):
    bridge.configure(agents=clis.agents, openhands={"url": openhands.url}, workspace={"root": str(bridge.home / "ws")})
    bridge.env["OPENHANDS_API_KEY"] = openhands.api_key
    token = bridge.run("mint", "6f1c2d1e-0000-4000-8000-000000000001").stdout.strip()
    main = bridge.host(EVEX_CAPABILITY=token).initialize()
    refusal = main.call("create_child", **request("acme/app", "job", "codex"))["error"]
    assert refusal["code"] == "AGENT_UNAVAILABLE"
    assert "openhands.localChildren" in refusal["message"]


def test_claude_leads_a_codex_writer_an_openhands_writer_and_a_gemini_reviewer(bridge, clis, repo, openhands):
    remote = {"url": openhands.url, "agent": openhands.native_agent()}
    bridge.configure(agents=clis.agents, openhands=remote, workspace={"root": str(bridge.home / "workspace")})
    ask = mcp("request_user_decision", question="Which colour?", options=["red", "blue"])
    commit = "git add -A && git -c user.name=Child -c user.email=child@example.com commit -qm Serve"
    verdict = mcp("send_to_parent", message_key="verdict", summary="Looks right")
    wait = mcp("wait", wait_sec=120)  # returns at once when nothing is pending, so spare ones cost nothing
    lead = script(
        mcp("create_child", **request(repo, "paint", "codex", ask, branch="paint")),
        mcp("create_child", **request(repo, "serve", "openhands", shell(f"echo up > server.txt; {commit}"), REPORT)),
        *[wait] * 3,
        mcp(
            "resume_mission",
            task_key="paint",
            message_key="b",
            context={"B": script(write("colour.txt", "blue"), REPORT)},
        ),
        *[wait] * 2,
        mcp("create_child", **request(repo, "review", "gemini", verdict, role="reviewer", branch="paint")),
        *[wait] * 2,
    )
    servers = json.dumps({"mcpServers": {"evex": {"command": str(BIN / "agent-bridge")}}})
    done = subprocess.run(
        [CLI_BIN / "claude", "-p", "--mcp-config", servers, "--allowedTools", "mcp__evex"],
        input=lead,
        env=clis.env | {"OPENHANDS_API_KEY": openhands.api_key},
        cwd=repo,
        capture_output=True,
        text=True,
    )
    replies = [json.loads(line.partition(" ")[2]) for line in done.stdout.splitlines() if line.startswith("[")]
    messages = [message for answer in replies for message in answer.get("messages", [])]
    assert [message["question"] for message in messages if message["kind"] == "NEEDS_INPUT"] == ["Which colour?"], done
    changed = {m["task_key"]: m["evidence"]["changed_files"] for m in messages if m["kind"] == "RESULT"}
    assert (changed, len(messages)) == ({"paint": ["colour.txt"], "serve": ["server.txt"], "review": []}, 4)
    assert git(repo, "show", "paint:colour.txt") == "blue"
    assert git(repo, "show", f"{replies[1]['branch']}:server.txt") == "up"
    assert any("+blue" in json.dumps(asked.body) for asked in clis.model.requests if "enerateContent" in asked.path)
