import json
import os
import sys
import zipfile
from pathlib import Path

import pytest

from tests.rigs import PROJECT, TOOLS
from tests.rigs.bridge import Bridge
from tests.rigs.shipping import INSTALLING, UV, copy_project, lay_traps, offline, project_files, run

pytestmark = [pytest.mark.online, pytest.mark.timeout(600)]


def use(commands, demo):
    with Bridge(Path.home()).configure() as bridge:
        lay_traps(bridge.project)
        about = bridge.host(f"{commands}/agent-bridge").initialize().call("get_creator_status")["diagnostics"]
        assert Path(about["python"]).is_relative_to(Path(commands).parent)
        here = {"cwd": bridge.project, "env": bridge.env}
        assert json.loads(run(f"{commands}/evex", "status", "--json", **here))["daemon"]["pid"] == bridge.daemon().pid
        doctor = bridge.host(f"{commands}/agent-bridge", "--doctor").process.communicate()
        assert b"release" in doctor[0], doctor
        if demo:
            assert "RESULT from 'greeting'" in run(f"{commands}/evex", "demo", "--cache", TOOLS, **here)


def test_a_wheel_holds_every_file_and_works_with_pip(tmp_path):
    run(UV, "build", copy_project(tmp_path / "source"), "--out-dir", tmp_path, env=INSTALLING)  # by way of the sdist
    [wheel] = tmp_path.glob("*.whl")
    packed = {name for name in zipfile.ZipFile(wheel).namelist() if ".dist-info/" not in name}
    assert packed == {name.removeprefix("app/") for name in project_files() if name.startswith(("app/", "mcp_bridge/"))}

    run(sys.executable, "-m", "venv", tmp_path / "venv")
    pinned = ["--constraint", PROJECT / "constraints.txt"]
    run(tmp_path / "venv/bin/pip", "install", "--no-compile", *pinned, wheel, env=INSTALLING)
    offline(use, tmp_path / "venv/bin", "")


def test_a_git_url_works_with_uv_tool(tmp_path):
    url = f"git+{copy_project(tmp_path / 'source').as_uri()}"
    folders = {"UV_TOOL_DIR": os.fspath(tmp_path / "tools"), "UV_TOOL_BIN_DIR": os.fspath(tmp_path / "bin")}
    run(UV, "tool", "install", "--constraint", PROJECT / "constraints.txt", url, env=INSTALLING | folders)
    offline(use, tmp_path / "bin", "demo")
