"""Passes MCP messages from stdin to EVEX, past any proxy. It runs on the OpenHands server, on a bare Python."""

import json
import os
import sys
import threading
from urllib.error import HTTPError
from urllib.request import ProxyHandler, Request, build_opener

_WRITING = threading.Lock()


def pass_on(url: str, line: bytes) -> None:
    message = json.loads(line)
    headers = {"Content-Type": "application/json", "Accept": "application/json, text/event-stream"}
    request = Request(url, line, {**headers, "Authorization": os.environ["EVEX_AUTHORIZATION"]})
    try:
        with build_opener(ProxyHandler({})).open(request, timeout=600) as response:
            body = response.read()
        answers = [body] if body[:1] == b"{" else [row[5:] for row in body.splitlines() if row.startswith(b"data:")]
    except OSError as error:
        said = error.read(1000).decode(errors="replace") if isinstance(error, HTTPError) else str(error)
        fault = {"jsonrpc": "2.0", "id": message.get("id"), "error": {"code": -32603, "message": said}}
        answers = [json.dumps(fault).encode()] if "id" in message else []
    with _WRITING:
        sys.stdout.buffer.writelines(answer.strip() + b"\n" for answer in answers if answer.strip())
        sys.stdout.buffer.flush()


if __name__ == "__main__":
    for line in sys.stdin.buffer:
        threading.Thread(target=pass_on, args=(sys.argv[1], line)).start()
