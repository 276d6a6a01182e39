import os
import signal
import subprocess

import httpx
import psutil
import pytest

from evex.demo.model import ScriptedModel
from evex.demo.script import mcp, script, shell
from tests.rigs import BIN, TOOLS
from tests.rigs.repos import git, make_repository

pytestmark = pytest.mark.real


def run_demo(scratch, *arguments, on_line=lambda line, demo: None, **variables):
    """Its output, once it is known to have left no process and no file."""
    scratch.mkdir()
    env = {"PATH": os.environ["PATH"], "HOME": os.environ["HOME"], "TMPDIR": str(scratch), **variables}
    argv, shown = [BIN / "evex", "demo", "--cache", TOOLS, *arguments], ""
    with subprocess.Popen(argv, env=env, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True) as demo:
        try:
            for line in demo.stdout:
                shown += line
                on_line(line, demo)
        except BaseException:
            demo.terminate()
            raise
    assert demo.returncode == 0, shown
    assert not [process for process in psutil.process_iter(["cwd"]) if str(scratch) in (process.info["cwd"] or "")]
    assert list(scratch.iterdir()) == []
    return shown


def test_the_scripted_demo_and_its_dashboard(tmp_path):
    with httpx.Client(trust_env=False, follow_redirects=True) as browser:
        links, pages = [], []

        def watch(line, demo):
            if "/sign-in" in line:
                links.append(browser.get(line.split()[-1]).url)
            if "Ctrl-C" in line:
                pages.append(browser.get(links[0]).text)
                demo.send_signal(signal.SIGINT)

        shown = run_demo(tmp_path / "scratch", "--dashboard", on_line=watch, BROWSER="true")
    assert ">greeting</a>" in pages[0]
    for step in ("scripted", "RESULT from 'greeting'", "RECOVERY_WAKE from 'readme'", "Add a greeting", "Describe the"):
        assert step in shown


def test_the_users_own_task_ends_on_a_branch_even_if_the_child_did_not_commit(tmp_path):
    repo = make_repository(tmp_path / "my repo")
    (repo / "README.md").write_text("my own edit")
    checkout = {"repository": "demo/repository", "branch": "evex/fix", "head_sha": git(repo, "rev-parse", "HEAD")}
    mission = {
        "immediate_task": script(shell("echo fixed > fix.txt")),
        "checkout": checkout,
        "allowed_mutations": ["all"],
    }
    task = script(mcp("create_child", task_key="fix", role="writer", mission=mission))
    with ScriptedModel() as model:
        llm = {"LLM_MODEL": "openai/mine", "LLM_API_KEY": "my-key", "LLM_BASE_URL": f"{model.url}/v1"}
        shown = run_demo(tmp_path / "scratch", "--repo", repo, "--task", task, **llm)
    assert "uncommitted edits" in shown
    assert {request.headers["authorization"] for request in model.requests} == {"Bearer my-key"}
    assert git(repo, "show", "evex/fix:fix.txt") == "fixed"
    assert (git(repo, "branch", "--show-current"), git(repo, "status", "--short")) == ("main", "M README.md")
