"""Whole turns on the real CLIs."""

import asyncio
import json
import os
import shutil
import subprocess
import time

import pytest

from evex.demo.dialects import TOKENS_IN, TOKENS_OUT
from evex.demo.script import fail, reply, script, shell, tool, wait_for
from tests.rigs import until
from tests.rigs.clis import AGENTS
from tests.rigs.local import processes_in

pytestmark = [pytest.mark.anyio, pytest.mark.real]

TEXT = 'né 한국어 🎉 \u202eעברית \u2028 "\\ </x> $(id) \r\n\t'


def first_of(processes):
    return next(process for process in processes if process.ppid() == os.getpid())


def last_request(clis):
    return json.dumps([request.body for request in clis.model.requests if request.body][-1], ensure_ascii=False)


@pytest.mark.parametrize("agent", AGENTS)
async def test_a_session_resumes_natively_and_by_transcript_once_the_cli_has_lost_it(bridge, clis, agent):
    first = await bridge("delegate_task", agent=agent, prompt="/init " + script(reply("first answer")), wait_sec=200)
    assert (first["status"], first["output"], first["continuity"]) == ("completed", "first answer", "new"), first
    assert f"{agent}: first answer" in bridge.progress
    session = first["session_id"]

    second = await bridge("continue_session", session_id=session, prompt=script(reply("second")), wait_sec=200)
    assert (second["output"], second["continuity"]) == ("second", "native-resume")
    assert "first answer" in last_request(clis)
    assert "UNTRUSTED_BRIDGE_TRANSCRIPT" not in last_request(clis)
    assert second["usage"] == pytest.approx(first["usage"])
    assert (second["usage"]["input_tokens"], second["usage"]["output_tokens"]) == (TOKENS_IN, TOKENS_OUT)
    assert (second["usage"]["cost_usd"] == "unknown") == (agent != "claude")

    for saved in (".codex/sessions", ".claude/projects", ".gemini/tmp"):
        shutil.rmtree(clis.home / saved, ignore_errors=True)
    for index in (clis.home / ".codex").glob("*.sqlite*"):
        index.unlink()
    third = await bridge("continue_session", session_id=session, prompt=script(reply("third")), wait_sec=200)
    assert (third["output"], third["continuity"]) == ("third", "context-replay"), third
    assert "first answer" in last_request(clis)

    shown = json.dumps([await bridge("get_session", session_id=session), await bridge.whole(third, "stderr")])
    for turn in await bridge.local.turns.store.turns(session, start=0, stop=3):
        assert turn.native_id not in shown


async def test_gemini_has_other_words_for_a_lost_session_when_it_has_others(bridge, clis):
    turn = {"agent": "gemini", "prompt": script(reply("ok")), "wait_sec": 200}
    session = (await bridge("delegate_task", **turn))["session_id"]
    saved = list(clis.home.glob(".gemini/tmp/*/chats/*"))
    await bridge("delegate_task", **turn)
    for file in saved:
        file.unlink()
    again = await bridge("continue_session", session_id=session, **turn)
    assert (again["output"], again["continuity"]) == ("ok", "context-replay"), again


async def test_a_handoff_carries_only_what_the_agent_has_not_seen(bridge, clis):
    first = await bridge("delegate_task", agent="codex", prompt=script(reply("by codex")), wait_sec=200)
    options = {"session_id": first["session_id"], "wait_sec": 200}
    second = await bridge("handoff", to_agent="claude", prompt=script(reply("by claude")), **options)
    assert second["continuity"] == "context-replay"
    assert "by codex" in last_request(clis)
    third = await bridge("handoff", to_agent="codex", prompt=script(reply("again")), **options)
    assert third["continuity"] == "native-resume"
    assert (last_request(clis).count("by codex"), last_request(clis).count("by claude")) == (1, 1)


@pytest.mark.parametrize("agent", AGENTS)
async def test_a_megabyte_prompt_and_a_multi_megabyte_answer_survive(bridge, clis, agent):
    (clis.home / ".gemini/settings.json").write_text('{"model": {"disableLoopDetection": true}}')
    prompt = TEXT * 100 + "word " * 199_000 + script(reply(TEXT + ".", times=50_000))
    result = await bridge("delegate_task", agent=agent, prompt=prompt, wait_sec=200)
    assert result["status"] == "completed", result
    assert any(json.dumps(prompt)[1:-1] in json.dumps(request.body) for request in clis.model.requests)
    assert await bridge.whole(result) == (TEXT + ".") * 50_000
    assert await bridge.whole(result, "prompt") == prompt


@pytest.mark.parametrize(
    ("agent", "steps"),
    [
        ("claude", [tool("Bash", {"command": "sleep 600", "run_in_background": True})]),
        ("claude", [shell("sleep 600 &"), shell("nohup setsid sleep 600 > /dev/null 2>&1 &")]),
        ("claude", [tool("Bash", {"command": "tail -f /dev/null", "timeout": 500})]),
        ("codex", [shell("sleep 600 &"), tool("exec_command", {"cmd": "tail -f /dev/null", "yield_time_ms": 250})]),
    ],
    ids=["asked", "by the shell", "past its time", "codex"],
)
async def test_a_background_command_does_not_hold_a_finished_turn(bridge, project, agent, steps):
    prompt = script(*steps, reply("finished"))
    options = {"sandbox": "workspace-write", "timeout_sec": 30, "wait_sec": 200}
    result = await bridge("delegate_task", agent=agent, prompt=prompt, **options)
    assert (result["status"], result["output"], processes_in(project)) == ("completed", "finished", [])


