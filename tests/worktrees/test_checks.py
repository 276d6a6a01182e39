import asyncio
import os
import shutil
import socket
import subprocess
import sys
from contextlib import aclosing
from functools import partial
from pathlib import Path

import pytest

from evex.core.errors import EvexError, Unavailable
from evex.core.worktrees import CheckRun
from evex.demo.openhands import free_port
from evex.openhands.checks import run_check
from evex.openhands.client import OpenHandsClient
from tests.rigs import until
from tests.rigs.indexes import Server
from tests.rigs.repos import commit, write

pytestmark = [pytest.mark.anyio, pytest.mark.slow]


async def run(place, worktree, **checks):
    place.config["checks"] = {k: ["sh", "-c", v] if isinstance(v, str) else v for k, v in checks.items()}
    return {check.name: check for check in (await place.evidence(worktree, checks=list(checks))).checks}


async def test_checks_see_the_commit_and_leave_no_trace(place):
    worktree = await place.prepare()
    commit(worktree.path, {"new": "committed"})
    write(worktree.path, {"new": "uncommitted", "deps.log": "ignored"})
    before = await place.worktrees.fingerprint(worktree)

    results = await run(
        place,
        worktree,
        build="cat new > built && rm README.md && git status --short --ignored",
        test="cat built; echo ' broken' >&2; exit 3",
        missing=["no-such-program"],
    )

    assert (results["build"].passed, results["build"].output) == (True, " D README.md\n?? built\n")
    assert (results["test"].exit_code, results["test"].output) == (3, "committed broken\n")
    assert results["test"].could_not_run is None
    assert "not found" in results["missing"].could_not_run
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


async def test_a_check_may_use_colours_and_its_output_has_none(place):
    assert await place.run(await place.prepare(), r"printf '\033[1;31m%s\033[0m' ${NO_COLOR-red}") == "red"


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
    await place.worktrees.require_checks(place.sample.origin, ["test"])
    with pytest.raises(EvexError, match="This project has: test"):
        await place.prepare(checks=["rm -rf"])
    assert not list(place.root.glob("delivery/*"))

    worktree = await place.prepare()
    for program in ("git", "cp", "true"):
        os.symlink(shutil.which(program), tmp_path / program)
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(EvexError, match="SANDBOX_UNAVAILABLE"):
        await place.worktrees.require_checks(place.sample.origin, ["test"])
    [result] = (await place.evidence(worktree, checks=["test"])).checks
    assert (result.passed, result.could_not_run[:19]) == (False, "SANDBOX_UNAVAILABLE")


async def test_a_server_that_is_away_is_not_a_failed_check(place):
    async def runner(argv, cwd, timeout_sec):
        raise Unavailable("OPENHANDS_UNAVAILABLE", "It is restarting.")

    place.config["checks"] = {"test": ["true"]}
    with pytest.raises(Unavailable):
        await place.evidence(await place.prepare(), checks=["test"], runner=runner)


async def test_files_that_come_and_go_in_the_worktree_fail_no_check(place):
    worktree = await place.prepare()
    commit(worktree.path, {f"src/{number % 80}/{number}": "" for number in range(8000)})
    churn = "while :; do for f in .bashrc .zshrc .profile; do : > $f; chmod 444 $f; done; rm -f .*rc .profile; done"
    with subprocess.Popen(["sh", "-c", churn], cwd=worktree.path) as placeholders:
        try:
            results = [(await run(place, worktree, ok=["true"]))["ok"] for _ in range(4)]
        finally:
            placeholders.kill()

    assert [(result.passed, result.could_not_run) for result in results] == [(True, None)] * 4


