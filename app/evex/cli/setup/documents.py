"""Changes one key of a JSON or TOML text, and leaves its comments, order and layout as they are."""

import json
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

import tomlkit

from evex.core.model import Json

Keys = Sequence[str]

_STRING_OR_COMMENT = re.compile(r'("(?:[^"\\]|\\.)*+")|//[^\r\n]*|/\*.*?\*/', re.DOTALL)
_GAP = re.compile(r"[\s,:]*")


def load(text: str, *, toml: bool) -> Json:
    """Raises ValueError, naming the line."""
    # Codex takes TOML 1.1, such as an inline table over several lines, and tomllib does not.
    values = tomlkit.parse(text).unwrap() if toml else json.loads(_without_comments(text) if text.strip() else "{}")
    if not isinstance(values, dict):
        raise ValueError("it holds no object")
    return values


def look_up(values: Any, keys: Keys) -> Any:
    for key in keys:
        values = values.get(key) if isinstance(values, dict) else None
    return values


def put(text: str, keys: Keys, value: Any, *, toml: bool) -> str:
    """A value of None removes the key."""
    if toml:
        return _put_toml(text, keys, value)
    text = text if text.strip() else "{}\n"
    return _put_json(text, _without_comments(text).index("{"), keys, value)


def _put_toml(text: str, keys: Keys, value: Any) -> str:
    table: Any = (document := tomlkit.parse(text))
    # A [table] among dotted keys would take in the lines that follow it.
    is_dotted = any(key and key.key == keys[0] and key.is_dotted() for key, _ in document.body)
    for key in keys[:-1]:
        table = table.setdefault(key, tomlkit.table(is_super_table=True))
    if value is None:
        del table[keys[-1]]
    elif is_dotted and isinstance(value, dict):
        (inline := tomlkit.inline_table()).update(value)
        table[keys[-1]] = inline
    else:
        table[keys[-1]] = value
    edited = document.as_string()
    return re.sub(r"\r?\n", "\r\n", edited) if "\r\n" in text else edited


class _Member(NamedTuple):
    key: str
    start: int
    value_start: int
    end: int


def _without_comments(text: str) -> str:
    """Gemini allows comments. They become spaces, so every position stays the same."""
    return _STRING_OR_COMMENT.sub(lambda found: found[1] or re.sub(r"[^\r\n]", " ", found[0]), text)


def _members(bare: str, brace: int) -> list[_Member]:
    def skip(position: int) -> int:
        return gap.end() if (gap := _GAP.match(bare, position)) else position

    decode, members, end = json.JSONDecoder().raw_decode, [], brace + 1
    while bare[start := skip(end)] != "}":
        key, end = decode(bare, start)
        _, end = decode(bare, value_start := skip(end))
        members.append(_Member(key, start, value_start, end))
    return members


def _put_json(text: str, brace: int, keys: Keys, value: Any) -> str:
    bare = _without_comments(text)
    members = _members(bare, brace)
    member = {member.key: member for member in members}.get(keys[0])
    if member and keys[1:] and bare[member.value_start] == "{":
        return _put_json(text, member.value_start, keys[1:], value)
    if member and value is None:
        return _remove(text, bare, member)

    for key in reversed(keys[1:]):
        value = {key: value}
    newline = "\r\n" if "\r\n" in text else "\n"
    step = indented[1] if (indented := re.search(r'\n([ \t]+)"', bare)) else "  "
    line = text[text.rfind("\n", 0, brace) + 1 : brace]
    outer = newline + line[: len(line) - len(line.lstrip())]
    written = json.dumps(value, indent=step, ensure_ascii=False).replace("\n", outer + step)
    if member:
        return text[: member.value_start] + written + text[member.end :]
    # At the front, where no comma has to be put between an existing value and the comment that follows it.
    entry = f"{outer}{step}{json.dumps(keys[0])}: {written}{',' if members else outer}"
    return text[: brace + 1] + entry + text[brace + 1 :]


def _remove(text: str, bare: str, member: _Member) -> str:
    start = len(text[: member.start].rstrip(" \t"))
    if bare[member.end :].lstrip().startswith(","):
        comma = bare.index(",", member.end)
        rest = text[member.end : comma] + text[comma + 1 :]
        return text[:start] + re.sub(r"\A[ \t]*\r?\n", "", rest)
    head = text[:start]
    if (before := bare[:start].rstrip()).endswith(","):
        head = head[: len(before) - 1] + head[len(before) :]
    return head + re.sub(r"\A[ \t]*\r?\n", "", text[member.end :])
