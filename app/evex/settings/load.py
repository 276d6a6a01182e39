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

_SHORT_NAMES = {"OPENHANDS_URL": "EVEX_OPENHANDS__URL", "OPENHANDS_PUBLIC_URL": "EVEX_OPENHANDS__PUBLIC_URL"}


def load_settings(config: Path | None = None) -> Settings:
    """Variables win over the file, which is `config`, `AGENT_BRIDGE_CONFIG` or `~/.agent-bridge/config.json`."""
    file = _choose_file(config)
    values = _read(file) if file else {}
    _overlay_variables(values)
    try:
        settings = Settings.model_validate(values)
        secrets = Secrets(_secrets_dir=Secrets().directory)
    except ValidationError as error:
        where = f"{file} or an EVEX_ variable" if file else "the EVEX_ variable"
        raise EvexError("CONFIG_INVALID", f"{describe_faults(error)}. Correct it in {where}.") from None
    return settings.with_sources(secrets=secrets, file=file)


def _choose_file(config: Path | None) -> Path | None:
    if named := config or os.environ.get("AGENT_BRIDGE_CONFIG"):
        return Path(named).expanduser().resolve()
    default = Path("~/.agent-bridge/config.json").expanduser().resolve()
    return default if default.exists() else None


def _read(file: Path) -> Json:
    try:
        values = json.loads(file.read_bytes())
    except OSError as error:
        raise EvexError("CONFIG_INVALID", f"Cannot read {file}: {error.strerror}. Check the path.") from None
    except ValueError as error:
        raise EvexError("CONFIG_INVALID", f"{file} is not valid JSON: {error}. Correct it and try again.") from None
    if not isinstance(values, dict):
        raise EvexError("CONFIG_INVALID", f"{file} must hold one JSON object. See config.example.json.")
    values.pop("_notes", None)
    return values


def _overlay_variables(values: Json) -> None:
    """`EVEX_SERVER__ADMIN_PORT` sets `server.adminPort`. A list or an object is written as JSON."""
    for name, text in sorted(os.environ.items()):
        variable = _SHORT_NAMES.get(name, name)
        path = variable.removeprefix("EVEX_").lower().split("__")
        if not (text and variable.startswith("EVEX_") and path[0] in Settings.model_fields):
            continue
        *sections, key = map(to_camel, path)
        target = values
        for section in sections:
            target = target.setdefault(section, {})
            if not isinstance(target, dict):
                raise EvexError("CONFIG_INVALID", f"{name} sets a key inside {section}, which is not an object.")
        try:
            target[key] = json.loads(text) if text.startswith(("[", "{")) else text
        except ValueError as error:
            raise EvexError("CONFIG_INVALID", f"{name} is not valid JSON: {error}. Correct it.") from None