async def test_a_check_has_the_users_copied_files_as_they_were_and_no_other_ignored_file(place):
    user = place.sample.origin
    commit(
        user,
        {".gitignore": ".env\n*.log\nlocal/\n", ".worktreeinclude": "\ufeff# mine\r\nlocal/\r\n!*.tmp\r\nplain\r\n"},
    )
    write(user, {".env": "users ", "local/a.json": "included", "other.log": "", "plain": "not ignored"})
    worktree = await place.prepare_by_path()
    assert {path.name for path in worktree.path.glob("*")} & {"local", "other.log", "plain"} == {"local"}
    write(worktree.path, {".env": "childs", "own.log": ""})
    write(user, {".env": "later"})

    assert (
        await place.run(worktree, "cat .env local/a.json; echo spoiled > .env; ls *.log 2> /dev/null; true")
        == "users included"
    )
    assert await place.run(worktree, "cat .env") == "users "
    assert (await place.evidence(worktree)).left_out == ("ignored: .env", "ignored: own.log")


async def test_checks_and_setups_take_turns(place):
    running, most = set(), 0

    async def runner(argv, cwd, timeout_sec):
        nonlocal most
        running.add(cwd)
        most = max(most, len(running))
        await until(lambda: most >= 2)
        await asyncio.sleep(0.05)  # room for a third to come in, if it could
        running.remove(cwd)
        return CheckRun(0, "")

    place.config |= {"checks": {"test": ["true"]}, "limits": {"maxConcurrentChecks": 2}}
    place.configure("acme/app", setup=[["true"]])
    worktrees, made = place.worktrees, [await place.prepare(f"c{number}") for number in range(6)]
    heads = [commit(worktree.path, {"package.json": worktree.branch}) for worktree in made]

    done = await asyncio.gather(*(worktrees.check(*each, ["test"], runner) for each in zip(made, heads, strict=True)))

    assert (most, [checked.results[0].passed for checked in done]) == (2, [True] * 6)


async def test_checks_have_their_own_loopback_and_the_hosts_that_the_project_grants(place):
    serve = "import socket, time; s = socket.create_server(('127.0.0.1', 8123)); time.sleep(0.5); print('served')"
    place.config["checks"] = {"serve": [os.path.realpath(sys.executable), "-c", serve]}
    worktrees = [await place.prepare(name) for name in "ab"]
    both = await asyncio.gather(*(place.evidence(worktree, checks=["serve"]) for worktree in worktrees))
    assert [evidence.checks[0].output for evidence in both] == ["served\n"] * 2

    with Server() as server:
        place.configure("acme/app", network=["localhost"])
        fetch = f"curl -s --noproxy '' localhost:{server.port}/named {server.url}/other"
        assert (await place.run(worktrees[0], fetch), server.paths) == ("reached", ["/named"])
        own = "python3 -m http.server 8123 2> /dev/null >&2 & curl -s --retry 5 --retry-connrefused"
        assert await place.run(worktrees[0], f"{own} 127.0.0.1:8123/README.md") == "# Sample\n"


@pytest.mark.real
@pytest.mark.parametrize(
    "serve",
    [
        [sys.executable, "-c", "import socket, time; s = socket.create_server(('', PORT)); time.sleep(0.5)"],
        ["node", "-e", "require('net').createServer().listen(PORT, () => setTimeout(process.exit, 500))"],
    ],
)
async def test_checks_that_share_the_servers_loopback_take_turns_on_a_fixed_port(place, openhands, serve):
    port = free_port()
    place.config["checks"] = {"serve": [shutil.which(serve[0]), serve[1], serve[2].replace("PORT", str(port))]}
    worktrees, made = place.worktrees, [await place.prepare(name) for name in "abc"]

    async with aclosing(OpenHandsClient(openhands.url, openhands.api_key)) as client:

        async def check(worktree):
            checked = await worktrees.check(worktree, worktree.base_sha, ["serve"], partial(run_check, client))
            return checked.results[0].verdict

        assert await asyncio.gather(*map(check, made)) == ["passed"] * 3
        with socket.create_server(("", port)):
            assert (await check(made[0])).startswith("could not run, because a port that it needs is taken")
