"""The real shim and daemon, and a bare MCP host that shows every byte."""

import json
import os
import re
import select
import shutil
import socket
import subprocess
import sys
import time
from contextlib import suppress
from itertools import count
from pathlib import Path

import psutil
import pytest
from mcp import Client, StdioServerParameters

from tests.rigs import BIN
from tests.rigs.clis import CLI_BIN
from tests.rigs.leaks import assert_no_secret

INITIALIZE = {"protocolVersion": "2025-11-25", "capabilities": {}, "clientInfo": {"name": "test", "version": "1"}}


def eventually(condition, timeout=90):
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        assert time.monotonic() < deadline, f"still waiting after {timeout} s"
        time.sleep(0.02)
    return value


def is_gone(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE and process.num_threads() == 1
    except psutil.NoSuchProcess:
        return True


class Host:
    def __init__(self, argv, env, cwd, sockets=False):
        """With `sockets`, stdout is a socket, as Node gives its children."""
        pipe = subprocess.PIPE
        ours, theirs = socket.socketpair()
        with ours, theirs:
            pipes = {"stdin": pipe, "stdout": theirs if sockets else pipe, "stderr": pipe}
            self.process = subprocess.Popen(argv, env=env, cwd=cwd, bufsize=0, **pipes)
            self.process.stdout = self.process.stdout or os.fdopen(ours.detach(), "rb", 0)
        self.notifications = []
        self._ids = count(1)
        self._unread = b""

    def write(self, data):
        rest = memoryview(data)
        while rest:
            rest = rest[self.process.stdin.write(rest) :]

    def send(self, **message):
        self.write(json.dumps({"jsonrpc": "2.0", **message}).encode() + b"\n")

    def ask(self, method, params=None):
        self.send(id=(request_id := next(self._ids)), method=method, params=params or {})
        return request_id

    def read(self):
        while b"\n" not in self._unread:
            assert select.select([self.process.stdout], [], [], 120)[0], "no answer"
            data = self.process.stdout.read(2**16)
            assert data, self.process.stderr.read()
            self._unread += data
        line, _, self._unread = self._unread.partition(b"\n")
        assert_no_secret(line.decode(), "an answer")
        return json.loads(line)

    def reply(self, request_id):
        while "method" in (message := self.read()):
            self.notifications.append(message)
        assert message["id"] == request_id, message
        return message

    def request(self, method, params=None):
        return self.reply(self.ask(method, params))

    def initialize(self):
        assert "result" in (reply := self.request("initialize", INITIALIZE)), reply
        self.send(method="notifications/initialized")
        return self

    def fault(self):
        """Why this host is not served."""
        reply = self.request("initialize", INITIALIZE)
        return reply["error"]["data"] if "error" in reply else self.call("diagnose_install")["error"]

    def tools(self):
        return {tool["name"] for tool in self.request("tools/list")["result"]["tools"]}

    def start_call(self, tool, /, **arguments):
        return self.ask("tools/call", {"name": tool, "arguments": arguments, "_meta": {"progressToken": tool}})

    def result(self, request_id):
        return self.reply(request_id)["result"]["structuredContent"]

    def call(self, tool, /, **arguments):
        return self.result(self.start_call(tool, **arguments))

    def leave(self):
        """Close stdin, as a host does, and return the exit code and what went to stderr."""
        _, errors = self.process.communicate(timeout=60)
        return self.process.returncode, errors.decode()


class Bridge:
    """A home folder with a config and a project. Leaving it ends whatever it started."""

    def __init__(self, home):
        self.home = home
        self.state = home / ".agent-bridge"
        self.config = self.state / "config.json"
        self.project = home / "project"
        path = os.pathsep.join([str(CLI_BIN), os.path.dirname(shutil.which("node")), os.defpath])
        self.env = {"HOME": str(home), "PATH": path, "LANG": "C.UTF-8"}
        self._processes = []
        self.state.mkdir(mode=0o700, exist_ok=True)
        self.project.mkdir(exist_ok=True)

    def __enter__(self):
        return self

    def __exit__(self, *error):
        for process in self._processes:
            with process:
                process.kill()
        for lock in self.home.rglob("daemon.lock"):
            if daemon := self.daemon(lock.parent):
                with suppress(psutil.NoSuchProcess):
                    daemon.terminate()
                eventually(lambda daemon=daemon: is_gone(daemon))
        own_keys = [key for file in self.state.glob("*.key") if len(key := file.read_text(errors="replace")) == 64]
        for log in self.home.rglob("daemon.log"):
            assert_no_secret(log.read_text(errors="replace"), log, *own_keys)

    def configure(self, **values):
        self.config.write_text(json.dumps({"allowedRoots": [str(self.project)], **values}))
        return self

    def host(self, *argv, cwd=None, sockets=False, **env):
        host = Host(argv or [BIN / "agent-bridge"], {**self.env, **env}, cwd or self.project, sockets)
        self._processes.append(host.process)
        return host

    def client(self, **options):
        """The SDK's own client, through the shim."""
        shim = StdioServerParameters(command=str(BIN / "agent-bridge"), env=self.env, cwd=self.project)
        return Client(shim, **options)

    def start(self, *arguments, stdin=subprocess.DEVNULL, **env):
        """Start an `evex` command."""
        pipes = {"stdin": stdin, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        argv = [BIN / "evex", *map(str, arguments)]
        process = subprocess.Popen(argv, env={**self.env, **env}, cwd=self.project, text=True, **pipes)
        self._processes.append(process)
        return process

    def run(self, *arguments, stdin="", **env):
        process = self.start(*arguments, stdin=subprocess.PIPE, **env)
        stdout, stderr = process.communicate(stdin, timeout=180)
        assert_no_secret(stderr if arguments[0] == "mint" else stdout + stderr, "a command's output")
        return subprocess.CompletedProcess(process.args, process.returncode, stdout, stderr)

    def set_up(self, *arguments):
        """Run `evex setup` without its trials, which are several real turns and have tests of their own."""
        program = "import evex.cli.commands.setup as s, evex.cli; s._try_sandboxes = lambda _: []; evex.cli.main()"
        argv = [sys.executable, "-c", program, "setup", *arguments, "--apply"]
        subprocess.run(argv, env=self.env, cwd=self.project, check=True)

    def daemon(self, state=None):
        """The process that holds the lock, if any does."""
        lock = (state or self.state) / "daemon.lock"
        with suppress(FileNotFoundError, psutil.Error):
            if found := re.search(r"\d+", lock.read_text()):
                process = psutil.Process(int(found[0]))
                return process if str(lock) in [file.path for file in process.open_files()] else None
        return None

    def events(self):
        """What the daemon has logged."""
        lines = (self.state / "daemon.log").read_text().splitlines()
        return [json.loads(line) for line in lines if line.startswith("{")]

    def starts(self):
        return sum(event["event"] == "serving" for event in self.events())


@pytest.fixture
def bridge(own_environment):
    with Bridge(Path.home()) as rig:
        yield rig.configure()
