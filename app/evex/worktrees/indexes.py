"""The user's settings for package indexes, proxies and certificates, without the credentials among them. Blocks."""

import os
import re
import tomllib
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any
from urllib.parse import unquote, urlsplit
from urllib.request import getproxies

import tomlkit

from evex.system.git import read_control_file
from evex.system.proxy import port_of

CARGO_CONFIG = "~/.cargo/config.toml"
_FILES = (
    *("~/.npmrc", "~/.config/pnpm/rc", "~/.config/pnpm/config.yaml", "~/.yarnrc", "~/.yarnrc.yml", "~/.bunfig.toml"),
    *("~/.config/pip/pip.conf", "~/.pip/pip.conf", "~/Library/Application Support/pip/pip.conf"),
    *("~/.config/uv/uv.toml", "~/.config/pypoetry/config.toml", "~/.config/go/env", CARGO_CONFIG),
    *("/etc/pip.conf", "/etc/xdg/pip/pip.conf", "/etc/uv/uv.toml", "/etc/npmrc", "/usr/etc/npmrc"),
)
_IN_A_PROJECT = (".npmrc", ".yarnrc.yml", "uv.toml", "bunfig.toml")  # often ignored, for the token in them
_NAMING_A_FILE = ("PIP_CONFIG_FILE", "UV_CONFIG_FILE", "NPM_CONFIG_USERCONFIG", "npm_config_userconfig")
_CERTIFICATES = (
    *("SSL_CERT_FILE", "SSL_CERT_DIR", "NODE_EXTRA_CA_CERTS"),
    *("REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE", "GIT_SSL_CAINFO"),
)
_VARIABLE = re.compile(
    r"(PIP|UV|POETRY|P?NPM_CONFIG|YARN|BUN_CONFIG|COREPACK|CARGO)_\w*"
    r"(INDEX|REGISTR|REPOSITOR|MIRROR|LINKS|CERT|CA_?FILE|CAINFO|TRUSTED|INSECURE|TLS|SSL|TIMEOUT|CONSTRAINT)\w*"
    r"|\w+_(MIRROR|SKIP_\w*DOWNLOAD|DOWNLOAD_(HOST|BASE_URL)|INSTALL_BINARY|BINARY_SITE)"  # of an install script
    r"|GO(PROXY|PRIVATE|NOPROXY|SUMDB|NOSUMDB|INSECURE)|" + "|".join(_CERTIFICATES),
    re.IGNORECASE,
)
_SECRET = re.compile(r"token|passw|secret|auth|user(name)?$|credential|login|key(file)?$|client.?cert|certfile", re.I)
_PROXY = re.compile(r"(https?.?|no.?)?proxy", re.IGNORECASE)
_LOCATION = re.compile(
    r"index|registr|links|cert|ca.?(file|info|bundle)|constraint|url|mirror|host|site|goproxy|scope", re.I
)
_LOGIN_IN_URL = re.compile(r"(?<=://)[^/\s\"']*@")
_SETTING = re.compile(r"""\s*(?:-\s+)?["']?(.+?)["']?(?:\s*=\s*|:\s+|:$|\s+(?=["']))(.*)""")
_SHORTEST_SECRET = 8


@dataclass
class Indexes:
    files: dict[Path, str] = field(default_factory=dict)  # what a set-up reads in place of each
    project_files: dict[str, str] = field(default_factory=dict)  # by their path in the project
    variables: dict[str, str] = field(default_factory=dict)
    hosts: set[str] = field(default_factory=set)  # as host:port
    readable: set[Path] = field(default_factory=set)  # certificates and local indexes
    proxies: dict[str, str] = field(default_factory=getproxies)
    withheld: list[str] = field(default_factory=list)  # what holds credentials, named as `setupSecrets` would
    secrets: set[str] = field(default_factory=set)  # that were granted, and must not show in the output

    def redact(self, text: str) -> str:
        for secret in sorted(self.secrets, key=len, reverse=True):
            text = text.replace(secret, "[hidden]")
        return text


def read_indexes(checkout: Path | None, folder: str, grants: Sequence[str], readable: Sequence[Path]) -> Indexes:
    """`grants` are a project's `setupSecrets`. To name one of the settings files as `readable` grants it too."""
    indexes = Indexes()
    granted_files = {Path(grant).expanduser() for grant in grants if grant.startswith(("/", "~"))}
    named = [os.environ[name] for name in _NAMING_A_FILE if name in os.environ]
    for path in dict.fromkeys([*(Path(name).expanduser() for name in (*_FILES, *named)), *granted_files]):
        is_granted = path in granted_files or path.resolve() in readable
        shown = str(path).replace(str(Path.home()), "~", 1)
        if (text := _take_file(indexes, _where_it_lies(path), shown, is_granted=is_granted)) is not None:
            indexes.files[path] = text
        elif is_granted:
            indexes.readable.add(path)
    in_project = {os.path.normpath(grant) for grant in grants if not grant.startswith(("/", "~"))}
    usual = {os.path.join(place, name) for place in ("", folder) for name in _IN_A_PROJECT}
    for name in sorted(usual | in_project) if checkout else ():
        assert checkout
        if (checkout / name).resolve().is_relative_to(checkout):
            # The repository may have brought this file, so it opens no path and names no proxy.
            own = replace(indexes, readable=set())
            text = _take_file(own, checkout / name, name, is_granted=name in in_project)
            indexes.project_files |= {} if text is None else {name: text}
    for name, value in os.environ.items():
        if name in grants or name in _NAMING_A_FILE or _VARIABLE.fullmatch(name):
            _take_variable(indexes, name, value, is_granted=name in grants)
    if (netrc := Path.home() / ".netrc").exists() and netrc not in granted_files:
        indexes.withheld.append("~/.netrc")
    return indexes


