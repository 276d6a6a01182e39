"""How commands talk to the daemon. It imports none of the server, so that they start quickly."""

import itertools
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Self

from evex.core.errors import EvexError
from mcp_bridge import Json
from mcp_bridge.channel import Channel
from mcp_bridge.framing import dump, notification
from mcp_bridge.link import Dialer


class Client:
    """Starts the daemon if none runs, unless `start` is false. Every refusal is raised as a `EvexError`.

    Print what you received before the `with` block ends: leaving it tells the daemon that the news has arrived.
    """

    def __init__(
        self,
        config: Path | None,
        *,
        progress: Callable[[str], None] = lambda text: None,
        start: bool = True,
        whole_project: bool = False,
    ) -> None:
        self._channel = Channel(Dialer(config, start=start, operator=True, whole_project=whole_project), self._note)
        self._progress = progress
        self._ids = itertools.count()
        self._reply: Json = {}

    def __enter__(self) -> Self:
        client = {"name": "evex", "version": "1"}
        self._request("initialize", {"protocolVersion": "2025-11-25", "capabilities": {}, "clientInfo": client})
        self._send(notification("notifications/initialized"))
        return self

    def __exit__(self, error: object, *details: object) -> None:
        if error is None:
            sys.stdout.flush()
            self._channel.close(all_read=True)
        if self._channel.link:
            self._channel.link.socket.close()

    def call(self, tool: str, /, **arguments: object) -> Json:
        """Call a tool. Arguments that are None are left out."""
        return self._invoke("tools/call", tool, arguments)

    def operate(self, operation: str, /, **arguments: object) -> Json:
        """Ask for one of `evex.web.operations`."""
        return self._invoke("evex/operate", operation, arguments)

    def _invoke(self, method: str, name: str, arguments: Json) -> Json:
        given = {key: value for key, value in arguments.items() if value is not None}
        result = self._request(method, {"name": name, "arguments": given, "_meta": {"progressToken": name}})
        content: Json = result["structuredContent"]
        if result.get("isError"):
            raise EvexError(**content["error"])
        return content

    def _request(self, method: str, params: Json) -> Json:
        self._send({"jsonrpc": "2.0", "id": next(self._ids), "method": method, "params": params})
        while self._channel.pending:
            self._channel.receive()
        if error := self._reply.get("error"):
            ours = error.get("data")
            raise (
                EvexError(**ours)
                if isinstance(ours, dict) and "code" in ours
                else EvexError("REFUSED", error["message"])
            )
        result: Json = self._reply["result"]
        return result

    def _send(self, message: Json) -> None:
        self._channel.send(message, dump(message))

    def _note(self, message: Json, frame: bytes) -> None:
        if "method" not in message:
            self._reply = message
        elif message["method"] == "notifications/progress":
            self._progress(message["params"].get("message", ""))
