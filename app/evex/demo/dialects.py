"""The wire formats of the models behind Codex, Claude Code and Gemini CLI, for `ScriptedModel`.

A tool is called even if the CLI did not offer it, as a misbehaving model would.
"""

import json
from collections.abc import Iterable, Iterator
from typing import Any, Literal
from uuid import uuid4

from evex.core.model import Json
from evex.demo.model import Answer, ModelRequest
from evex.demo.script import ModelHistory, ScriptStep, cut_reason

TOKENS_IN, TOKENS_OUT = 11, 7  # reported for every request

# For each HTTP status: OpenAI's code, Anthropic's type and Gemini's status.
_ERRORS = {
    400: ("invalid_request", "invalid_request_error", "INVALID_ARGUMENT"),
    401: ("invalid_api_key", "authentication_error", "UNAUTHENTICATED"),
    403: ("forbidden", "permission_error", "PERMISSION_DENIED"),
    404: ("model_not_found", "not_found_error", "NOT_FOUND"),
    429: ("rate_limit_exceeded", "rate_limit_error", "RESOURCE_EXHAUSTED"),
    500: ("server_error", "api_error", "INTERNAL"),
}


def _text(value: Any) -> str:
    if isinstance(value, list):
        return "\n".join(map(_text, value))
    if isinstance(value, dict) and "text" in value:
        return str(value["text"])
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def _history(items: Iterable[Json]) -> Iterator[tuple[Literal["user", "result"], str]]:
    for item in items:
        if item.get("type", "").endswith("_call_output"):
            yield "result", _text(item.get("output"))
        elif item.get("role") == "user":
            parts: Any = item.get("content", item.get("parts", []))
            parts = [{"text": parts}] if isinstance(parts, str) else parts
            for part in parts:
                if part.get("type") == "tool_result":
                    yield "result", _text(part.get("content", ""))
                elif "functionResponse" in part:
                    yield "result", _text(part["functionResponse"].get("response"))
                elif "text" in part:
                    yield "user", part["text"]


class Responses:
    """OpenAI's, which Codex speaks."""

    def serves(self, path: str) -> bool:
        return path.endswith("/responses")

    def history(self, request: ModelRequest) -> ModelHistory:
        return _history(request.body.get("input", []))

    def answer(self, request: ModelRequest, step: ScriptStep) -> Answer:
        if step[0] == "fail":
            code = "insufficient_quota" if step[2] else _ERRORS[step[1]][0]
            return step[1], {"error": {"message": f"scripted failure {step[1]}", "type": code, "code": code} | step[3]}
        response = {"id": f"resp_{uuid4().hex}"}
        usage = {"input_tokens": TOKENS_IN, "output_tokens": TOKENS_OUT, "total_tokens": TOKENS_IN + TOKENS_OUT}
        item, streamed = self._item(step), []
        if step[0] == "reply":  # the ACP agent passes on only what was streamed
            streamed = [
                {"type": "response.output_item.added", "output_index": 0, "item": {**item, "content": []}},
                {"type": "response.output_text.delta", "item_id": item["id"], "delta": step[1] * step[2]},
            ]
        ending: Json = {"type": "response.completed", "response": {**response, "usage": usage}}
        if reason := cut_reason(step):
            ending = {"type": "response.incomplete", "response": {**response, "incomplete_details": {"reason": reason}}}
        return 200, [
            {"type": "response.created", "response": response},
            *streamed,
            {"type": "response.output_item.done", "output_index": 0, "item": item},
            ending,
        ]

    def _item(self, step: ScriptStep) -> Json:
        call, namespace = {"call_id": f"call_{uuid4().hex}"}, None
        arguments: Json | str
        match step:
            case ["reply", text, times, *_]:
                content = [{"type": "output_text", "text": text * times}]
                return {"type": "message", "id": f"msg_{uuid4().hex}", "role": "assistant", "content": content}
            case ["shell", command]:
                name, arguments = "exec_command", {"cmd": command}
            case ["write", path, text]:
                name, arguments = "apply_patch", f"*** Begin Patch\n*** Add File: {path}\n+{text}\n*** End Patch\n"
            case ["mcp", server, name, arguments]:
                namespace = "mcp__" + server.replace("-", "_")
            case _:
                _, name, arguments = step
        if isinstance(arguments, str):
            return {**call, "type": "custom_tool_call", "name": name, "input": arguments}
        return {
            **call,
            "type": "function_call",
            "name": name,
            "namespace": namespace,
            "arguments": json.dumps(arguments),
        }


class Messages:
    """Anthropic's, which Claude Code speaks."""

    def serves(self, path: str) -> bool:
        return path.endswith("/messages")

    def history(self, request: ModelRequest) -> ModelHistory:
        return _history(request.body.get("messages", []))

    def answer(self, request: ModelRequest, step: ScriptStep) -> Answer:
        if step[0] == "fail":
            said = "Your credit balance is too low (scripted)" if step[2] else f"scripted failure {step[1]}"
            return step[1], {"type": "error", "error": {"type": _ERRORS[step[1]][1], "message": said} | step[3]}
        if step[0] == "reply":
            block, stop = {"type": "text", "text": step[1] * step[2]}, cut_reason(step) or "end_turn"
            start, delta = {**block, "text": ""}, {**block, "type": "text_delta"}
        else:
            name, arguments = self._tool_call(step)
            block, stop = (
                {"type": "tool_use", "id": f"toolu_{uuid4().hex}", "name": name, "input": arguments},
                "tool_use",
            )
            start, delta = {**block, "input": {}}, {"type": "input_json_delta", "partial_json": json.dumps(arguments)}
        usage = {"input_tokens": TOKENS_IN, "output_tokens": TOKENS_OUT}
        message: Json = {"id": f"msg_{uuid4().hex}", "type": "message", "role": "assistant", "usage": usage}
        message["model"] = request.body.get("model")
        if not request.body.get("stream"):
            return 200, {**message, "content": [block], "stop_reason": stop}
        return 200, [
            {"type": "message_start", "message": {**message, "content": [], "stop_reason": None}},
            {"type": "content_block_start", "index": 0, "content_block": start},
            {"type": "content_block_delta", "index": 0, "delta": delta},
            {"type": "content_block_stop", "index": 0},
            {"type": "message_delta", "delta": {"stop_reason": stop}, "usage": {"output_tokens": TOKENS_OUT}},
            {"type": "message_stop"},
        ]

    def _tool_call(self, step: ScriptStep) -> tuple[str, Any]:
        match step:
            case ["shell", command]:
                return "Bash", {"command": command}
            case ["write", path, text]:
                return "Write", {"file_path": path, "content": text + "\n"}
            case ["mcp", server, name, arguments]:
                return f"mcp__{server}__{name}", arguments
        return step[1], step[2]


class GenerateContent:
    """Google's, which Gemini CLI speaks."""

    def serves(self, path: str) -> bool:
        return path.lower().endswith("generatecontent")

    def history(self, request: ModelRequest) -> ModelHistory:
        return [] if self._is_routing(request) else _history(request.body.get("contents", []))

    def answer(self, request: ModelRequest, step: ScriptStep) -> Answer:
        if step[0] == "fail":
            quota = {"@type": "type.googleapis.com/google.rpc.QuotaFailure", "violations": [{"quotaId": "PerDay"}]}
            error = {"code": step[1], "message": f"scripted failure {step[1]}", "status": _ERRORS[step[1]][2]}
            return step[1], {"error": {**error, "details": [quota] if step[2] else [], **step[3]}}
        if self._is_routing(request):
            part: Json = {"text": json.dumps({"complexity_reasoning": "scripted", "complexity_score": 1})}
        elif step[0] == "reply":
            part = {"text": step[1] * step[2]}
        else:
            name, arguments = self._tool_call(step)
            part = {"functionCall": {"name": name, "args": arguments}}
        body = {
            "candidates": [
                {"content": {"role": "model", "parts": [part]}, "finishReason": cut_reason(step) or "STOP", "index": 0}
            ],
            "usageMetadata": {
                "promptTokenCount": TOKENS_IN,
                "candidatesTokenCount": TOKENS_OUT,
                "totalTokenCount": TOKENS_IN + TOKENS_OUT,
            },
        }
        return 200, [body] if ":stream" in request.path else body

    def _is_routing(self, request: ModelRequest) -> bool:
        """With no model named, the CLI first asks a small one which to use."""
        return bool(request.body.get("generationConfig", {}).get("responseMimeType") == "application/json")

    def _tool_call(self, step: ScriptStep) -> tuple[str, Any]:
        match step:
            case ["shell", command]:
                return "run_shell_command", {"command": command}
            case ["write", path, text]:
                return "write_file", {"file_path": path, "content": text + "\n"}
            case ["mcp", server, name, arguments]:
                return f"mcp_{server}_{name}", arguments
        return step[1], step[2]


CLI_DIALECTS = (Responses(), Messages(), GenerateContent())
