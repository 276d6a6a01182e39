"""The rules that hold Gemini CLI's tools.

Patterns are matched against a call's arguments as JSON, in which a NUL comes before each top-level key. So they see a
path as the model wrote it, and each other way to write one is refused or listed.
"""

import json
import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from evex.agents.launch import Launch
from evex.core.backend import Job
from evex.core.model import Json
from evex.core.sandbox import Sandbox
from evex.core.self_running import AGENT_CONFIGS
from evex.system.files import is_inside, real

_READ = ["read_file", "list_directory", "glob", "grep_search"]
_EDIT = ["write_file", "replace"]
_SHELL = ["run_shell_command"]
TOOLS: dict[Sandbox, list[str]] = {
    "read-only": _READ,
    "workspace-write": _READ + _EDIT,
    "full-access": _READ + _EDIT + _SHELL,
}
_PATH = r'\x00"(?:file|dir)_path":"'
_MAX_PATTERN_CHARS = 1500  # it drops a rule whose pattern has over 2,048


def where_to_work(job: Job) -> str:
    return f"The project is the directory {json.dumps(str(job.cwd))}. Give every tool an absolute path in it."


def policy(job: Job, launch: Launch, servers: Iterable[str], links: Sequence[Path]) -> list[Json]:
    """Blocks."""
    project, refusal = _literal(str(job.cwd)), f"This turn is {job.sandbox}. {where_to_work(job)}"
    # A relative path would mean our folder, and what was written there would be lost.
    rules: list[Json] = [{"toolName": "*", "decision": "deny", "priority": 900, "denyMessage": refusal}]

    def allow(tools: list[str] | str, **more: object) -> None:
        rules.append({"toolName": tools, "decision": "allow", "priority": 950, **more})

    def deny(tools: list[str], pattern: str, why: str) -> None:
        rules.append(
            {"toolName": tools, "argsPattern": pattern, "decision": "deny", "priority": 960, "denyMessage": why}
        )

    allow(_READ)
    for name in servers:
        allow("*", mcpName=name)
    if job.sandbox != "read-only":
        allow(_EDIT, argsPattern=rf'\x00"file_path":"{project}[/\\]')
    if job.sandbox == "full-access":
        pattern = rf'\x00"dir_path":"{project}[/\\"]'
        allow(_SHELL, argsPattern=pattern, allowRedirection=True, allowCommandSubstitution=True)
    deny(_READ + _EDIT, rf'{_PATH}(?:[^/A-Z]|[^\x00]*(?:[/\\]\.\.?[/\\"]|//|%[0-9a-fA-F]{{2}}))', where_to_work(job))
    # It hands the pattern to `git grep` as it is, and one of that command's options starts a program.
    deny(["grep_search"], r'\x00"pattern":"-', "Write a leading hyphen as [-].")
    if launch.ignored:
        why = "The project's ignore files keep this from you."
        for paths in _alternatives(_with_aliases(launch.ignored, links), job.cwd):
            deny([*_READ, "replace"], rf'{_PATH}{project}/(?i:{paths})[/\\"]', why)
    if guard := launch.guard:
        why, names = "What is written there would run outside your sandbox.", (".git", *AGENT_CONFIGS)
        deny(_EDIT, rf'{_PATH}{project}[^\x00]*[/\\](?i:{"|".join(map(re.escape, names))})[/\\"]', why)
        outward = [link for link in links if not real(link).is_relative_to(job.cwd)]
        closed = _with_aliases([*guard.protected, *guard.absent, *(job.cwd / name for name in names)], links)
        for paths in _alternatives([*closed, *outward], job.cwd):
            deny(_EDIT, rf'{_PATH}{project}/(?i:{paths})[/\\"]', why)
    return rules


def _with_aliases(paths: Sequence[Path], links: Sequence[Path]) -> Iterator[Path]:
    """These, and the ways to them through a link."""
    yield from paths
    targets = {link: real(link) for link in links}
    known, linked = set(paths), {target: link for link, target in targets.items()}
    yield from (link for link, target in targets.items() if not known.isdisjoint((target, *target.parents)))
    for path in paths:
        above = (folder for folder in path.parents if folder in linked)
        yield from (link / path.relative_to(folder) for folder in above for link in links if targets[link] == folder)


def _alternatives(paths: Iterable[Path], cwd: Path) -> Iterator[str]:
    pattern = ""
    for name in sorted({_literal(path.relative_to(cwd).as_posix()) for path in paths if is_inside(path, [cwd])}):
        if pattern and len(pattern) + len(name) > _MAX_PATTERN_CHARS:
            yield pattern
            pattern = ""
        pattern = f"{pattern}|{name}" if pattern else name
    yield from [pattern] if pattern else []


def _literal(text: str) -> str:
    in_json = json.dumps(text, ensure_ascii=False)[1:-1]
    return re.sub(r"([^\w/\x80-\U0010ffff])", lambda match: f"\\x{ord(match[0]):02x}", in_json)
