import asyncio
import subprocess
import sys

import pytest

from evex.system.locks import locked, try_lock

pytestmark = pytest.mark.anyio

HOLD = """
import pathlib, sys
from evex.system.locks import try_lock
held = try_lock(pathlib.Path(sys.argv[1]))
input("held\\n")
"""


async def test_a_lock_excludes_other_processes_until_its_holder_is_killed(tmp_path):
    path = tmp_path / "locks/one"
    with subprocess.Popen([sys.executable, "-uc", HOLD, path], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
        await asyncio.to_thread(holder.stdout.readline)
        assert try_lock(path) is None
        holder.kill()
    async with locked(path):
        assert try_lock(path) is None
    assert not path.exists()
