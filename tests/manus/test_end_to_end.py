"""The real shim, daemon, MCP client and terminal command."""

import json
import os
import pty
import re
import signal
import subprocess
import sys
from pathlib import Path

import mcp_types as types
import pytest

from evex.cli.client import Client
from evex.demo.script import mcp, script
from evex.system.process_tree import marking, new_mark
from tests.rigs import BIN
from tests.rigs.bridge import eventually
from tests.rigs.clis import CLI_BIN
from tests.rigs.manus import CONSENT, KEY, PAID

pytestmark = pytest.mark.slow

HELLO = {"agent": "manus", "prompt": "hello\u202e", **PAID}


@pytest.fixture
def bridge(bridge, manus):
    return bridge.configure(**manus.config(bridge.project, bridge.home, visibilityGraceSec=0.2), server={"port": 0})


def at_terminal(bridge, *arguments, typed, delegated=False):
    ours, theirs = pty.openpty()
    streams = dict.fromkeys(("stdin", "stdout", "stderr"), theirs)
    with marking(new_mark(turn=delegated), bridge.env) as env:
        process = subprocess.Popen([BIN / "evex", *arguments], env=env, **streams)
    with process:
        os.write(ours, f"{typed}\n".encode())
    os.write(theirs, b"\0")
    shown = b""
    while not shown.endswith(b"\0"):
        shown += os.read(ours, 2**16)
    os.close(ours)
    os.close(theirs)
    return process.returncode, shown.decode()


@pytest.mark.anyio
async def test_a_real_client_goes_from_refusal_to_approval_to_result_in_both_eras(bridge, manus):
    answers, questions = [], []

    async def person(context, params):
        questions.append(params.message)
        return types.ElicitResult(**answers.pop(0))

    for mode, era in (("legacy", "2025"), ("auto", "2026")):
        async with bridge.client(mode=mode, elicitation_callback=person) as client:
            assert client.protocol_version.startswith(era)
            assert "confirm_manus_action" in [tool.name for tool in (await client.list_tools()).tools]
            for answer, code in [
                ({"action": "decline"}, "APPROVAL_DENIED"),
                ({"action": "cancel"}, "APPROVAL_REQUIRED"),
                ({"action": "accept", "content": {"approve": False}}, "APPROVAL_REQUIRED"),
                ({"action": "accept", "content": {"approve": True}}, None),
            ]:
                answers.append(answer)
                result = (await client.call_tool("delegate_task", HELLO)).structured_content
                assert (result.get("error", {}).get("code"), answers) == (code, [])
            assert result["output"] == "answer to: hello\u202e"
            if era == "2026":  # an answer to a question that was never put
                yes = {"approval": types.ElicitResult(action="accept", content={"approve": True})}
                unasked = {"input_responses": yes, "request_state": "mine", "allow_input_required": True}
                assert (await client.session.call_tool("delegate_task", HELLO, **unasked)).input_requests
    assert all("| hello[U+202E]" in question for question in questions)
    assert manus.posts == ["task.create"] * 2
    assert KEY not in (bridge.state / "daemon.log").read_text()


def test_a_host_that_cannot_ask_needs_a_person_at_a_terminal(bridge, manus):
    host = bridge.host().initialize()
    approval = re.search(r"`evex approve (\S+)", host.call("delegate_task", **HELLO)["error"]["message"])[1]
    yes = f"APPROVE {approval[:8]}"
    assert "APPROVAL_TTY_REQUIRED" in bridge.run("approve", approval, stdin=yes).stderr
    by_host = host.request("evex/operate", {"name": "decide_approval", "arguments": {"id": approval}})
    assert "OPERATION_NOT_ALLOWED" in str(by_host)
    assert "DELEGATED_PROCESS" in at_terminal(bridge, "approve", approval, typed=yes, delegated=True)[1]
    assert at_terminal(bridge, "approve", approval, typed="yes")[0] == 2
    assert [each["state"] for each in json.loads(bridge.run("approve", "--json").stdout)["approvals"]] == ["pending"]
    assert "evex approve" in str(host.call("get_creator_status")["next_safe_actions"])

    code, shown = at_terminal(bridge, "approve", approval[:8], typed=yes)
    assert code == 0
    assert all(part in shown for part in ("| hello[U+202E]", manus.url, "0.30 USD"))
    assert host.call("delegate_task", **HELLO)["status"] == "completed"

    approval = re.search(r"`evex approve (\S+)", host.call("delegate_task", **HELLO)["error"]["message"])[1]
    assert "canceled" in bridge.run("approve", approval, "--revoke").stdout
    (bridge.state / "ledger.seal").unlink()
    assert host.call("get_creator_status")["status"] == "blocked"
    assert "30 cents" in at_terminal(bridge, "approve", "--repair-ledger", typed="REPAIR")[1]
    assert "error" not in host.call("get_budget_status")["budget"]
    assert manus.posts == ["task.create"]


