"""What a turn keeps of Codex's config, which is not loaded because it can run commands outside the sandbox.

All of this blocks.
"""

import os
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

import tomlkit
from pydantic import BaseModel, ConfigDict, Field, ValidationError

from evex.agents.instructions import text_of, unreadable_config
from evex.agents.patterns import escaped, matcher
from evex.agents.place import Place
from evex.agents.saved_variables import saved_for_codex
from evex.agents.variables import codex_folder
from evex.core.errors import EvexError, describe_faults
from evex.core.model import Json
from evex.system.files import real

_KEY_VARIABLE = "EVEX_PROVIDER_KEY"
_OF_THE_LOGIN = {"cli_auth_credentials_store", "openai_base_url", "chatgpt_base_url"}
_NEED_NO_TABLE = ("openai", "ollama", "lmstudio")


class _Provider(BaseModel):
    model_config = ConfigDict(extra="allow", defer_build=True)

    base_url: str | None = None
    env_key: str | None = None
    experimental_bearer_token: str | None = None
    http_headers: dict[str, str] = {}
    env_http_headers: dict[str, str] = {}


class _Skills(BaseModel):
    config: list[dict[str, str | bool]] = []  # which are off


class _Preferences(BaseModel):
    """None of these runs anything, so those of a project that the user trusts count too."""

    model_config = ConfigDict(defer_build=True)

    model: str | None = None
    model_reasoning_effort: str | None = None
    model_reasoning_summary: str | None = None
    model_verbosity: str | None = None
    model_context_window: int | None = None
    personality: str | None = None
    skills: _Skills | None = None
    developer_instructions: str | None = None
    model_instructions_file: str | None = None
    project_doc_max_bytes: int | None = None
    project_doc_fallback_filenames: list[str] | None = None


class _Profile(BaseModel):
    extends: str | None = None
    filesystem: dict[str, str | int | dict[str, str]] = {}


class _Layer(_Preferences):
    default_permissions: str | None = None
    permissions: dict[str, _Profile] = {}


L = TypeVar("L", bound=_Layer)


class UserConfig(_Layer):
    cli_auth_credentials_store: str | None = None
    openai_base_url: str | None = None
    chatgpt_base_url: str | None = None
    profile: str | None = None
    model_provider: str = "openai"
    model_providers: dict[str, _Provider] = Field(default_factory=dict)
    projects: dict[str, dict[str, object]] = {}

    @classmethod
    def read(cls) -> "UserConfig":
        return _read(cls, codex_folder() / "config.toml")

    def provider(self, key: str | None) -> tuple[Json, dict[str, str]]:
        """The config that chooses it, and the variables that keep its secrets off the command line."""
        config, name = self.model_dump(include=_OF_THE_LOGIN, exclude_none=True), self.model_provider
        if self.profile:  # it may name another provider, and Codex itself refuses to start
            raise unreadable_config(codex_folder() / "config.toml", "Codex no longer takes `profile`")
        if name in _NEED_NO_TABLE:  # if the user names none, the machine's config may
            return config | self.model_dump(include={"model_provider"}, exclude_unset=True), {}
        provider = self.model_providers.get(name)
        if not (provider and provider.base_url):
            raise _unusable(f"its provider {name!r} has no base_url", "baseUrl")
        env = {**os.environ, **saved_for_codex()}
        key = key or (env.get(provider.env_key) if provider.env_key else provider.experimental_bearer_token)
        if provider.env_key and not key:
            raise _unusable(f"its provider {name!r} needs {provider.env_key}, which EVEX was not given", "apiKeyFile")
        headers = provider.http_headers | {
            header: env[variable] for header, variable in provider.env_http_headers.items() if variable in env
        }
        carriers = {header: _carrier(number, header) for number, header in enumerate(headers)}
        table = {**(provider.model_extra or {}), "base_url": provider.base_url, "env_http_headers": carriers}
        variables = {carriers[header]: value for header, value in headers.items()}
        if key:
            table["env_key"], variables[_KEY_VARIABLE] = _KEY_VARIABLE, key
        return {**config, "model_provider": "evex", "model_providers.evex": table}, variables


@dataclass(frozen=True)
class CodexConfig:
    user: UserConfig
    preferences: Json
    denied: list[tuple[Path, str]]  # patterns that must not be read, each with the folder that it starts from

    @property
    def denies(self) -> Callable[[Path], bool]:
        return matcher(f"{escaped(folder).rstrip('/')}/{pattern}" for folder, pattern in self.denied)


def read_config(place: Place) -> CodexConfig:
    user = UserConfig.read()
    project = [(_read(_Layer, file), folder) for file, folder in place.find(".codex/config.toml")]
    marks = (
        user.projects.get(str(path), {}).get("trust_level") for path in (place.in_checkout(place.cwd), place.checkout)
    )
    is_trusted = next(filter(None, marks), None) == "trusted"
    preferences = _preferences(user, codex_folder())
    for layer, folder in project if is_trusted else ():
        theirs = _preferences(layer, folder / ".codex")
        if not real(Path(theirs.get("model_instructions_file", folder))).is_relative_to(place.top):
            raise unreadable_config(folder / ".codex/config.toml", "model_instructions_file lies outside the project")
        preferences |= theirs
    profiles = {name: profile for layer, _ in [*project, (user, None)] for name, profile in layer.permissions.items()}
    layers = [*((user, folder) for folder in dict.fromkeys((place.top, place.cwd))), *project]
    denied = [each for layer, folder in layers for each in _denied(layer, profiles | layer.permissions, folder)]
    return CodexConfig(user, preferences, denied)


def _preferences(layer: _Preferences, folder: Path) -> Json:
    found = layer.model_dump(include=set(_Preferences.model_fields), exclude_none=True)
    if file := layer.model_instructions_file:
        found["model_instructions_file"] = str(folder / os.path.expanduser(file))
    return found


def _denied(layer: _Layer, profiles: dict[str, _Profile], workspace: Path) -> Iterator[tuple[Path, str]]:
    """What the profile that it chooses, and those which that extends, keep from being read."""
    name = layer.default_permissions
    while profile := profiles.pop(name or "", None):
        for start, access in profile.filesystem.items():
            rules = access if isinstance(access, dict) else {".": access}
            for pattern in (pattern for pattern, right in rules.items() if right in ("deny", "none")):
                if start in (":workspace_roots", ":project_roots"):
                    yield workspace, pattern
                elif start.startswith(("/", "~")):
                    yield Path("/"), os.path.normpath(f"{os.path.expanduser(start)}/{pattern}").lstrip("/")
        name = profile.extends


def _read(kind: type[L], file: Path) -> L:
    try:
        return kind.model_validate(tomlkit.parse(text_of(file)).unwrap())  # Codex takes TOML 1.1
    except (OSError, ValueError) as error:
        raise unreadable_config(file, describe_faults(error) if isinstance(error, ValidationError) else error) from None


def _carrier(number: int, header: str) -> str:
    """The variable for a header's value. One that ends in SECRET is also blanked in what the agent says."""
    is_secret = re.search("auth|key|token|secret", header, re.IGNORECASE)
    return f"EVEX_HEADER_{number}{'_SECRET' if is_secret else ''}"


def _unusable(why: str, setting: str) -> EvexError:
    return EvexError(
        "AGENT_PROVIDER_UNSET",
        f"Codex's own config cannot be followed: {why}. Have the user set agents.codex.provider.{setting}.",
    )
