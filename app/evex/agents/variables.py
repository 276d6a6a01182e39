"""The variables that an agent's CLI is started with."""

import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from urllib.parse import urlsplit

from evex.core.errors import EvexError
from evex.settings.local import ModelProvider

_PROXIES = ("HTTP_PROXY", "HTTPS_PROXY", "ALL_PROXY", "NO_PROXY")
NETWORK_VARIABLES = (
    *(*_PROXIES, *map(str.lower, _PROXIES)),
    *("SSL_CERT_FILE", "SSL_CERT_DIR", "NODE_EXTRA_CA_CERTS", "REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE"),
)
_INHERITED = frozenset(
    """
    HOME USER LOGNAME SHELL TMPDIR TEMP TMP LANG LANGUAGE TZ TERM COLORTERM NO_COLOR CI
    XDG_CONFIG_HOME XDG_DATA_HOME XDG_CACHE_HOME XDG_STATE_HOME XDG_RUNTIME_DIR DBUS_SESSION_BUS_ADDRESS
    SYSTEMROOT SYSTEMDRIVE WINDIR COMSPEC PATHEXT USERPROFILE USERNAME HOMEDRIVE HOMEPATH
    APPDATA LOCALAPPDATA PROGRAMDATA PROGRAMFILES PROGRAMFILES(X86)
    """.split()  # noqa: SIM905
)
_NO_PROXY = ("NO_PROXY", "no_proxy")


def search_path() -> list[str]:
    """A relative entry would let a repository supply `node`."""
    return [entry for entry in os.get_exec_path() if os.path.isabs(entry)]


def inherited_environment(program: Path, own_variables: Iterable[str]) -> dict[str, str]:
    allowed = _INHERITED.union(NETWORK_VARIABLES, own_variables)
    env = {name: value for name, value in os.environ.items() if name.upper() in allowed or name.startswith("LC_")}
    # A desktop host has a bare PATH, and a version manager keeps `node` beside the program that needs it.
    return {**env, "PATH": os.pathsep.join(dict.fromkeys([*search_path(), str(program.parent)]))}


def past_the_proxy(url: str, env: Mapping[str, str]) -> dict[str, str]:
    """The variables that keep requests for `url` from a proxy. Programs differ in which spelling they read first."""
    listed = [host.strip() for name in _NO_PROXY for host in env.get(name, "").split(",") if host.strip()]
    hosts = ["*"] if listed and set(listed) == {"*"} else [*listed, urlsplit(url).hostname or ""]
    return dict.fromkeys(_NO_PROXY, ",".join(dict.fromkeys(hosts)))


def api_key(name: str, provider: ModelProvider) -> str | None:
    """A key replaces the CLI's login and is billed apart from it, so one is used only if the settings name it."""
    if provider.api_key_env:
        key, source = os.environ.get(provider.api_key_env, ""), f"The variable {provider.api_key_env}"
    elif provider.api_key_file:
        source = f"The file {provider.api_key_file}"
        try:
            key = provider.api_key_file.read_text("utf-8-sig")
        except (OSError, ValueError):
            key = ""
    else:
        return None
    if len(key.split()) != 1 or "\0" in key:
        raise EvexError(
            "AGENT_AUTH_FAILED",
            f"{source}, named in agents.{name}.provider, is missing or does not hold just an API key. Correct it.",
        )
    return key.strip()


def codex_folder() -> Path:
    return Path(os.environ.get("CODEX_HOME") or Path.home() / ".codex")


def claude_folder() -> Path:
    return Path(os.environ.get("CLAUDE_CONFIG_DIR") or Path.home() / ".claude")


def gemini_folder() -> Path:
    return Path(os.environ.get("GEMINI_CLI_HOME") or Path.home()) / ".gemini"
