"""An MCP host that is always in `wait`, through the real shim, and is replaced whenever it dies."""

import asyncio
import json
import time
from itertools import count

from tests.rigs import BIN
from tests.rigs.bridge import INITIALIZE
from tests.rigs.gateway import Main, Refused


class Connection:
    def __init__(self, process, on_result):
        self.process, self.calls, self.ids = process, {}, count(1)
        self.reading = asyncio.create_task(self.read(on_result))

    def send(self, **message):
        self.process.stdin.write(json.dumps({"jsonrpc": "2.0", **message}).encode() + b"\n")

    async def request(self, method, params):
        if self.reading.done():
            raise ConnectionError
        answer = self.calls[request_id := next(self.ids)] = asyncio.get_running_loop().create_future()
        self.send(id=request_id, method=method, params=params)
        await asyncio.wait([answer, self.reading], return_when=asyncio.FIRST_COMPLETED)
        if not answer.done() or "error" in answer.result():
            raise ConnectionError(answer.done() and answer.result())
        return answer.result()["result"]

    async def read(self, on_result):
        while (line := await self.process.stdout.readline()).endswith(b"\n"):
            if "method" not in (message := json.loads(line)):
                on_result(message.get("result", {}).get("structuredContent", {}))
                self.calls.pop(message["id"]).set_result(message)

    async def die(self):
        """As when only the host is killed: its ends of the pipes close, and the shim is left to itself."""
        output = self.process._transport.get_pipe_transport(1)
        output.close()  # what it had taken from the pipe is still dealt with, and then `reading` ends
        self.process.stdin.transport.abort()
        await asyncio.wait([self.reading])

    async def kill(self):
        self.reading.cancel()  # first: a host that has died reads nothing more
        if self.process.returncode is None:
            self.process.kill()
        await self.process.wait()


class HostMain(Main):
    def __init__(self, bridge):
        self.bridge, self.id, self._child_agent = bridge, "host", None
        self.connection, self.connecting = None, asyncio.Lock()
        self.orphans = []  # connections whose host has died
        self.heard = []  # each message that any of the hosts has read, and when

    def checkout(self, task_key):
        return {"repository": str(self.bridge.project)}

    async def call(self, tool, /, **arguments):
        result = await (await self.connected()).request("tools/call", {"name": tool, "arguments": arguments})
        if result.get("isError"):
            raise Refused(result["structuredContent"]["error"])
        return result["structuredContent"]

    async def connected(self):
        async with self.connecting:
            if not self.connection or self.connection.reading.done():
                await self.kill()
                options = {"env": self.bridge.env, "cwd": self.bridge.project, "limit": 2**24}
                pipes = {"stdin": asyncio.subprocess.PIPE, "stdout": asyncio.subprocess.PIPE}
                shim = await asyncio.create_subprocess_exec(BIN / "agent-bridge", **pipes, **options)
                self.connection = Connection(shim, self.take_news)
                try:
                    await self.connection.request("initialize", INITIALIZE)
                except ConnectionError:
                    await self.kill()
                    raise
                self.connection.send(method="notifications/initialized")
            return self.connection

    def take_news(self, result):
        self.heard += [(time.monotonic(), message) for message in result.get("messages", [])]

    async def die(self):
        async with self.connecting:
            if connection := self.connection:
                self.connection = None
                self.orphans.append(connection)
                await connection.die()

    async def close(self):
        for connection in filter(None, [self.connection, *self.orphans]):
            await connection.kill()

    async def kill(self):
        if self.connection:
            await self.connection.kill()

    async def received(self):
        """Each message once. `repeats` has the rest."""
        return list({identity(message): message for _, message in self.heard}.values())

    def repeats(self):
        """Each message that was read again, with the time at which it had last been read."""
        last_read = {}
        for at, message in self.heard:
            if (key := identity(message)) in last_read:
                yield last_read[key], message
            last_read[key] = at


def identity(message):
    return message.get("message_id") or json.dumps(message, sort_keys=True)
