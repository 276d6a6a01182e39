"""What a turn keeps of Claude Code's own settings: the user's model provider, and anyone's rules that only narrow.

The files are not loaded whole, because hooks and allow rules in them act outside the sandbox. All of this blocks.
"""

import json
import os
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

from pydantic import BaseModel, ConfigDict, Field, ValidationError
from pydantic.alias_generators import to_camel

from evex.agents.instructions import unreadable_config
from evex.agents.patterns import escaped, matcher
from evex.agents.place import Place
from evex.agents.variables import claude_folder
from evex.core.errors import describe_faults
from evex.core.model import Json
from evex.system.files import real
from evex.system.git import git_dirs, read_control_file

_PROVIDER_VARIABLE = re.compile(
    r"(ANTHROPIC|AWS|AZURE|VERTEX_REGION|CLAUDE_CODE_(CLIENT|OAUTH|API_KEY_HELPER))_\w+"
    r"|CLAUDE_CODE_(USE_(BEDROCK|VERTEX|FOUNDRY|MANTLE)|SKIP_\w+_AUTH|DISABLE_EXPERIMENTAL_BETAS)"
    r"|CLOUD_ML_REGION|GCLOUD_PROJECT|GOOGLE_(APPLICATION_CREDENTIALS|CLOUD_PROJECT)"
    r"|NODE_EXTRA_CA_CERTS|(?i:https?_proxy|no_proxy)"
)
_ELSEWHERE = re.compile(r"ANTHROPIC_BASE_URL|CLAUDE_CODE_USE_(BEDROCK|VERTEX|FOUNDRY|MANTLE)")
_KEYS = ("ANTHROPIC_API_KEY", "ANTHROPIC_AUTH_TOKEN")
_CLOUDS = {"AWS_": ("BEDROCK", "MANTLE"), "AZURE_": ("FOUNDRY",), "GOOGLE_": ("VERTEX",), "GCLOUD_": ("VERTEX",)}
_HOST = re.compile(r"\*|(\*\.)?[\w.-]+(:\d+)?")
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


class _Network(_Part):
    denied_domains: list[str] = []


class _Sandbox(_Part):
    network: _Network = Field(default_factory=_Network)
    filesystem: _Files = Field(default_factory=_Files)


class _Provider(_Part):
    """The commands among these are the user's own, and give a key or refresh a login."""

    api_key_helper: str | None = None
    aws_auth_refresh: str | None = None
    aws_credential_export: str | None = None
    gcp_auth_refresh: str | None = None


class Preferences(_Part):
    """None of these runs anything, so a project's count too."""

    model: str | None = None
    effort_level: str | None = None
    language: str | None = None
    output_style: str | None = None
    auto_memory_enabled: bool = True
    claude_md_excludes: list[str] = []
    enabled_plugins: dict[str, object] = {}

    def excludes(self, file: Path) -> bool:
        return matcher(self.claude_md_excludes)(file)


class _Variables(_Part):
    env: dict[str, str | bool] = {}


class _State(_Variables):
    """`.claude.json`, where its older versions also kept settings."""

    oauth_account: object = None


class _Settings(_Provider, Preferences, _Variables):
    permissions: _Permissions = Field(default_factory=_Permissions)
    sandbox: _Sandbox = Field(default_factory=_Sandbox)


@dataclass
class Restrictions:
    deny: list[str] = field(default_factory=list)
    deny_to_tools: list[str] = field(default_factory=list)  # but not to the programs that its shell starts
    ask: list[str] = field(default_factory=list)
    deny_read: list[Path] = field(default_factory=list)
    deny_write: list[Path] = field(default_factory=list)
    denied_hosts: list[str] = field(default_factory=list)
    cwd: Path = Path("/")

    @cached_property
    def denies(self) -> Callable[[Path], bool]:
        """Whether they keep a file from being read."""
        starts = {"//": "/", "~/": f"{escaped(Path.home())}/", "./": f"{escaped(self.cwd)}/"}
        rules = filter(None, map(re.compile(r"Read\((//|~/|\./)(.+)\)").fullmatch, [*self.deny, *self.ask]))
        return matcher([*(starts[rule[1]] + rule[2] for rule in rules), *map(escaped, self.deny_read)])