@pytest.mark.real
def test_real_headless_hosts_approve_nothing_and_are_told_the_command(bridge, manus, clis):
    assert bridge.run("setup", "--apply").returncode == 0
    for argv in (
        ["claude", "-p", "--allowedTools", "mcp__evex"],
        ["codex", "exec", "--skip-git-repo-check", "-c", 'mcp_servers.evex.default_tools_approval_mode="approve"', "-"],
    ):
        task = script(mcp("delegate_task", **{**HELLO, "prompt": "hello"}))
        options = {"env": clis.env, "cwd": bridge.project, "capture_output": True, "text": True, "timeout": 200}
        assert "`evex approve " in subprocess.run([CLI_BIN / argv[0], *argv[1:]], input=task, **options).stdout
    assert [each["state"] for each in json.loads(bridge.run("approve", "--json").stdout)["approvals"]] == ["pending"]
    assert not manus.requests


def test_manus_gives_recommendations_on_a_brief(bridge, manus):
    entry = {"title": "Cache", "priority": "P1", "rationale": "slow", "proposed_change": "add one"}
    entry |= {"evidence": ["the brief"], "acceptance_tests": ["it is fast"]}
    manus.work = lambda task, text: task.answer(json.dumps({"recommendations": [entry]}))
    host, asked = bridge.host().initialize(), {"objective": "Speed", "scope": "brief", "brief": "Our design"}
    preview = host.call("preview_recommendation_approval", **asked, agent="manus", **CONSENT)
    collect = {**asked, "targets": [{"agent": "manus", **PAID}], "idempotency_key": "once"}
    approval = re.search(r"`evex approve (\S+)", host.call("collect_recommendations", **collect)["error"]["message"])[1]
    assert host.call("list_approvals")["approvals"][0]["scope"] == preview["approval_scope"]
    assert "Our design" in at_terminal(bridge, "approve", approval, typed=f"APPROVE {approval}")[1]
    result = host.call("collect_recommendations", **collect)
    assert (result["recommendations"], result["brief_sha256"]) == (
        [{**entry, "sources": ["manus"]}],
        preview["brief_sha256"],
    )
    by_workspace = host.call("collect_recommendations", objective="Speed", targets=[{"agent": "manus"}, {"agent": "x"}])
    assert by_workspace["error"]["code"] == "COOPERATIVE_AGENT_INCOMPATIBLE"
    assert (host.call("collect_recommendations", **collect), manus.posts) == (result, ["task.create"])


def test_setup_stores_the_key_for_its_owner_alone(bridge):
    done = bridge.run("setup", "--manus-key", stdin=f"\ufeff {KEY}-2 \r\n")
    file = bridge.home / "manus-key"
    assert (done.returncode, file.read_text(), file.stat().st_mode & 0o777) == (0, f"{KEY}-2", 0o600)
    assert KEY not in done.stdout + done.stderr
    assert bridge.run("setup", "--manus-key", stdin="two words").returncode == 1


# What has just been committed when the daemon dies. At None, Manus has the POST and has not answered.
STEPS = {
    "reserved": 1,
    "started": 2,
    "about to post": 3,
    "departure entered": 4,
    "posted": None,
    "task id": 5,
    "native id": 6,
    "task stopped": 7,
    "answer": 8,
}


@pytest.mark.parametrize("step", STEPS)
def test_a_crash_at_any_step_brings_no_second_charge_no_second_post_and_no_lost_task(bridge, manus, step):
    argv = [sys.executable, Path(__file__).with_name("dying.py"), str(STEPS[step] or -1), "serve"]
    with subprocess.Popen(argv, env=bridge.env, stderr=subprocess.DEVNULL) as daemon:
        try:
            eventually(lambda: list(bridge.state.glob("*.sock")))
            if step == "posted":
                manus.faults["task.create"] = [lambda: daemon.kill() or "vanish"]
            host, call = bridge.host().initialize(), {**HELLO, "idempotency_key": "once"}
            assert host.call("delegate_task", **call)["error"]["code"] == "APPROVAL_REQUIRED"
            with Client(bridge.config) as terminal:
                [entry] = terminal.operate("open_approvals")["approvals"]
                terminal.operate("decide_approval", id=entry["id"], verdict="approve")
            assert host.call("delegate_task", **call)["error"]["code"] == "DAEMON_LOST"
            assert daemon.wait(60) == -signal.SIGKILL
        finally:
            daemon.kill()

    turn = host.call("delegate_task", **call)
    if step in ("about to post", "departure entered"):  # nothing shows that the POST had not left
        assert (turn["task_status"], manus.posts) == ("in_doubt", [])
        assert host.call("reconcile_manus_task", session_id=turn["session_id"], **CONSENT)["task_status"] == "unsent"
    else:
        assert (turn["output"], manus.posts) == ("answer to: hello\u202e", ["task.create"])
    budget = host.call("get_budget_status")["budget"]
    assert (budget["committed_cents"], budget["reservation_count"], "error" in budget) == (30, 1, False)
