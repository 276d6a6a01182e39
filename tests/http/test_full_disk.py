import subprocess
import sys
from pathlib import Path

import pytest

from tests.rigs import PROJECT

OWN_MOUNTS = ("unshare", "--map-root-user", "--mount")


@pytest.mark.slow
def test_on_a_full_disk(tmp_path):
    if subprocess.run([*OWN_MOUNTS, "mount", "-t", "tmpfs", "none", tmp_path], capture_output=True).returncode:
        pytest.skip("this machine cannot make a mount namespace")
    tests = Path(__file__).with_name("full_disk.py")
    argv = [*OWN_MOUNTS, sys.executable, "-m", "pytest", "-q", "--basetemp", tmp_path, tests]
    done = subprocess.run(argv, cwd=PROJECT, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout
