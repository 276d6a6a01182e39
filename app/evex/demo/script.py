"""Scripts for a stand-in model.

A script travels inside a prompt as one opaque word, so quoting, JSON and nesting cannot damage it. The model keeps no
state: it follows the last script that a user sent, and its place in it is the number of tool results since.
"""

import base64
import json
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, Literal

ScriptStep = list[Any]  # a verb and its arguments
ModelHistory = Iterable[tuple[Literal["user", "result"], str]]

PAUSES = ("sleep", "wait_for")
ENDINGS = ("reply", "fail")
_WORD = re.compile(r"script:([\w=-]+):end")


def script(*steps: ScriptStep) -> str:
    return f"script:{base64.urlsafe_b64encode(json.dumps(steps).encode()).decode()}:end"


def shell(command: str) -> ScriptStep:
    return ["shell", command]


def write(path: str | Path, text: str) -> ScriptStep:
    """Create a file with the agent's own edit tool."""
    return ["write", str(path), text]


def mcp(name: str, /, server: str = "evex", **arguments: object) -> ScriptStep:
    return ["mcp", server, name, arguments]


def tool(name: str, arguments: object) -> ScriptStep:
    """Call any tool by its wire name, whether or not the agent offered it."""
    return ["tool", name, arguments]


def sleep(seconds: float) -> ScriptStep:
    return ["sleep", seconds]


def wait_for(file: Path) -> ScriptStep:
    """Hold the next answer back until the file exists."""
    return ["wait_for", str(file)]


def fail(status: int, *, quota: bool = False, **fields: object) -> ScriptStep:
    """Answer every attempt with this HTTP error, whose body has these fields in place of the usual ones."""
    return ["fail", status, quota, fields]


def reply(text: str, *, times: int = 1) -> ScriptStep:
    return ["reply", text, times]


def cut_off(text: str, reason: str) -> ScriptStep:
    """An answer that the provider ends early, for a reason in its own words."""
    return [*reply(text), reason]


def cut_reason(step: ScriptStep) -> str | None:
    return step[3] if step[0] == "reply" and len(step) > 3 else None


def steps_in(text: str) -> list[ScriptStep] | None:
    words = _WORD.findall(text)
    return json.loads(base64.urlsafe_b64decode(words[-1])) if words else None


def remaining_steps(history: ModelHistory) -> Iterator[ScriptStep]:
    """What is left of the script. One that has no ending replies `done` and lists its tool results."""
    steps: list[ScriptStep] = []
    results: list[str] = []
    for kind, text in history:
        if kind == "result":
            results.append(text)
        elif (found := steps_in(text)) is not None:
            steps, results = found, []
    answered = len(results)
    for step in steps:
        if not answered or step[0] in ENDINGS:
            yield step
        elif step[0] not in PAUSES:
            answered -= 1
    yield reply("\n".join(["done", *(f"[{number}] {text}" for number, text in enumerate(results, 1))]))
