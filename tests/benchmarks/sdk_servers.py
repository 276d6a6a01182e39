"""Baselines on the SDK's `MCPServer` at its defaults: `http PORT UPSTREAM`, or `stdio`."""

import sys

from mcp.server.mcpserver import MCPServer

server = MCPServer("baseline", log_level="WARNING")

if sys.argv[1] == "stdio":

    @server.tool()
    def nothing() -> str:
        return "ok"

    server.run()
else:
    import json

    import httpx
    from mcp.server.mcpserver import Context

    upstream = httpx.AsyncClient(base_url=sys.argv[3], timeout=120)

    @server.tool()
    async def send_to_parent(message_key: str, kind: str, summary: str, context: Context) -> dict[str, str]:
        """The five calls that EVEX makes to an idle Main. It verifies no signature and stores nothing."""
        main = "/api/conversations/" + context.request_context.request.headers["authorization"].split()[1]
        (await upstream.get(f"{main}/events/search", params={"source": "user", "body": message_key})).json()
        (await upstream.get(main)).json()
        text = f"{kind}\n{json.dumps({'message_key': message_key, 'summary': summary})}"
        await upstream.post(f"{main}/events", json={"content": [{"type": "text", "text": text}], "run": False})
        if (await upstream.get(main)).json()["execution_status"] == "idle":
            await upstream.post(f"{main}/run")
        return {"message_key": message_key, "status": "delivered"}

    server.run("streamable-http", port=int(sys.argv[2]))
