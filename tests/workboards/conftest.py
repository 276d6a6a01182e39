import pytest

from tests.rigs.boards import Boards


@pytest.fixture
async def rig(tmp_path):
    async with Boards(tmp_path).running() as rig:
        yield rig
