"""Finds the config and reads it. Judging its values is left to the service."""

import json
import os

from mcp_bridge import Json
from mcp_bridge.errors import EvexError

DEFAULT_FILE = "~/.agent-bridge/config.json"
MAX_BYTES = 2**20


class ConfigSource:
    """Where the config comes from: `named`, `AGENT_BRIDGE_CONFIG`, bundle mode, the default file or nowhere."""

    def __init__(self, named: str | os.PathLike[str] | None = None) -> None:
        named = named or os.environ.get("AGENT_BRIDGE_CONFIG")
        self.bundled = not named and _flag("BUNDLE_MODE", False)
        path = os.path.abspath(os.path.expanduser(named or DEFAULT_FILE))
        self.file = path if named or (not self.bundled and os.path.lexists(path)) else None
        # What both ends of a handshake must share. It is no hash of the content, because edits are reloaded in place.
        self.identity = os.path.realpath(self.file) if self.file else "bundle mode" if self.bundled else "variables"

    def read(self) -> Json:
        if self.bundled:
            return _bundle()
        values = read_json(self.file, MAX_BYTES) if self.file else {}
        values.pop("_notes", None)
        return values


def read_json(file: str | os.PathLike[str], max_bytes: int) -> Json:
    try:
        with open(file, "rb") as stream:
            content = stream.read(max_bytes + 1)
        if len(content) > max_bytes:
            raise ValueError(f"it is larger than {max_bytes:,} bytes")
        values = json.loads(content, object_pairs_hook=_without_duplicates)
    except OSError as error:
        raise EvexError("CONFIG_INVALID", f"Cannot read {file}: {error.strerror}. Check the path.") from None
    except UnicodeDecodeError as error:
        line = content.count(b"\n", 0, error.start) + 1
        raise EvexError("CONFIG_INVALID", f"Line {line} of {file} is not UTF-8. Save the file as UTF-8.") from None
    except (ValueError, RecursionError) as error:
        raise EvexError("CONFIG_INVALID", f"Cannot read {file} as JSON: {error}. {_remedy(error)}.") from None
    if not isinstance(values, dict):
        raise EvexError("CONFIG_INVALID", f"{file} must hold one JSON object. Put its keys between {{ and }}.")
    return values


def _remedy(error: Exception) -> str:
    """The parser says what it expected, and not what it found. The text is not quoted, as it may hold a secret."""
    if isinstance(error, json.JSONDecodeError):
        before, rest = error.doc[: error.pos].rstrip(), error.doc[error.pos :]
        if not (before or rest):
            return "The file is empty; write {} in it"
        if rest.startswith(("//", "/*", "#")):
            return "JSON has no comments; remove this one"
        if rest.startswith("```"):
            return "Remove the lines of the Markdown fence"
        if rest.startswith(("'", "\u201c")):
            return 'Use straight double quotes (")'
        if before.endswith(",") and rest.startswith(("}", "]")):
            return "Remove the comma before that bracket"
    return "Correct it and try again"


def _without_duplicates(pairs: list[tuple[str, object]]) -> Json:
    values: Json = {}
    for key, value in pairs:
        if key in values and key != "_notes":
            raise ValueError(f"the key {key[:100]!r} appears twice in one object")
        values[key] = value
    return values


def _text(name: str) -> str | None:
    text = os.environ.get(f"AGENT_BRIDGE_{name}")
    # A bundle's host passes the placeholder itself for a field that the user left empty.
    return text if text and not text.startswith("${user_config.") else None


def _flag(name: str, default: bool) -> bool:
    text = (_text(name) or str(default)).strip().lower()
    if text not in ("true", "1", "false", "0"):
        raise EvexError("CONFIG_INVALID", f"AGENT_BRIDGE_{name} is neither true nor false. Set it to one of them.")
    return text in ("true", "1")


def _required(name: str, purpose: str) -> str:
    if not (text := _text(name)):
        raise EvexError("CONFIG_INVALID", f"Bundle mode needs AGENT_BRIDGE_{name}. Set it to {purpose}.")
    return text


def _bundle() -> Json:
    """The config of a desktop bundle, whose host can pass nothing but variables."""
    root = _required("ALLOWED_ROOT", "the folder that agents may work in")
    agents: Json = {
        name: {"enabled": _flag(f"ENABLE_{name.upper()}", name != "gemini")} for name in ("codex", "claude", "gemini")
    }
    policy: Json = {"sandboxCeiling": _text("SANDBOX_CEILING") or "read-only"}
    if _flag("ENABLE_MANUS", False):
        agents["manus"] = {
            "enabled": True,
            "credentialFile": _text("MANUS_CREDENTIAL_FILE"),
            "acknowledgeAccountDefaultCapabilities": _flag("MANUS_ACKNOWLEDGE_ACCOUNT_DEFAULT_CAPABILITIES", False),
            "accountCapabilityProfile": _text("MANUS_ACCOUNT_CAPABILITY_PROFILE"),
        }
    if _flag("REMOTE_EGRESS", False):
        if "manus" not in agents:
            raise EvexError(
                "CONFIG_INVALID", "AGENT_BRIDGE_REMOTE_EGRESS needs Manus. Set AGENT_BRIDGE_ENABLE_MANUS too."
            )
        policy["remoteEgress"] = {
            "enabled": True,
            "allowedAgents": ["manus"],
            "allowedRoots": [root],
            "allowedDataClasses": [_required("REMOTE_DATA_CLASS", "the class of data that may leave this machine")],
        }
    return {
        "allowedRoots": [root],
        # One daemon owns a state folder, and the default one may belong to a config file.
        "stateDir": _text("STATE_DIR") or "~/.agent-bridge/bundle",
        "defaults": {"cwd": root, "sandbox": _text("DEFAULT_SANDBOX") or "read-only"},
        "policy": policy,
        "agents": agents,
    }
