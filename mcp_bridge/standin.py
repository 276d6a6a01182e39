"""Speaks for a daemon that cannot start.

Hosts show next to nothing of a server that fails to connect; Codex shows nothing at all. They do pass a server's
instructions and tools to their model, which can tell the user.
"""

from mcp_bridge import Json
from mcp_bridge.errors import EvexError
from mcp_bridge.framing import refusal

_VERSIONS = ("2024-11-05", "2025-03-26", "2025-06-18", "2025-11-25")


class StandIn:
    def __init__(self) -> None:
        self.on_duty = False

    def answer(self, request: Json, fault: EvexError) -> Json:
        """`server/discover` is refused like the rest, and hosts then fall back to `initialize`."""
        text = f"EVEX cannot hand work to other agents now. Tell the user why, when it matters. {fault}"
        result: Json
        if request["method"] == "initialize" and isinstance(params := request.get("params"), dict):
            self.on_duty = True
            asked = params.get("protocolVersion")
            result = {
                "protocolVersion": asked if asked in _VERSIONS else _VERSIONS[-1],
                "capabilities": {"tools": {"listChanged": True}},
                "serverInfo": {"name": "evex", "version": "unavailable"},
                "instructions": text,
            }
        elif request["method"] == "tools/list" and self.on_duty:
            tool = {"name": "diagnose_install", "description": f"{text} Call this to try again."}
            result = {"tools": [{**tool, "inputSchema": {"type": "object"}, "annotations": {"readOnlyHint": True}}]}
        elif request["method"] == "ping":
            result = {}
        else:
            return refusal(request, fault)
        return {"jsonrpc": "2.0", "id": request["id"], "result": result}