def users_provider(shell: Mapping[str, str]) -> tuple[dict[str, str], Json]:
    """The variables and the settings that choose it. Of the user's variables, their settings win."""
    user, state = _read(_users_file()), _state()
    env = state.env | user.env
    saved = {name: value if isinstance(value, str) else json.dumps(value) for name, value in env.items()}
    # On macOS a login is in the keychain, and the state notes it.
    has_login = state.oauth_account or (claude_folder() / ".credentials.json").exists()
    helpers = user.model_dump(include=set(_Provider.model_fields), by_alias=True, exclude_none=True)
    both = {name: value for name, value in {**shell, **saved}.items() if _PROVIDER_VARIABLE.fullmatch(name) and value}
    has_key = helpers or saved.keys() & _KEYS or "CLAUDE_CODE_OAUTH_TOKEN" in both

    def is_meant(name: str) -> bool:
        if name in _KEYS:  # a stray one would replace a subscription, and be billed apart from it
            is_gateways = any(map(_ELSEWHERE.fullmatch, both)) and not (has_key or has_login)
            return is_gateways or bool(shell.get("ANTHROPIC_BASE_URL") and "ANTHROPIC_BASE_URL" not in saved)
        clouds = next((clouds for start, clouds in _CLOUDS.items() if name.startswith(start)), None)
        return not clouds or any(f"CLAUDE_CODE_USE_{cloud}" in both for cloud in clouds)

    return {name: value for name, value in both.items() if name in saved or is_meant(name)}, helpers


def pinned_variables(env: Mapping[str, str]) -> dict[str, str]:
    """It applies those in `.claude.json` over the ones that it is started with, and only its settings outrank them."""
    return {name: env.get(name, "") for name in _state().env if _PROVIDER_VARIABLE.fullmatch(name)}


def preferences(place: Place) -> Preferences:
    """The innermost file that sets one wins. Exclusions and plugins add up."""
    fields, files = set(Preferences.model_fields), [_read(file) for file, _ in _files(place)]
    each = (settings.model_dump(include=fields, exclude_unset=True, by_alias=True) for settings in files)
    chosen = Preferences.model_validate({name: value for values in each for name, value in values.items()})
    chosen.claude_md_excludes = [pattern for settings in files for pattern in settings.claude_md_excludes]
    chosen.enabled_plugins = {name: on for settings in files for name, on in settings.enabled_plugins.items()}
    return chosen


def restrictions(place: Place) -> Restrictions:
    cwd, found = place.cwd, Restrictions(cwd=place.cwd)
    for file, base in _files(place):
        settings = _read(file)
        for rule in settings.permissions.deny:
            rules = found.deny_to_tools if _AGAINST_BULK.fullmatch(rule) else found.deny
            rules += _from_anywhere(rule, base, cwd)
        found.ask += (each for rule in settings.permissions.ask for each in _from_anywhere(rule, base, cwd))
        found.deny_read += (base / os.path.expanduser(path) for path in settings.sandbox.filesystem.deny_read)
        found.deny_write += (base / os.path.expanduser(path) for path in settings.sandbox.filesystem.deny_write)
        found.denied_hosts += filter(_HOST.fullmatch, settings.sandbox.network.denied_domains)
    # One that covers the project relies on an `allowRead`. Ours closes all that it does not open.
    found.deny_read = [path for path in found.deny_read if not cwd.is_relative_to(os.path.normpath(path))]
    return found


def absolute_pattern(path: Path) -> str:
    """In a rule, two slashes start an absolute path."""
    return f"/{escaped(path)}"


def _state() -> _State:
    file = Path(os.environ.get("CLAUDE_CONFIG_DIR") or Path.home(), ".claude.json")
    with suppress(ValidationError):  # the file is the CLI's own, and it says so if it is damaged
        return _State.model_validate_json((read_control_file(real(file), 2**26) or "{}").removeprefix("\ufeff"))
    return _State()


def _users_file() -> Path:
    return claude_folder() / "settings.json"


def _files(place: Place) -> Iterator[tuple[Path, Path]]:
    """Each with the folder that its paths start from: the user's, and the project's from its top down to `cwd`."""
    yield (user := _users_file()), user.parent
    if (repository := git_dirs(place.checkout)).is_linked:  # all worktrees share those of the main one
        yield repository.common.parent / ".claude/settings.local.json", place.top
    yield from place.find(".claude/settings.json", ".claude/settings.local.json")


def _from_anywhere(rule: str, base: Path, cwd: Path) -> list[str]:
    """The rule, such that it means the same in another file."""
    if re.match(r"mcp__(evex(__|$)|[^_]*\*)", rule):
        return []  # a Child must be able to report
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
    raise unreadable_config(file, fault)
