"""Finds the programs that the user has in their checkout, for a worktree that lies elsewhere. Everything here blocks.

A version manager picks by the current folder, by files that may be untracked or above the checkout, and often only in
an interactive shell. So its files are read here as data, and the versions that they name go first on the PATH.
"""

import os
import re
import shutil
import tomllib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from evex.system.git import read_control_file

PROGRAMS = {
    "Python": ("python", "python3", "pytest", "uv", "poetry", "pip", "tox", "nox"),
    "JavaScript": ("node", "npm", "npx", "pnpm", "yarn", "bun", "jest", "vitest"),
    "Rust": ("cargo", "rustc"),
    "Go": ("go",),
}
COMMON_PROGRAMS = [program for programs in PROGRAMS.values() for program in programs]

_ONE_TOOL = {".python-version": "python", ".nvmrc": "node", ".node-version": "node", ".ruby-version": "ruby"}
VERSION_FILES = ("mise.local.toml", "mise.toml", ".mise.toml", ".tool-versions", *_ONE_TOOL)

# The variable that locates each manager, and where it is by default. They hold programs and packages, and no logins.
_MANAGERS = {
    "MISE_DATA_DIR": ".local/share/mise",
    "ASDF_DATA_DIR": ".asdf",
    "PYENV_ROOT": ".pyenv",
    "RBENV_ROOT": ".rbenv",
    "NVM_DIR": ".nvm",
    "FNM_DIR": ".local/share/fnm",
    "VOLTA_HOME": ".volta",
    "RUSTUP_HOME": ".rustup",
    "UV_PYTHON_INSTALL_DIR": ".local/share/uv/python",
}
# Where each keeps the versions of a tool, or of any.
_INSTALLS = (
    ("MISE_DATA_DIR", None, "installs/{}"),
    ("ASDF_DATA_DIR", None, "installs/{}"),
    ("PYENV_ROOT", "python", "versions"),
    ("RBENV_ROOT", "ruby", "versions"),
    ("NVM_DIR", "node", "versions/node"),
    ("FNM_DIR", "node", "node-versions"),
)
_OTHER_NAMES = {"node": "nodejs", "nodejs": "node", "go": "golang", "golang": "go"}
_MORE_TOOLCHAINS = (
    *(".local/share/uv/tools", ".local/pipx", ".local/share/pipx", ".tool-versions", ".sdkman/candidates"),
    *(".cargo/registry", ".cargo/git", "go/pkg/mod", ".m2/repository"),
)
# A desktop host starts the daemon with a bare PATH.
_USUAL_BINS = (
    *("~/.local/bin", "~/.cargo/bin", "~/.bun/bin", "~/.volta/bin", "~/.local/share/pnpm", "~/.pyenv/shims"),
    *("/opt/homebrew/bin", "/usr/local/bin", "/usr/local/go/bin"),
)
_BESIDE_BIN = ("lib", "lib64", "libexec", "include", "pyvenv.cfg")
_INHERITED = ("LANG", "LC_ALL", "TZ", "USER", "JAVA_HOME", "GOROOT", "ASDF_DIR", "PYENV_VERSION", "RUSTUP_TOOLCHAIN")


def variables(version_files: Mapping[str, str], checkout: Path | None, folder: str) -> dict[str, str]:
    """PATH and what else locates a toolchain. `version_files` are the commit's, innermost first."""
    found = {name: os.environ[name] for name in _INHERITED if name in os.environ}
    found |= {name: str(place) for name in _MANAGERS if (place := _manager(name)).is_dir()}
    start = checkout / folder if checkout else None
    pins = _pins([*version_files.items(), *_files_around(start)])
    pinned = [str(programs) for tool, version in pins.items() if (programs := _installed(tool, version))]
    last = [*map(os.path.expanduser, _USUAL_BINS), *map(str, filter(None, [_installed("node", "default")]))]
    # What lies in the user's checkout, such as its .venv, would run the user's code in place of the worktree's.
    inherited = [entry for entry in os.get_exec_path() if os.path.isabs(entry) and not _is_in(entry, checkout)]
    found["PATH"] = os.pathsep.join(dict.fromkeys([*pinned, *inherited, *filter(os.path.isdir, last)]))
    if re.fullmatch(r"\d+(\.\d+)+", pins.get("python", "")):
        found["UV_PYTHON"] = pins["python"]
    if start and (toolchain := _rustup_override(start)):
        found["RUSTUP_TOOLCHAIN"] = toolchain
    return found


