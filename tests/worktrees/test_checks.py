import os
import shutil
import socket
import subprocess
import sys
from pathlib import Path

import pytest

from evex.core.errors import EvexError, Unavailable
from evex.core.worktrees import CheckRun
from tests.rigs.repos import write

pytestmark = [pytest.mark.anyio, pytest.mark.slow]


async def run(place, worktree, **checks):
    place.config["checks"] = {k: ["sh", "-c", v] if isinstance(v, str) else v for k, v in checks.items()}
    return {check.name: check for check in (await place.evidence(worktree, checks=list(checks))).checks}


async def test_checks_see_the_work_and_leave_no_trace(place):
    worktree = await place.prepare()
    write(worktree.path, {"new": "uncommitted", "deps.log": "ignored"})
    before = await place.worktrees.fingerprint(worktree)

    results = await run(
        place,
        worktree,
        build="cat new deps.log > built && rm README.md && git status --short && pwd",
        test="cat built; echo ' broken' >&2; exit 3",
        missing=["no-such-program"],
    )

    assert (results["build"].passed, results["build"].output) == (
        True,
        f" D README.md\n?? built\n?? new\n{worktree.path}\n",
    )
    assert (results["test"].exit_code, results["test"].output) == (3, "uncommittedignored broken\n")
    assert not results["missing"].passed
    assert "no-such-program" in results["missing"].output
    assert await place.worktrees.fingerprint(worktree) == before
    assert list(worktree.path.parent.iterdir()) == [worktree.path]


async def test_the_sandbox_confines_writes_and_hides_secrets(place, monkeypatch):
    worktree, other = await place.prepare(), await place.prepare("other")
    monkeypatch.setenv("EVEX_MESSAGING_SECRET", "MARKER")
    secrets = [Path.home() / ".ssh/id", place.root / "state/key", place.sample.origin / ".env", other.path / ".env"]
    for file in secrets:
        write(file.parent, {file.name: "MARKER"})
    with (worktree.mirror / "config").open("a") as config:
        config.write("# MARKER\n")
    files = " ".join(f"'{file}'" for file in [*secrets, worktree.mirror / "config"])
    targets = [worktree.mirror / "planted", other.path / "planted", Path.home() / "planted"]

    results = await run(
        place,
        worktree,
        read=f"(env; cat {files}) 2>/dev/null | grep -c MARKER",
        write="; ".join(f"touch '{target}'" for target in targets),
        granted={"command": ["sh", "-c", f"cat {files} 2>/dev/null | grep -o MARKER"], "readable": [place.root]},
    )

    assert results["read"].output == "0\n"
    assert not any(target.exists() for target in targets)
    assert results["granted"].output == "MARKER\n" * 2  # neither the state folder nor the mirror's config


async def test_the_network_is_closed_unless_the_check_allows_it(place):
    with socket.create_server(("127.0.0.1", 0)) as server:
        connect = [sys.executable, "-Sc", f"import socket; socket.create_connection({server.getsockname()})"]
        results = await run(place, await place.prepare(), closed=connect, opened={"command": connect, "network": True})

    assert "ConnectionRefusedError" in results["closed"].output
    assert results["opened"].passed


async def test_time_and_output_are_bounded_and_the_end_is_kept(place):
    results = await run(
        place,
        await place.prepare(),
        loud="yes | head -c 50000000; echo the end; false",
        slow={"command": ["sh", "-c", "echo started; sleep 600"], "timeoutSec": 1},
    )

    assert results["loud"].output.startswith("[cut]")
    assert results["loud"].output.endswith("the end\n")
    assert (results["slow"].passed, results["slow"].timed_out, results["slow"].output) == (False, True, "started\n")


async def test_a_runner_is_given_the_command_and_a_copy(place):
    async def runner(argv, cwd, timeout_sec):
        done = subprocess.run(argv, cwd=cwd, capture_output=True, text=True, timeout=timeout_sec)
        return CheckRun(done.returncode, done.stdout, False)

    place.config["checks"] = {
        "test": {"command": ["sh", "-c", "echo $MODE; git rm -q README.md"], "env": {"MODE": "ci"}}
    }
    worktree = await place.prepare()

    (result,) = (await place.evidence(worktree, checks=["test"], runner=runner)).checks

    assert (result.passed, result.output) == (True, "ci\n")
    assert not (await place.evidence(worktree)).dirty


async def test_unknown_checks_and_a_missing_sandbox_are_refused(place, monkeypatch, tmp_path):
    place.config["checks"] = {"test": ["true"]}
    await place.worktrees.require_checks(["test"], sandboxed=True)
    with pytest.raises(EvexError, match="The config has: test"):
        await place.worktrees.require_checks(["rm -rf"], sandboxed=False)

    worktree = await place.prepare()
    for program in ("git", "cp", "true"):
        os.symlink(shutil.which(program), tmp_path / program)
    monkeypatch.setenv("PATH", str(tmp_path))
    await place.worktrees.require_checks(["test"], sandboxed=False)
    with pytest.raises(EvexError, match="SANDBOX_UNAVAILABLE"):
        await place.worktrees.require_checks(["test"], sandboxed=True)
    assert not (await place.evidence(worktree, checks=["test"])).checks[0].passed


async def test_a_server_that_is_away_is_not_a_failed_check(place):
    async def runner(argv, cwd, timeout_sec):
        raise Unavailable("OPENHANDS_UNAVAILABLE", "It is restarting.")

    place.config["checks"] = {"test": ["true"]}
    with pytest.raises(Unavailable):
        await place.evidence(await place.prepare(), checks=["test"], runner=runner)
