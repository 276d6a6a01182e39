"""What every agent CLI is kept from: our variables, our files and the other vendors' logins."""

import os
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from urllib.parse import urlsplit

from evex.core.errors import EvexError
from evex.core.sandbox import Network
from evex.settings import Settings
from evex.settings.local import CliAgent, ModelProvider
from evex.system.files import is_placeholder

_INHERITED = frozenset(
    """
    HOME USER LOGNAME SHELL TMPDIR TEMP TMP LANG LANGUAGE TZ TERM COLORTERM NO_COLOR CI
    XDG_CONFIG_HOME XDG_DATA_HOME XDG_CACHE_HOME XDG_STATE_HOME XDG_RUNTIME_DIR DBUS_SESSION_BUS_ADDRESS
    SSL_CERT_FILE SSL_CERT_DIR NODE_EXTRA_CA_CERTS REQUESTS_CA_BUNDLE CURL_CA_BUNDLE
    HTTP_PROXY HTTPS_PROXY ALL_PROXY NO_PROXY
    SYSTEMROOT SYSTEMDRIVE WINDIR COMSPEC PATHEXT USERPROFILE USERNAME HOMEDRIVE HOMEPATH
    APPDATA LOCALAPPDATA PROGRAMDATA PROGRAMFILES PROGRAMFILES(X86)
    """.split()  # noqa: SIM905
)
_NO_PROXY = ("NO_PROXY", "no_proxy")

# In a project, these make the user's own agents run commands outside any sandbox.
AGENT_CONFIGS = (".claude", ".codex", ".gemini", ".mcp.json")

SHELL_READS_OUTSIDE = "Its shell can read files outside the working directory, except EVEX's own and the CLIs' logins."


def search_path() -> list[str]:
    """A relative entry would let a repository supply `node`."""
    return [entry for entry in os.get_exec_path() if os.path.isabs(entry)]


def inherited_environment(program: Path, own_variables: Iterable[str]) -> dict[str, str]:
    allowed = _INHERITED.union(own_variables)
    env = {name: value for name, value in os.environ.items() if name.upper() in allowed or name.startswith("LC_")}
    # A desktop host has a bare PATH, and a version manager keeps `node` beside the program that needs it.
    return {**env, "PATH": os.pathsep.join(dict.fromkeys([*search_path(), str(program.parent)]))}


def past_the_proxy(url: str, env: Mapping[str, str]) -> dict[str, str]:
    """The variables that keep requests for `url` from a proxy. Programs differ in which spelling they read first."""
    listed = [host.strip() for name in _NO_PROXY for host in env.get(name, "").split(",") if host.strip()]
    hosts = ["*"] if listed and set(listed) == {"*"} else [*listed, urlsplit(url).hostname or ""]
    return dict.fromkeys(_NO_PROXY, ",".join(dict.fromkeys(hosts)))


def allowed_hosts(network: Network) -> list[str]:
    return ["*"] if network is True else list(network or ())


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


@contextmanager
def placeholders_removed(cwd: Path) -> Iterator[None]:
    """A sandbox that is killed leaves its placeholders behind."""

    def entries() -> set[Path]:
        found = {*cwd.glob(".*"), *cwd.glob(".claude/*"), *cwd.glob(".git/*")}
        return {path for path in found if not path.parent.is_symlink()}

    before = entries()
    try:
        yield
    finally:
        for path in sorted(entries() - before, reverse=True):
            with suppress(OSError):
                if is_placeholder(path):
                    path.unlink()
                elif path.name in (*AGENT_CONFIGS, ".agents", ".aws", ".git") or path.parent.name == ".claude":
                    path.rmdir()  # fails unless it is an empty folder


@contextmanager
def empty_folders(cwd: Path, names: Iterable[str]) -> Iterator[None]:
    """Those of these names that are free."""
    folders = [cwd / name for name in names]
    for folder in folders:
        with suppress(OSError):
            folder.mkdir()
    try:
        yield
    finally:
        for folder in folders:
            with suppress(OSError):
                folder.rmdir()


def vendor_folder(variable: str, default: str) -> Path:
    return Path(os.environ.get(variable) or Path.home() / default)


def gemini_folder() -> Path:
    return vendor_folder("GEMINI_CLI_HOME", "") / ".gemini"


def refuse_writing_over_us(settings: Settings, cwd: Path) -> None:
    """Denying a path is not enough: a writer could move its parent and put a config of its own in its place."""
    for path in (settings.file, settings.state_dir):
        if path and path.is_relative_to(cwd):
            raise EvexError(
                "SANDBOX_UNAVAILABLE",
                f"An agent that writes in {cwd} could replace {path} and raise its own limits. "
                "Pass a narrower cwd, or have the user move that out of the project.",
            )


def secret_paths(settings: Settings) -> list[Path]:
    """The existing files and folders that no sandboxed agent may read or write. None lies inside another."""
    agents = [agent for _, agent in settings.agents if isinstance(agent, CliAgent)]
    candidates = [
        settings.state_dir,
        settings.file,
        settings.secrets.directory,
        settings.workspace_root / "control",
        settings.server.socket and settings.server.socket.with_name(settings.server.socket.name + ".key"),
        *(agent.provider.api_key_file for agent in agents),
        settings.agents.manus.credential_file,
        vendor_folder("CODEX_HOME", ".codex") / "auth.json",
        vendor_folder("CLAUDE_CONFIG_DIR", ".claude") / ".credentials.json",
        gemini_folder() / "oauth_creds.json",
        gemini_folder() / ".env",
    ]
    paths = {path.resolve() for path in candidates if path and os.path.exists(path)}
    return sorted(path for path in paths if paths.isdisjoint(path.parents))