def certificates() -> dict[str, str]:
    return {name: path for name in _CERTIFICATES if os.path.isabs(path := os.environ.get(name, ""))}


def _where_it_lies(path: Path) -> Path:
    """The sandbox has none of the variables that move these folders."""
    for usual, variable in ((".config", "XDG_CONFIG_HOME"), (".cargo", "CARGO_HOME")):
        if os.environ.get(variable) and path.is_relative_to(Path.home() / usual):
            return Path(os.environ[variable]) / path.relative_to(Path.home() / usual)
    return path


def _take_variable(indexes: Indexes, name: str, value: str, *, is_granted: bool) -> None:
    plain = "" if _SECRET.search(name) or not _VARIABLE.fullmatch(name) else _LOGIN_IN_URL.sub("", value)
    plain = value if name in _NAMING_A_FILE else plain
    _note_locations(indexes, name, plain)
    if is_granted:
        indexes.secrets |= _words(value) - _words(plain)
    elif plain != value:
        indexes.withheld.append(name)
    if is_granted or plain:
        indexes.variables[name] = value if is_granted else plain


def _take_file(indexes: Indexes, file: Path, shown: str, *, is_granted: bool) -> str | None:
    if (text := read_control_file(file.resolve())) is None:
        return None
    text = os.fsencode(text).decode("utf-8-sig", "replace")
    found = Indexes(proxies={})
    plain = _plain_toml(found, text) if file.suffix == ".toml" else "".join(_plain_lines(found, text))
    indexes.hosts |= found.hosts
    indexes.readable |= found.readable
    indexes.proxies = found.proxies | indexes.proxies
    if not is_granted:
        indexes.withheld += [shown] if found.withheld else []
        return plain
    is_settings = file.name in {*_IN_A_PROJECT, *map(os.path.basename, _FILES)}
    indexes.secrets |= _words(text) - _words(plain if is_settings else "")
    # A proxy of its own would be out of reach.
    return "".join(f"{line}\n" for line in text.splitlines() if not _PROXY.fullmatch(_key_and_value(line)[0]))


def _plain_lines(found: Indexes, text: str) -> Iterator[str]:
    """Of INI and simple YAML. A line that sets nothing goes on with the setting before it."""
    key = ""
    for line in text.splitlines():
        if line.strip()[:1] not in ("", "#", ";"):  # a comment may be an old token
            name, value = _key_and_value(line)
            key = "" if line.startswith("[") else name or key
            if _keeps(found, key, value):
                yield f"{_LOGIN_IN_URL.sub('', line)}\n"


def _plain_toml(found: Indexes, text: str) -> str:
    def plain(key: str, value: Any) -> Any:
        if isinstance(value, dict):
            tables = (dict, list)
            kept = (k for k, v in value.items() if isinstance(v, tables) or _keeps(found, f"{key}.{k}", str(v)))
            return {name: plain(f"{key}.{name}", value[name]) for name in kept}
        if isinstance(value, list):
            return [plain(key, each) for each in value if isinstance(each, dict) or _keeps(found, key, str(each))]
        return _LOGIN_IN_URL.sub("", value) if isinstance(value, str) else value

    with suppress(ValueError, RecursionError):
        return tomlkit.dumps(plain("", tomllib.loads(text)))
    return ""


def _key_and_value(line: str) -> tuple[str, str]:
    setting = _SETTING.fullmatch(line)
    return (setting[1], setting[2].strip("\"' ")) if setting else ("", line.strip())


def _keeps(found: Indexes, key: str, value: str) -> bool:
    """Whether a setting may stay. Notes what it says."""
    name = re.split(r"[.:]", key)[-1]
    is_secret = bool(_SECRET.search(name)) and "/" not in name and value.lower() not in ("true", "false")
    if _PROXY.fullmatch(name):
        kind = next((kind for kind in ("https", "no") if name.lower().startswith(kind)), "all")
        found.proxies |= {} if value.lower() in ("", "null", "false") else {kind: value}
        return False
    if is_secret or _LOGIN_IN_URL.search(value):
        found.withheld.append(key)
    if not is_secret:
        _note_locations(found, key, _LOGIN_IN_URL.sub("", value))
    return not is_secret


def _note_locations(indexes: Indexes, key: str, value: str) -> None:
    for word in re.split(r"[\s,|\"']+", value) if _LOCATION.search(key) else ():
        with suppress(ValueError):
            url = urlsplit(re.sub(r"^\w+[=+]", "", word))  # as in name=URL and sparse+URL
            if url.scheme in ("http", "https"):
                indexes.hosts.add(f"{url.hostname}:{port_of(url)}")
            elif url.scheme in ("file", "") and (path := Path(os.path.expanduser(unquote(url.path)))).is_absolute():
                indexes.readable |= set() if Path.home().is_relative_to(path) else {path}


def _words(text: str) -> set[str]:
    return {word for word in re.findall(r"[\w+/.~%!$*-]+", text) if len(word) >= _SHORTEST_SECRET}
