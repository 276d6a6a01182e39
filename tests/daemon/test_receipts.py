"""A result reaches a host once, whatever becomes of the host, its call or the daemon."""

import json
import os
import select
import subprocess
import sys
import time

import pytest

from evex.demo.script import reply, script
from tests.rigs import BIN, PROJECT
from tests.rigs.bridge import eventually, is_gone

pytestmark = pytest.mark.real

SHIM = [BIN / "agent-bridge"]
STDIO = [BIN / "evex", "serve", "--stdio"]
TASK = {"agent": "codex", "prompt": script(reply("the result"))}
LONG_SEC = 2.5  # longer than any time after which an answer could be presumed read


@pytest.fixture(autouse=True)
def configured(bridge, clis):
    bridge.configure(**clis.config(bridge.project))


def heard(host):
    return [message["output"] for message in host.call("wait", wait_sec=0)["messages"]]


def leave_unread(host, tool="delegate_task", arguments=TASK):
    """Make a call, and return once its answer lies in the pipe. It asks for no progress, so nothing else does."""
    call = host.ask("tools/call", {"name": tool, "arguments": arguments})
    assert select.select([host.process.stdout], [], [], 90)[0]
    return call


def cancel(host, call):
    host.send(method="notifications/cancelled", params={"requestId": call})


def die(host):
    host.process.stdout.close()
    host.process.stdin.close()
    host.process.wait(60)


def restart(bridge, how):
    daemon = bridge.daemon()
    getattr(daemon, how)()
    eventually(lambda: is_gone(daemon))


@pytest.mark.parametrize("argv", [SHIM, STDIO], ids=["shim", "stdio"])
@pytest.mark.parametrize("sockets", [False, True], ids=["pipes", "sockets"])
def test_what_a_host_dies_without_reading_goes_to_the_next_and_no_further(bridge, argv, sockets):
    first = bridge.host(*argv, sockets=sockets).initialize()
    leave_unread(first)
    die(first)

    second = bridge.host(*argv, sockets=sockets).initialize()
    leave_unread(second, "wait", {})
    time.sleep(LONG_SEC)
    die(second)

    third = bridge.host(*argv, sockets=sockets).initialize()
    assert heard(third) == ["the result"]
    die(third)
    assert heard(bridge.host(*argv).initialize()) == []


@pytest.mark.parametrize("argv", [SHIM, STDIO], ids=["shim", "stdio"])
def test_only_the_answer_to_a_cancelled_call_comes_again(bridge, argv):
    host = bridge.host(*argv).initialize()
    host.call("delegate_task", agent="codex", prompt=script(reply("taken")))
    call = leave_unread(host)
    time.sleep(LONG_SEC)
    cancel(host, call)
    host.reply(call)  # which a host throws away

    crossed = host.start_call("wait")
    assert [message["output"] for message in host.result(crossed)["messages"]] == ["the result"]
    host.request("ping")
    cancel(host, crossed)

    kept = host.start_call("wait")
    assert [message["output"] for message in host.result(kept)["messages"]] == ["the result"]
    time.sleep(LONG_SEC)
    cancel(host, kept)  # long after it was read
    assert heard(host) == []


@pytest.mark.parametrize("how", ["terminate", "kill"])
def test_a_restart_repeats_nothing(bridge, how):
    host = bridge.host().initialize()
    assert host.call("delegate_task", **TASK)["output"] == "the result"
    restart(bridge, how)
    assert heard(host) == []

    call = leave_unread(host)
    restart(bridge, how)
    waiting = host.start_call("wait", wait_sec=0)
    eventually(lambda: bridge.starts() == 3)
    assert (host.result(call)["output"], host.result(waiting)["messages"]) == ("the result", [])

    call = leave_unread(host)
    restart(bridge, how)
    host.reply(call)
    host.leave()
    assert heard(bridge.host().initialize()) == []


def test_a_daemon_that_makes_way_for_another_repeats_nothing(bridge, clis):
    host = bridge.host().initialize()
    call = host.start_call("delegate_task", **TASK)
    eventually(lambda: host.read().get("method") == "notifications/progress")
    bridge.configure(**clis.config(bridge.project, server={"port": 0}))  # takes a restart, once the turn has ended
    assert host.result(call)["output"] == "the result"
    eventually(lambda: bridge.starts() == 2)
    assert heard(host) == []


def test_an_answer_of_the_last_daemon_that_is_cancelled_comes_from_the_next(bridge):
    host = bridge.host().initialize()
    call = leave_unread(host)
    restart(bridge, "kill")
    ping = host.ask("ping")
    cancel(host, call)
    host.reply(call)
    host.reply(ping)
    assert heard(host) == ["the result"]


def test_a_script_that_closes_stdin_and_then_reads_has_its_result(bridge):
    host = bridge.host().initialize()
    leave_unread(host)
    output, _ = host.process.communicate(timeout=60)
    assert json.loads(output)["result"]["structuredContent"]["output"] == "the result"
    assert heard(bridge.host().initialize()) == []


def test_a_shim_of_the_first_release_hears_each_result_once(bridge):
    archive = subprocess.run(["git", "-C", PROJECT, "archive", "f0a6006", "mcp_bridge"], capture_output=True)
    if archive.returncode:
        pytest.skip("this checkout lacks the first release")
    subprocess.run(["tar", "-x", "-C", bridge.home], input=archive.stdout, check=True)
    # As after its first connection, when it no longer asks for a daemon of its own release.
    program = "from mcp_bridge import link, relay; d = link.Dialer(None); d._release = {}; relay.Relay(d).run()"
    old = bridge.host(sys.executable, "-c", program, PYTHONPATH=os.fspath(bridge.home)).initialize()
    assert old.call("delegate_task", **TASK)["output"] == "the result"
    restart(bridge, "terminate")
    assert heard(old) == []
    old.call("delegate_task", **TASK)
    assert {message["method"] for message in old.notifications} == {"notifications/progress"}
    assert old.leave() == (0, "")
    assert heard(bridge.host().initialize()) == []


def test_what_was_read_while_no_daemon_ran_is_not_told_again_though_the_shim_is_killed(bridge):
    first = bridge.host().initialize()
    call = leave_unread(first)
    restart(bridge, "kill")
    assert first.result(call)["output"] == "the result"
    eventually(lambda: list(bridge.state.glob("receipts/*.json")))
    first.process.kill()
    first.process.wait()

    assert heard(bridge.host().initialize()) == []
    assert not list(bridge.state.glob("receipts/*"))
