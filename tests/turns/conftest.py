import pytest

from tests.rigs.local import Echo, running


@pytest.fixture
def root(tmp_path):
    (tmp_path / "root").mkdir()
    return tmp_path / "root"


@pytest.fixture
def config(root, tmp_path):
    return {"allowedRoots": [str(root)], "stateDir": str(tmp_path / "state")}


@pytest.fixture
def echo():
    return Echo()


@pytest.fixture
async def bridge(config, echo):
    async with running(config, {"codex": echo, "claude": echo, "gemini": echo}) as bridge:
        yield bridge
