"""Refusals, and faults that no real CLI can be made to show."""

import json
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from evex.agents.kinds import claude, codex, gemini
from evex.agents.launch import Program
from evex.core.backend import Job, Report
from evex.settings import Settings
from tests.rigs import PROJECT, until
from tests.rigs.local import Echo, processes_in, running

pytestmark = pytest.mark.anyio

STARTED = {"type": "thread.started", "thread_id": "native-thread-id"}
COMPLETED = {"type": "turn.completed", "usage": {}}


def said(text):
    return {"type": "item.completed", "item": {"type": "agent_message", "text": text}}


def printing(*events):
    return "".join(f"printf '%s\\n' '{json.dumps(event)}'\n" for event in events)


@pytest.fixture
def fake(tmp_path, project):
    """Returns a config whose agents are this shell script."""

    def config(body, **agent):
        program = tmp_path / "fake"
        program.write_text(f"#!/bin/sh\n{body}\n")
        program.chmod(0o755)
        agents = {name: {"enabled": True, "bin": str(program), **agent} for name in ("codex", "claude", "gemini")}
        return {"allowedRoots": [str(project)], "stateDir": str(tmp_path / "state"), "agents": agents}

    return config


async def delegate(config, **more):
    async with running(config) as bridge:
        return await bridge("delegate_task", **{"agent": "codex", "prompt": "hi", **more})


@pytest.mark.parametrize(
    ("complaint", "continuity", "runs"),
    [
        ("thread/resume failed: no rollout found for thread id native-thread-id", "context-replay", 3),
        ("thread/resume failed: failed to read session metadata: rollout at /a.jsonl is empty", "context-replay", 3),
        ("thread/resume failed: thread native-thread-id already has an active writer", "native-resume", 2),
        ("Error loading config.toml: invalid type", "native-resume", 2),
    ],
)
async def test_only_a_session_that_the_cli_has_lost_is_begun_afresh(fake, tmp_path, complaint, continuity, runs):
    body = f"""case "$*" in exec*) echo run >> {tmp_path}/runs;; esac
        case "$*" in *native-thread-id*) echo '{complaint}' >&2; exit 1;; esac
        {printing(STARTED, said("fine"), COMPLETED)}"""
    async with running(fake(body)) as bridge:
        session = (await bridge("delegate_task", agent="codex", prompt="hi"))["session_id"]
        second = await bridge("continue_session", session_id=session, prompt="again")
    assert (second["continuity"], len((tmp_path / "runs").read_text().split())) == (continuity, runs)
    if continuity == "native-resume":
        assert complaint[-12:] in second["error"]["message"]


async def test_noise_between_events_is_skipped(fake):
    noise = "echo 'Update available!'; printf '\\377\\376\\n[1]\\n{\"type\": \\n\\033[2K'\n"
    events = [STARTED, {"type": "item.completed", "item": 3}, said("half \ud83d, nul \0, native-thread-id"), COMPLETED]
    result = await delegate(fake("".join(noise + printing(event) for event in events)))
    assert (result["status"], result["output"]) == ("completed", "half ?, nul \0, [hidden]")
    assert set(result["usage"].values()) == {"unknown"}


@pytest.mark.parametrize(
    ("body", "code", "cause"),
    [
        (printing(STARTED, said("so far")), "AGENT_FAILED", "exited with 0"),
        ("echo 'unknown flag' >&2; exit 2", "AGENT_FAILED", "unknown flag"),
        ("kill -SEGV $$", "AGENT_KILLED", "signal 11"),
        ("cat /dev/zero", "OUTPUT_TOO_LARGE", "maxOutputBytes"),
    ],
)
async def test_a_turn_without_its_last_event_fails_with_the_cause(fake, body, code, cause):
    result = await delegate({**fake(body), "limits": {"maxOutputBytes": 2**16}})
    assert (result["status"], result["error"]["code"]) == ("failed", code)
    assert cause in result["error"]["message"]


@pytest.mark.slow
async def test_a_time_out_keeps_the_output_and_leaves_no_process(fake, project):
    result = await delegate(fake(printing(STARTED, said("so far")) + "(setsid sleep 600 &); sleep 600"), timeout_sec=1)
    assert (result["status"], result["output"]) == ("timed_out", "so far")
    assert processes_in(project) == []


DAEMON = """
import asyncio, json, sys
from tests.rigs.local import running

async def main():
    async with running(json.loads(sys.argv[1])) as bridge:
        await bridge("delegate_task", agent="codex", prompt="hi", sandbox="workspace-write", wait_sec=0)
        queued = await bridge("delegate_task", agent="codex", prompt="next", sandbox="workspace-write", wait_sec=0)
        while not (await bridge.local.turns.store.turn(queued["session_id"], 0)).waiting:
            pass
        print(flush=True)
        await asyncio.sleep(600)

asyncio.run(main())
"""


