"""A keep-alive MCP client that costs far less than any server, since the two share a machine."""

import asyncio
import json
import re

from tests.rigs.bridge import INITIALIZE


class Connection:
    def __init__(self, port, token):
        self._port, self._session = port, b""
        self._head = (
            f"POST /mcp HTTP/1.1\r\nHost: 127.0.0.1:{port}\r\nAuthorization: Bearer {token}\r\n"
            "MCP-Protocol-Version: 2025-11-25\r\nContent-Type: application/json\r\n"
            "Accept: application/json, text/event-stream\r\n"
        ).encode()

    async def __aenter__(self):
        self._reader, self._writer = await asyncio.open_connection("127.0.0.1", self._port, limit=2**22)
        head, _ = await self._post({"id": 0, "method": "initialize", "params": INITIALIZE})
        if session := re.search(rb"mcp-session-id: \S+\r\n", head):
            self._session = session[0]
        await self._post({"method": "notifications/initialized"})
        return self

    async def __aexit__(self, *error):
        self._writer.close()

    async def call(self, tool, **arguments):
        """The body of the reply."""
        return (await self._post({"id": 1, "method": "tools/call", "params": {"name": tool, "arguments": arguments}}))[
            1
        ]

    async def _post(self, message):
        body = json.dumps({"jsonrpc": "2.0", **message}).encode()
        self._writer.write(b"%b%bContent-Length: %d\r\n\r\n%b" % (self._head, self._session, len(body), body))
        head = (await self._reader.readuntil(b"\r\n\r\n")).lower()
        if length := re.search(rb"content-length: (\d+)", head):
            return head, await self._reader.readexactly(int(length[1]))
        body = b""
        while size := int(await self._reader.readline(), 16):
            body += await self._reader.readexactly(size + 2)
        await self._reader.readline()
        return head, body
