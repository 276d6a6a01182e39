"""Keeps those of Codex's rules for commands that only narrow. All of this blocks.

One that allows a command runs it outside the sandbox, and Codex loads all of its rules or none. So a turn that has
rules to keep gets a home folder that has those, and links to everything else in the real one but its `.env`, whose
variables the turn is started with.
"""

import ast
import json
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from urllib.parse import urlsplit

from evex.agents.instructions import text_of, unreadable_config
from evex.agents.place import Place
from evex.agents.saved_variables import saved_for_codex
from evex.agents.variables import codex_folder
from evex.core.backend import Job
from evex.core.messages import digest
from evex.system.files import write_durably

_NARROWING = ("forbidden", "prompt")  # nobody is there to say yes
_OWN_HOMES = "evex-homes"


def narrowing_rules(place: Place) -> str:
    folders = [codex_folder() / "rules", *(folder for folder, _ in place.find(".codex/rules"))]
    return "".join(rule for folder in folders for file in sorted(folder.glob("*.rules")) for rule in _rules_in(file))


def would_use_a_proxy(job: Job) -> bool:
    """Whether Codex's `.env` would replace the list of hosts that keeps a Child's capability from a proxy."""
    lists = (value.replace(" ", "") for name, value in saved_for_codex().items() if name.upper() == "NO_PROXY")
    return any(job.mcp and urlsplit(job.mcp.url).hostname not in hosts.split(",") for hosts in lists)


def home_with(rules: str) -> Path:
    """It is kept, since Codex finds a session again by a path that leads through it."""
    real = codex_folder()
    home = real / _OWN_HOMES / digest(rules)
    for folder in (home / "rules", real / "sessions"):
        folder.mkdir(parents=True, exist_ok=True)
    write_durably(home / "rules/kept.rules", rules.encode())
    (home / ".env").unlink(missing_ok=True)
    for entry in real.iterdir():
        if entry.name not in (_OWN_HOMES, "rules", "tmp", ".env"):
            with suppress(FileExistsError):
                (home / entry.name).symlink_to(entry)
    return home


def _rules_in(file: Path) -> Iterator[str]:
    """They are Starlark, which is a part of Python. Only plain values are read, and nothing is run."""
    text = text_of(file)
    if not any(word in text for word in _NARROWING):
        return
    try:
        for call in (node for node in ast.walk(ast.parse(text)) if isinstance(node, ast.Call)):
            if getattr(call.func, "id", "") == "prefix_rule":
                given = dict(zip(("pattern", "decision"), call.args, strict=False))
                given |= {word.arg or "": word.value for word in call.keywords}
                if "decision" in given and ast.literal_eval(given["decision"]) in _NARROWING:
                    pattern = json.dumps(ast.literal_eval(given["pattern"]), ensure_ascii=False)
                    yield f'prefix_rule(pattern={pattern}, decision="forbidden")\n'
    except (SyntaxError, ValueError, LookupError, TypeError, RecursionError):
        raise unreadable_config(file, "a rule's pattern or decision is no plain value") from None