def readable(search_path: str, programs: Iterable[str]) -> list[Path]:
    """What the folders on that PATH need, and these programs wherever their links lead."""
    home = Path.home()
    folders = [Path(entry) for entry in search_path.split(os.pathsep) if os.path.isabs(entry)]
    for found in filter(None, (shutil.which(program, path=search_path) for program in programs)):
        if os.path.isabs(found):
            program = Path(os.path.realpath(found))
            packages = [folder for folder in program.parents if folder.name == "node_modules"]
            folders += [Path(found).parent, program.parent, *packages[-1:]]
    prefixes = [folder.parent for folder in folders if folder.name == "bin"]
    prefixes += [base for prefix in prefixes if (base := _base_of_virtualenv(prefix))]
    folders += [prefix / name for prefix in prefixes for name in ("bin", *_BESIDE_BIN)]
    folders += [prefix for prefix in prefixes if (prefix / "go.env").exists() or (prefix / "conda-meta").exists()]
    folders = [path for folder in folders for path in _without_a_project(folder)]
    folders += [*map(_manager, _MANAGERS), *(home / name for name in _MORE_TOOLCHAINS)]
    return [folder for folder in folders if not home.is_relative_to(folder)]


def identity(search_path: str, programs: Iterable[str]) -> list[str]:
    """Changes when one of these programs does."""
    found = filter(None, (shutil.which(program, path=search_path) for program in programs))
    return [f"{os.path.realpath(program)} {os.stat(program).st_size}" for program in found]


def _without_a_project(folder: Path) -> list[Path]:
    """A checkout is put on the PATH for its scripts, and may hold a `.env` too."""
    if not os.path.exists(folder / ".git"):
        return [folder]
    return [file for file in folder.glob("[!.]*") if file.is_file() and os.access(file, os.X_OK)]


def _manager(variable: str) -> Path:
    return Path(os.environ.get(variable) or Path.home() / _MANAGERS[variable])


def _is_in(entry: str, checkout: Path | None) -> bool:
    return bool(checkout and Path(os.path.realpath(entry)).is_relative_to(checkout))


def _files_around(start: Path | None) -> Iterator[tuple[str, str]]:
    folders = [start, *start.parents] if start else []
    files = [folder / name for folder in (*folders, Path.home()) for name in VERSION_FILES]
    files.append(Path(os.environ.get("XDG_CONFIG_HOME") or Path.home() / ".config", "mise/config.toml"))
    return ((str(file), text) for file in files if (text := read_control_file(Path(os.path.realpath(file)))))


def _pins(files: Sequence[tuple[str, str]]) -> dict[str, str]:
    """The version of each tool. The first file to name one wins."""
    pins: dict[str, str] = {}
    for path, text in files:
        rows = [words for line in text.lstrip("\ufeff").splitlines() if (words := line.partition("#")[0].split())]
        if tool := _ONE_TOOL.get(os.path.basename(path)):
            named = [(tool, words[0]) for words in rows[:1]]
        else:
            named = (
                _mise_tools(text) if path.endswith(".toml") else [(words[0], words[1]) for words in rows if words[1:]]
            )
        for tool, version in named:
            if _OTHER_NAMES.get(tool) not in pins:
                pins.setdefault(tool, version)
    return pins


def _mise_tools(text: str) -> list[tuple[str, str]]:
    named = []
    with suppress(ValueError, AttributeError, LookupError):
        for tool, wanted in tomllib.loads(text).get("tools", {}).items():
            first = wanted[0] if isinstance(wanted, list) else wanted
            named.append((re.sub("[:/]", "-", tool), str(first["version"] if isinstance(first, dict) else first)))
    return named


def _installed(tool: str, version: str) -> Path | None:
    """The folder with the programs of the newest installed version that fits."""
    for _ in range(3):  # nvm's aliases lead to others, as `default` to `lts/*` to `lts/jod`
        if tool == "node" and ".." not in version:
            version = read_control_file(_manager("NVM_DIR") / "alias" / version.lstrip("/")) or version
    wanted = version.removeprefix("v")
    if not re.fullmatch(r"\w[\w.+-]*", tool):
        return None
    for variable, only_for, pattern in _INSTALLS:
        names = [name for name in (tool, _OTHER_NAMES.get(tool)) if name and only_for in (None, name)]
        installs = [place for name in names for place in (_manager(variable) / pattern.format(name)).glob("*")]
        if fitting := [place for place in installs if f"{place.name.removeprefix('v')}.".startswith(f"{wanted}.")]:
            newest = max(fitting, key=lambda place: [int(number) for number in re.findall(r"\d+", place.name)])
            inner = (newest / name for name in ("bin", "installation/bin", "go/bin"))
            return next((folder for folder in inner if folder.is_dir()), newest)
    return None


def _rustup_override(start: Path) -> str | None:
    """`rustup override` goes by a folder's path."""
    with suppress(ValueError):
        settings = tomllib.loads(read_control_file(_manager("RUSTUP_HOME") / "settings.toml") or "")
        overrides: dict[str, str] = settings.get("overrides", {})
        return next((overrides[str(place)] for place in (start, *start.parents) if str(place) in overrides), None)
    return None


def _base_of_virtualenv(prefix: Path) -> Path | None:
    home = re.search(r"(?m)^home = (/.*)", read_control_file(prefix / "pyvenv.cfg") or "")
    return Path(home[1]).parent if home else None
