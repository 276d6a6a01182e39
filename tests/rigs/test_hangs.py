import subprocess
import sys

import pytest

from tests.rigs import PROJECT

HANGING = """
import asyncio, pytest
pytestmark = pytest.mark.anyio

@pytest.fixture(scope="session")
def anyio_backend():
    return "asyncio", {"use_uvloop": True}

@pytest.fixture
async def stuck_teardown():
    yield
    await asyncio.Event().wait()

async def test_waits():
    await asyncio.Event().wait()

async def test_also_waits_when_cancelled():
    try:
        await asyncio.Event().wait()
    finally:
        await asyncio.Event().wait()

async def test_fails(stuck_teardown):
    assert False

async def test_comes_after():
    await asyncio.sleep(0)
"""


@pytest.mark.slow
def test_a_hang_fails_and_the_next_test_runs(tmp_path):
    (tmp_path / "test_hanging.py").write_text(HANGING)
    argv = [sys.executable, "-m", "pytest", "-q", "-p", "tests.rigs.hangs", "--timeout=2", tmp_path]
    done = subprocess.run(argv, env={"PYTHONPATH": PROJECT}, cwd=tmp_path, capture_output=True, text=True, timeout=120)
    assert "3 failed, 1 passed, 1 error" in done.stdout, done.stdout