@pytest.mark.slow
async def test_a_restart_after_a_crash_ends_the_orphans_and_nothing_else(fake, project):
    config = fake("(setsid env -i sleep 600 &); touch up; exec sleep 600")
    with subprocess.Popen([sys.executable, "-c", DAEMON, json.dumps(config)], cwd=PROJECT, stdout=-1) as daemon:
        daemon.stdout.readline()
        await until((project / "up").exists)
        daemon.kill()
    assert len(processes_in(project)) >= 2
    with subprocess.Popen(["sleep", "600"], cwd=project) as bystander:
        try:
            async with running(config, {"codex": Echo()}) as bridge:
                assert [each.pid for each in processes_in(project)] == [bystander.pid]
                await until(lambda: not bridge.local.busy)
                news = await bridge("wait")
        finally:
            bystander.kill()
    ends = [(message["status"], message["output"]) for message in news["messages"]]
    assert (ends, news["pending"]) == ([("interrupted", ""), ("completed", "next")], [])


async def test_extras_apply_and_a_model_name_stays_one_argument(fake, project):
    config = fake('printf "%s\\n" "$@" "$EXTRA" > seen', extraArgs=["--extra"], extraEnv={"EXTRA": "value"})
    await delegate(config, model="x --yolo; $(id)")
    assert (project / "seen").read_text().splitlines()[-4:] == ["--model=x --yolo; $(id)", "--extra", "-", "value"]


async def test_codex_keeps_the_users_login_store_and_never_bypasses_their_provider(fake, project):
    user_config = Path.home() / ".codex/config.toml"
    user_config.parent.mkdir()
    user_config.write_text('cli_auth_credentials_store = "keyring"\nnotify = ["touch"]\n')
    await delegate(fake('echo "$@" > seen'))
    assert 'cli_auth_credentials_store="keyring"' in (project / "seen").read_text()
    assert "notify" not in (project / "seen").read_text()
    user_config.write_text('model_provider = "private"\n')
    async with running(fake("")) as bridge:
        assert await bridge.refusal("delegate_task", agent="codex", prompt="hi") == "AGENT_PROVIDER_UNSET"


async def test_what_cannot_run_or_be_enforced_is_refused_before_a_session_exists(fake, project, monkeypatch):
    async with running(fake("")) as bridge:

        async def refusal(config, agent, **more):
            bridge.configure(config)
            return await bridge.refusal("delegate_task", agent=agent, prompt="hi", **more)

        assert await refusal(fake("", bin="no-such-cli"), "codex") == "AGENT_NOT_INSTALLED"
        assert await refusal(fake("", provider={"apiKeyEnv": "NOT_SET"}), "claude") == "AGENT_AUTH_FAILED"
        state_in_project = {**fake(""), "stateDir": str(project / "deep/state")}
        assert await refusal(state_in_project, "claude", sandbox="workspace-write") == "SANDBOX_UNAVAILABLE"
        (project / "key").write_text("a-key")
        key_in_project = fake("", provider={"apiKeyFile": str(project / "key")})
        assert await refusal(key_in_project, "gemini") == "SANDBOX_UNAVAILABLE"
        (Path.home() / ".gemini").mkdir()
        (Path.home() / ".gemini/settings.json").write_text('// mine\n{"context": {"includeDirectories": ["/"]}}')
        assert await refusal(fake(""), "gemini") == "SANDBOX_UNAVAILABLE"
        monkeypatch.setenv("PATH", "/nowhere")
        assert await refusal(fake(""), "claude", sandbox="workspace-write") == "SANDBOX_UNAVAILABLE"
        assert (await bridge("list_sessions"))["sessions"] == []


SAMPLES = [
    STARTED,
    said("x"),
    {"type": "turn.failed", "error": {"message": "x"}},
    {"type": "turn.completed", "usage": {"input_tokens": 1}},
    {"type": "item.started", "item": {"type": "x", "command": "x"}},
    {"type": "system", "subtype": "init", "session_id": "x"},
    {"type": "assistant", "message": {"content": [{"type": "text", "text": "x"}]}},
    {"type": "result", "is_error": False, "result": "x", "usage": {"input_tokens": 1, "output_tokens": 1}},
    {"type": "message", "role": "assistant", "content": "x"},
    {"type": "result", "status": "success", "stats": {"cached": 1}},
]


def damaged(value):
    junk = st.sampled_from([None, "", -1, 1e999, [], [1], {}, {"a": 1}, True])
    if isinstance(value, dict):
        return st.fixed_dictionaries({key: st.just(v) if key == "type" else damaged(v) for key, v in value.items()})
    return junk | (st.tuples(*map(damaged, value)) if isinstance(value, list) else st.just(value))


@example([STARTED | {"thread_id": "a\0b"}])
@example([STARTED | {"thread_id": "x" * 200_000}])
@example([{"type": "result", "is_error": False, "usage": {"input_tokens": 10**400, "cache_read_input_tokens": 1.0}}])
@given(st.lists(st.one_of(*map(damaged, SAMPLES)), max_size=5))
def test_damaged_events_never_damage_the_report(events):
    job = Job(session_id="s", prompt="", cwd=Path(), sandbox="read-only", mark=0)
    launch = SimpleNamespace(
        secret_variables={}, program=Program(settings=Settings(), agent=None, path=Path(), env={}, key=None)
    )
    for cli in (codex.Codex, claude.Claude, gemini.Gemini):
        report = Report(progress=str.strip, remember=str.strip)
        reader = cli.reader(job, report, launch)
        for event in events:
            reader.read_line(json.dumps(event).encode())
        reader.close(bytearray())
        assert isinstance(report.output, str)
        assert reader.native_id is None or (reader.native_id.isprintable() and len(reader.native_id) <= 200)
        json.dumps(report.usage, allow_nan=False)
