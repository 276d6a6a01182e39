import subprocess

import pytest

from tests.rigs.local import running
from tests.rigs.repos import make_repository


@pytest.fixture
def project(tmp_path):
    folder = tmp_path / "café, (v1.0) [x] project"
    subprocess.run(["git", "init", "--quiet", folder], check=True)
    return folder


@pytest.fixture
async def bridge(clis, project):
    async with running(clis.config(project, policy={"sandboxCeiling": "full-access"})) as bridge:
        yield bridge


@pytest.fixture
def plain_project(bridge, clis):
    """In the home folder, beside another. Codex cannot be given rules for a path with brackets."""
    project = make_repository(clis.home / "code/shop")
    bridge.configure({**bridge.config, "allowedRoots": [str(project.parent)]})
    bridge.host = bridge.connect(cwd=project)
    return project
