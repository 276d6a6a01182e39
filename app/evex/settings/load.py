"""Reads the settings from the config file and the environment."""

import json
import os
from pathlib import Path

from pydantic import ValidationError
from pydantic.alias_generators import to_camel

from evex.core.errors import EvexError, describe_faults
from evex.core.model import Json
from evex.settings import Settings
from evex.settings.secrets import Secrets
from mcp_bridge.config import ConfigSource

_SHORT_NAMES = {"OPENHANDS_URL": "EVEX_OPENHANDS__URL", "OPENHANDS_PUBLIC_URL": "EVEX_OPENHANDS__PUBLIC_URL"}


def load_settings(config: Path | None = None) -> Settings:
    """Variables win over the file, which is `config`, `AGENT_BRIDGE_CONFIG` or `~/.agent-bridge/config.json`."""
    source = ConfigSource(config)
    values = source.read()
    _overlay_variables(values)
    return settings_from(values, Path(source.file) if source.file else None)


def settings_from(values: Json, file: Path | None) -> Settings:
    try:
        settings = Settings.model_validate(values)
        secrets = Secrets(_secrets_dir=Secrets().directory)
    except (ValidationError, RuntimeError) as error:  # the second is for a ~name that is nobody's
        faults = describe_faults(error) if isinstance(error, ValidationError) else "A path starts with an unknown ~name"
        where = f"{file} or the variable that overrides it" if file else "the variable that sets it"
        raise EvexError("CONFIG_INVALID", f"{faults}. Correct it in {where}.") from None
    return settings.with_sources(secrets=secrets, file=file)


def setting_path(variable: str) -> list[str] | None:
    """The key that a variable sets, if any: `EVEX_SERVER__ADMIN_PORT` sets `server.adminPort`."""
    variable = _SHORT_NAMES.get(variable, variable)
    path = variable.removeprefix("EVEX_").lower().split("__")
    return list(map(to_camel, path)) if variable.startswith("EVEX_") and path[0] in Settings.model_fields else None


def _overlay_variables(values: Json) -> None:
    """A list or an object is written as JSON."""
    for name, text in sorted(os.environ.items()):
        if not (text and (path := setting_path(name))):
            continue
        *sections, key = path
        target = values
        for section in sections:
            target = target.setdefault(section, {})
            if not isinstance(target, dict):
                raise EvexError("CONFIG_INVALID", f"{name} sets a key inside {section}, which is not an object.")
        try:
            target[key] = json.loads(text) if text.startswith(("[", "{")) else text
        except (ValueError, RecursionError) as error:
            raise EvexError("CONFIG_INVALID", f"{name} is not valid JSON: {error}. Correct it.") from None
