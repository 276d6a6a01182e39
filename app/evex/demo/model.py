"""A loopback server that stands in for a model and follows scripts."""

import json
import os
import shlex
import threading
import uuid
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any, Protocol, Self

from evex.core.model import Json
from evex.demo.script import ModelHistory, ScriptStep, remaining_steps


@dataclass(frozen=True)
class ModelRequest:
    path: str
    headers: dict[str, str]
    body: Json


# An HTTP status, and a JSON body or a list of server-sent events.
Answer = tuple[int, Json | list[Json]]


class Dialect(Protocol):
    """One vendor's wire format."""

    def serves(self, path: str) -> bool: ...

    def history(self, request: ModelRequest) -> ModelHistory: ...

    def answer(self, request: ModelRequest, step: ScriptStep) -> Answer: ...


class ChatCompletions:
    """What a native OpenHands agent speaks."""

    def serves(self, path: str) -> bool:
        return path.endswith("/chat/completions")

    def history(self, request: ModelRequest) -> ModelHistory:
        for message in request.body["messages"]:
            content = message.get("content") or ""
            texts = [content] if isinstance(content, str) else [part.get("text", "") for part in content]
            if message["role"] == "tool":
                yield "result", "\n".join(texts)
            elif message["role"] == "user":
                yield "user", "\n".join(texts)

    def answer(self, request: ModelRequest, step: ScriptStep) -> Answer:
        if step[0] == "fail":
            return step[1], {"error": {"message": f"scripted failure {step[1]}", **step[3]}}
        message: Json = {"role": "assistant"}
        if step[0] == "reply":
            message["content"] = step[1] * step[2]
        else:
            name, arguments = self._tool_call(step, request.body.get("tools", []))
            function = {"name": name, "arguments": json.dumps(arguments)}
            message["tool_calls"] = [{"index": 0, "id": uuid.uuid4().hex, "type": "function", "function": function}]
        streamed = request.body.get("stream")
        reason = "stop" if step[0] == "reply" else "tool_calls"
        choice = {"index": 0, "finish_reason": reason, "delta" if streamed else "message": message}
        body = {"id": uuid.uuid4().hex, "created": 0, "model": request.body["model"], "choices": [choice]}
        return 200, [body] if streamed else body

    @staticmethod
    def _tool_call(step: ScriptStep, offered: list[Json]) -> tuple[str, Any]:
        match step:
            case ["shell", command]:
                return "terminal", {"command": command}
            case ["write", path, text]:
                return "terminal", {"command": f"printf '%s\\n' {shlex.quote(text)} > {shlex.quote(path)}"}
            case ["mcp", server, name, arguments]:
                # OpenHands prefixes the server's name only when it has several servers.
                prefixed = f"{server}_{name}"
                return prefixed if any(tool["function"]["name"] == prefixed for tool in offered) else name, arguments
        return step[1], step[2]


class ScriptedModel(ThreadingHTTPServer):
    """Serves inside a `with` block. `requests` holds all that it received."""

    request_queue_size = 256

    def __init__(self, dialects: Sequence[Dialect] = (ChatCompletions(),)) -> None:
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.requests: list[ModelRequest] = []
        self._dialects = dialects
        self._stopped = threading.Event()

    def __enter__(self) -> Self:
        threading.Thread(target=self.serve_forever, args=(0.05,), daemon=True).start()
        return self

    def __exit__(self, *exc_info: object) -> None:
        self._stopped.set()
        self.shutdown()
        self.server_close()

    def answer(self, request: ModelRequest) -> Answer:
        self.requests.append(request)
        for dialect in self._dialects:
            if dialect.serves(request.path.partition("?")[0]):
                return dialect.answer(request, self._after_pauses(remaining_steps(dialect.history(request))))
        return 404, {"error": {"message": "not scripted"}}

    def _after_pauses(self, steps: Iterable[ScriptStep]) -> ScriptStep:
        for step in steps:
            if step[0] == "sleep":
                self._stopped.wait(step[1])
            elif step[0] == "wait_for":
                while not (os.path.exists(step[1]) or self._stopped.wait(0.02)):
                    pass
            else:
                break
        return step


class _Handler(BaseHTTPRequestHandler):
    server: ScriptedModel

    def do_POST(self) -> None:
        body = json.loads(self.rfile.read(int(self.headers.get("Content-Length", 0))) or "{}")
        headers = {name.lower(): value for name, value in self.headers.items()}
        status, answer = self.server.answer(ModelRequest(self.path, headers, body))
        streamed = isinstance(answer, list)
        text = "".join(map(_frame, answer)) if isinstance(answer, list) else json.dumps(answer)
        with suppress(OSError):  # the agent was stopped while it waited
            self.send_response(status)
            self.send_header("Content-Type", "text/event-stream" if streamed else "application/json")
            self.send_header("Content-Length", str(len(text)))
            self.end_headers()
            self.wfile.write(text.encode())

    do_GET = do_HEAD = do_POST

    def log_message(self, format: str, *args: object) -> None:
        """Stay out of the terminal."""


def _frame(event: Json) -> str:
    name = f"event: {event['type']}\n" if "type" in event else ""
    return f"{name}data: {json.dumps(event)}\n\n"
