import subprocess

import pytest

from tests.rigs.local import running


@pytest.fixture
def project(tmp_path):
    folder = tmp_path / "café, (v1.0) [x] project"
    subprocess.run(["git", "init", "--quiet", folder], check=True)
    return folder


@pytest.fixture
async def bridge(clis, project):
    async with running(clis.config(project, policy={"sandboxCeiling": "full-access"})) as bridge:
        yield bridge
