"""An OpenHands that answers at once, so that only the gateway is measured. Mains are idle, and Children running."""

import json
import sys

import uvicorn

MAIN_PREFIX = "aaaaaaaa"
_NOTHING = json.dumps({"items": [], "next_page_id": None}).encode()


def _conversation(identity):
    status = "idle" if identity.startswith(MAIN_PREFIX) else "running"
    facts = {"id": identity, "execution_status": status, "tags": {}, "last_user_message_id": "1", "agent_state": {}}
    return json.dumps(facts | {"agent": {"kind": "ACPAgent", "padding": "x" * 3800}}).encode()  # a real one is 4 KB


async def app(scope, receive, send):
    if scope["type"] == "websocket":
        await receive()
        await send({"type": "websocket.accept"})
        await send({"type": "websocket.send", "text": '{"type": "sync"}'})
        while (await receive())["type"] != "websocket.disconnect":
            pass
        return
    while (await receive()).get("more_body"):
        pass
    last = scope["path"].rpartition("/")[2]
    body = b'{"success": true}' if scope["method"] != "GET" else _NOTHING if last == "search" else _conversation(last)
    headers = [(b"content-type", b"application/json"), (b"content-length", b"%d" % len(body))]
    await send({"type": "http.response.start", "status": 200, "headers": headers})
    await send({"type": "http.response.body", "body": body})


if __name__ == "__main__":
    uvicorn.run(app, port=int(sys.argv[1]), lifespan="off", log_level="error", backlog=4096)
