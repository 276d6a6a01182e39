"""What a turn keeps of Claude Code's own settings: the user's model provider, and anyone's rules that only narrow.

The files are not loaded whole, because hooks and allow rules in them act outside the sandbox. All of this blocks.
"""

import json
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from pydantic import BaseModel, ConfigDict, Field, ValidationError
from pydantic.alias_generators import to_camel

from evex.agents.confinement import vendor_folder
from evex.core.errors import EvexError, describe_faults
from evex.core.model import Json
from evex.system.git import read_control_file, top_of

_PROVIDER_VARIABLE = re.compile(
    r"(ANTHROPIC|AWS|AZURE|VERTEX_REGION|CLAUDE_CODE_(CLIENT|OAUTH|API_KEY_HELPER))_\w+"
    r"|CLAUDE_CODE_(USE_(BEDROCK|VERTEX|FOUNDRY|MANTLE)|SKIP_\w+_AUTH|DISABLE_EXPERIMENTAL_BETAS)"
    r"|CLOUD_ML_REGION|GCLOUD_PROJECT|GOOGLE_(APPLICATION_CREDENTIALS|CLOUD_PROJECT)"
    r"|NODE_EXTRA_CA_CERTS|(?i:https?_proxy|no_proxy)"
)
_PATH_RULE = re.compile(r"(Read|Edit)\((?!//|~/)(\./|/)?(.+)\)")
# People deny these to save tokens, and a build or a test must still read them.
_AGAINST_BULK = re.compile(
    r"Read\((.*/)?(node_modules|\.?venv|\.yarn|vendor|target|dist|build|\.next|__pycache__|coverage"
    r"|[^/]*[.-]lock(b|\.json|\.yaml)?|go\.sum)(/[*/]*)?\)"
)


class _Part(BaseModel):
    model_config = ConfigDict(alias_generator=to_camel, coerce_numbers_to_str=True, defer_build=True)


class _Permissions(_Part):
    deny: list[str] = []
    ask: list[str] = []  # nobody is there to say yes


class _Files(_Part):
    deny_read: list[str] = []
    deny_write: list[str] = []


class _Sandbox(_Part):
    filesystem: _Files = Field(default_factory=_Files)


class _Provider(_Part):
    """The commands among these are the user's own, and give a key or refresh a login."""

    model: str | None = None
    api_key_helper: str | None = None
    aws_auth_refresh: str | None = None
    aws_credential_export: str | None = None
    gcp_auth_refresh: str | None = None


class _Settings(_Provider):
    env: dict[str, str | bool] = {}
    permissions: _Permissions = Field(default_factory=_Permissions)
    sandbox: _Sandbox = Field(default_factory=_Sandbox)


@dataclass
class Restrictions:
    deny: list[str] = field(default_factory=list)
    deny_to_tools: list[str] = field(default_factory=list)  # but not to the programs that its shell starts
    ask: list[str] = field(default_factory=list)
    deny_read: list[Path] = field(default_factory=list)
    deny_write: list[Path] = field(default_factory=list)


def users_provider() -> tuple[dict[str, str], Json]:
    """The variables and the settings that choose it."""
    user = _read(_users_file())
    variables = {name: value if isinstance(value, str) else json.dumps(value) for name, value in user.env.items()}
    chosen = user.model_dump(include=set(_Provider.model_fields), by_alias=True, exclude_none=True)
    return {name: value for name, value in variables.items() if _PROVIDER_VARIABLE.fullmatch(name)}, chosen


def restrictions(cwd: Path) -> Restrictions:
    found = Restrictions()
    for file, base in _files(cwd):
        settings = _read(file)
        for rule in settings.permissions.deny:
            rules = found.deny_to_tools if _AGAINST_BULK.fullmatch(rule) else found.deny
            rules += _from_anywhere(rule, base, cwd)
        found.ask += (each for rule in settings.permissions.ask for each in _from_anywhere(rule, base, cwd))
        found.deny_read += (base / os.path.expanduser(path) for path in settings.sandbox.filesystem.deny_read)
        found.deny_write += (base / os.path.expanduser(path) for path in settings.sandbox.filesystem.deny_write)
    # One that covers the project relies on an `allowRead`, which widens and so is not kept.
    found.deny_read = [path for path in found.deny_read if not cwd.is_relative_to(os.path.normpath(path))]
    return found


def absolute_pattern(path: Path) -> str:
    """Rules take gitignore patterns, in which two slashes start an absolute path."""
    return "/" + re.sub(r"([\\*?\[\]])", r"\\\1", path.as_posix())


def _users_file() -> Path:
    return vendor_folder("CLAUDE_CONFIG_DIR", ".claude") / "settings.json"


def _files(cwd: Path) -> Iterator[tuple[Path, Path]]:
    """Each with the folder that its paths start from: the user's, and the project's from `cwd` up to its top."""
    yield (user := _users_file()), user.parent
    top = top_of(cwd)
    for folder in (each for each in (cwd, *cwd.parents) if each.is_relative_to(top)):
        yield from ((folder / ".claude" / name, folder) for name in ("settings.json", "settings.local.json"))


def _from_anywhere(rule: str, base: Path, cwd: Path) -> list[str]:
    """The rule, such that it means the same in another file."""
    if rule.startswith("mcp__"):
        return []  # a turn has no server but ours, through which a Child must be able to report
    if re.match(r"\w+\((\./)?!", rule):
        return []  # in one list with the others, a repository's exception would lift the user's rule
    if not (parts := _PATH_RULE.fullmatch(rule)):
        return [rule]
    tool, start, pattern = parts.groups()
    # Its tools take a bare name at any depth, and its sandbox only if it is written so.
    pattern = pattern if start or "/" in pattern.rstrip("/") else f"**/{pattern}"
    from_cwd = [] if start == "/" else [f"{tool}(./{pattern})"]
    if start != "/" and not cwd.is_relative_to(base):
        return from_cwd
    # Its sandbox misreads an absolute pattern if the folder's name has brackets, so the way from `cwd` is given too.
    ways = absolute_pattern(base), f"./{os.path.relpath(base, cwd)}".removesuffix("/.")
    return list(dict.fromkeys([*from_cwd, *(f"{tool}({way}/{pattern})" for way in ways)]))


def _read(file: Path) -> _Settings:
    if not os.path.exists(file):
        return _Settings()
    text = read_control_file(file.resolve())
    try:
        if text is not None:
            return _Settings.model_validate_json(text.removeprefix("\ufeff").strip() or "{}")
        fault = "it is no readable file of at most 1 MiB"
    except ValidationError as error:
        fault = describe_faults(error)
    raise EvexError(
        "AGENT_CONFIG_UNREADABLE",
        f"{file} may name a provider or deny rules, and cannot be read: {fault}. Have the user correct it.",
    )
