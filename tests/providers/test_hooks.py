import os
import shutil
import subprocess
import sys

import pytest

from evex.core.ports import Access
from evex.demo.model import ScriptedModel
from evex.demo.openhands import free_port
from evex.openhands.hooks import stop_command


def run_hook(url, programs, folder):
    for name, target in programs.items():
        (folder / name).symlink_to(target)
    (folder / "urllib.py").write_text("raise SystemExit")  # as a checkout might hold
    command = stop_command(Access(url=url, token="", hook_token="evx1_hook", gate=folder))
    env = {"PATH": str(folder), "http_proxy": f"http://127.0.0.1:{free_port()}"}
    done = subprocess.run(["/bin/sh", "-c", command], env=env, cwd=folder, capture_output=True)
    assert (done.returncode, done.stdout, done.stderr) == (0, b"", b"")


@pytest.mark.parametrize(
    "programs", [{"curl": shutil.which("curl")}, {"python3": os.path.realpath(sys.executable)}], ids=["curl", "python"]
)
def test_the_stop_hook_needs_only_one_of_curl_and_python(programs, tmp_path):
    with ScriptedModel() as listener:
        run_hook(listener.url, programs, tmp_path)
    [request] = listener.requests
    assert (request.path, request.headers["authorization"]) == ("/completion-hook", "Bearer evx1_hook")


@pytest.mark.parametrize(
    "programs", [{}, {"python3": os.path.realpath(sys.executable)}], ids=["no client", "no gateway"]
)
def test_the_stop_hook_never_fails(programs, tmp_path):
    run_hook(f"http://127.0.0.1:{free_port()}", programs, tmp_path)
