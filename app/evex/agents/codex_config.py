"""What a turn keeps of Codex's user config, which is not loaded because it can run commands outside the sandbox.

All of this blocks.
"""

import os
import re
import tomllib

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from evex.agents.confinement import vendor_folder
from evex.core.errors import EvexError, describe_faults
from evex.core.model import Json

_KEY_VARIABLE = "EVEX_PROVIDER_KEY"
_HARMLESS = {"cli_auth_credentials_store", "model", "model_reasoning_effort"}
_ENDPOINTS = {"openai_base_url", "chatgpt_base_url"}
_NEED_NO_TABLE = ("openai", "ollama", "lmstudio")


class _Provider(BaseModel):
    model_config = ConfigDict(extra="allow", defer_build=True)

    base_url: str | None = None
    env_key: str | None = None
    experimental_bearer_token: str | None = None
    http_headers: dict[str, str] = {}
    env_http_headers: dict[str, str] = {}


class UserConfig(BaseModel):
    model_config = ConfigDict(defer_build=True)

    cli_auth_credentials_store: str | None = None
    model: str | None = None
    model_reasoning_effort: str | None = None
    openai_base_url: str | None = None
    chatgpt_base_url: str | None = None
    model_provider: str = "openai"
    model_providers: dict[str, _Provider] = Field(default_factory=dict)

    @classmethod
    def read(cls) -> "UserConfig":
        file = vendor_folder("CODEX_HOME", ".codex") / "config.toml"
        try:
            return cls.model_validate(tomllib.loads(file.read_text("utf-8-sig")))
        except FileNotFoundError:
            return cls()
        except (OSError, ValueError) as error:
            fault = describe_faults(error) if isinstance(error, ValidationError) else error
            raise EvexError(
                "AGENT_CONFIG_UNREADABLE",
                f"{file} may name a provider, and cannot be read: {fault}. Have the user correct it.",
            ) from None

    @property
    def preferences(self) -> Json:
        return self.model_dump(include=_HARMLESS, exclude_none=True)

    def provider(self, key: str | None) -> tuple[Json, dict[str, str]]:
        """The config that chooses it, and the variables that keep its secrets off the command line."""
        config, name = self.model_dump(include=_ENDPOINTS, exclude_none=True), self.model_provider
        if name in _NEED_NO_TABLE:
            return {**config, "model_provider": name}, {}
        provider = self.model_providers.get(name)
        if not (provider and provider.base_url):
            raise _unusable(f"its provider {name!r} has no base_url", "baseUrl")
        key = key or (os.environ.get(provider.env_key) if provider.env_key else provider.experimental_bearer_token)
        if provider.env_key and not key:
            raise _unusable(f"its provider {name!r} needs {provider.env_key}, which EVEX was not given", "apiKeyFile")
        headers = provider.http_headers | {
            header: os.environ[variable]
            for header, variable in provider.env_http_headers.items()
            if variable in os.environ
        }
        carriers = {header: _carrier(number, header) for number, header in enumerate(headers)}
        table = {**(provider.model_extra or {}), "base_url": provider.base_url, "env_http_headers": carriers}
        variables = {carriers[header]: value for header, value in headers.items()}
        if key:
            table["env_key"], variables[_KEY_VARIABLE] = _KEY_VARIABLE, key
        return {**config, "model_provider": "evex", "model_providers.evex": table}, variables


def _carrier(number: int, header: str) -> str:
    """The variable for a header's value. One that ends in SECRET is also blanked in what the agent says."""
    is_secret = re.search("auth|key|token|secret", header, re.IGNORECASE)
    return f"EVEX_HEADER_{number}{'_SECRET' if is_secret else ''}"


def _unusable(why: str, setting: str) -> EvexError:
    return EvexError(
        "AGENT_PROVIDER_UNSET",
        f"Codex's own config cannot be followed: {why}. Have the user set agents.codex.provider.{setting}.",
    )