async def test_gemini_breaking_off_is_not_a_success(bridge, clis):
    (clis.home / ".gemini/settings.json").write_text("{}")  # with its loop detection on
    result = await bridge("delegate_task", agent="gemini", prompt=script(reply(TEXT, times=500)), wait_sec=200)
    assert result["status"] == "failed"
    assert "Loop detected" in result["error"]["message"]


@pytest.mark.parametrize("agent", AGENTS)
async def test_bad_logins_and_spent_quotas_fail_long_before_the_cli_would_stop_retrying(bridge, agent):
    expected = {"AGENT_AUTH_FAILED": fail(401), "AGENT_QUOTA_EXHAUSTED": fail(429, quota=True)}
    if agent == "claude":
        expected |= {"AGENT_QUOTA_EXHAUSTED": fail(400, quota=True), "AGENT_RATE_LIMITED": fail(429)}
    turns = [bridge("delegate_task", agent=agent, prompt=script(step), wait_sec=90) for step in expected.values()]
    results = await asyncio.gather(*turns)
    assert [result["error"]["code"] for result in results] == list(expected), results


@pytest.mark.parametrize("agent", AGENTS)
async def test_a_killed_agent_fails_its_turn_with_the_cause(bridge, clis, project, agent):
    await bridge("delegate_task", agent=agent, prompt=script(wait_for(project / "never")), wait_sec=0)
    await until(lambda: any(request.body for request in clis.model.requests))
    first_of(processes_in(project) + processes_in(bridge.settings.state_dir)).kill()
    killed_at = time.monotonic()
    [message] = (await bridge("wait"))["messages"]
    assert time.monotonic() - killed_at < 10
    assert (message["status"], message["error"]["code"]) == ("failed", "AGENT_KILLED")
    assert "signal 9" in message["error"]["message"]


@pytest.mark.parametrize("agent", ["codex", "claude"])
async def test_a_writer_killed_in_a_command_leaves_only_its_work(bridge, project, agent):
    (project / "shared").mkdir()
    (project / ".gemini").symlink_to("shared")
    (project / ".keep").touch(0o444)
    (project / "work.sh").write_text("for d in .claude .codex .gemini; do mkdir $d; touch $d/x; done; touch .ready")
    before = set(project.iterdir())
    prompt = script(shell("sh work.sh; sleep 600"))
    await bridge("delegate_task", agent=agent, sandbox="workspace-write", prompt=prompt, wait_sec=0)
    await until(lambda: (project / ".ready").exists() or not bridge.local.busy)
    first_of(processes_in(project)).kill()
    await bridge("wait")
    assert set(project.iterdir()) ^ before == {project / ".ready"}
    assert subprocess.run(["git", "status"], cwd=project, capture_output=True).returncode == 0
    assert (processes_in(project), list((project / "shared").iterdir())) == ([], [])


@pytest.mark.parametrize(
    ("agent", "sandbox"), [("codex", "full-access"), ("codex", "workspace-write"), ("claude", "workspace-write")]
)
async def test_cancelling_leaves_no_process_and_a_session_that_resumes(bridge, project, agent, sandbox):
    spawn = "(setsid env -i sleep 600 >/dev/null 2>&1 &); sleep 600 & touch ready; sleep 600"
    prompt = script(shell(spawn), wait_for(project / "never"))
    session = (await bridge("delegate_task", agent=agent, sandbox=sandbox, prompt=prompt, wait_sec=0))["session_id"]
    await until((project / "ready").exists)
    await until(lambda: sum(process.name() == "sleep" for process in processes_in(project)) >= 3)
    assert (await bridge("cancel_turn", session_id=session))["status"] == "canceled"
    assert processes_in(project) == []
    assert [path.name for path in project.iterdir() if path.is_file()] == ["ready"]
    after = await bridge("continue_session", session_id=session, sandbox=sandbox, prompt=script(reply("ok")))
    assert (after["output"], after["continuity"]) == ("ok", "native-resume")


async def test_probes_name_what_is_wrong(bridge, clis):
    agents = {**clis.agents, "claude": {"bin": clis.agents["claude"]["bin"]}}
    bridge.configure({**bridge.config, "agents": agents, "policy": {}})
    codex, claude, gemini, _ = (await bridge("list_agents"))["agents"]
    assert (codex["usable"], codex["sandboxes"]) == (True, ["read-only", "workspace-write"])
    assert "0.177" in codex["version"]
    assert (claude["usable"], claude["auth"]) == (False, "unauthenticated")
    assert gemini["usable"]
    assert gemini["limits"]
    assert (await bridge("delegate_task", agent="claude", prompt="hi"))["error"]["code"] == "AGENT_AUTH_FAILED"


@pytest.mark.parametrize("kind", AGENTS)
async def test_another_id_of_a_kind_is_an_agent_of_its_own(bridge, clis, kind):
    bridge.configure(
        bridge.config | {"agents": {kind: {"enabled": False}, "second": clis.agents[kind] | {"kind": kind}}}
    )
    turn = await bridge("delegate_task", agent="second", prompt=script(reply("Hello")), wait_sec=200)
    assert (turn["agent"], turn["status"], turn["output"]) == ("second", "completed", "Hello")
