"""How each package manager installs and tests a project, and which of them a project uses. No I/O."""

import json
import posixpath
import re
import shlex
import tomllib
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from fnmatch import translate
from typing import Any, NamedTuple

from evex.system.toolchains import PROGRAMS

Argv = tuple[str, ...]

# A change to one of these, anywhere in the tree, calls for a new set-up even if the last one never opened it.
_MANIFESTS = (
    *("pyproject.toml", "setup.py", "setup.cfg", "*requirements*.txt", "uv.toml", "poetry.toml", "*.lock", "*.lockb"),
    *("package.json", "package-lock.json", "npm-shrinkwrap.json", "pnpm-*.yaml", ".pnpmfile.*", "binding.gyp"),
    *(".npmrc", ".yarnrc", ".yarnrc.yml", "bunfig.toml", "Cargo.toml", "go.mod", "go.sum", "go.work"),
)
is_manifest = re.compile("|".join(map(translate, _MANIFESTS))).match
# The files whose text the recipes look at.
READ = ("pyproject.toml", "setup.py", "setup.cfg", "package.json", "Cargo.toml")

_FOR_TESTS = ("test", "tests", "testing", "dev", "develop", "development")
_REQUIREMENTS = (
    *("requirements.txt", "requirements/base.txt", "tests/requirements.txt"),
    *(form.format(name) for name in _FOR_TESTS for form in ("requirements-{}.txt", "requirements_{}.txt")),
    *(form.format(name) for name in _FOR_TESTS for form in ("{}-requirements.txt", "requirements/{}.txt")),
)
_PYTHON_TEST = re.compile(r"(.*/)?(test_[^/]*|[^/]*_test|tests)\.py")
_PYTEST = ("python", "-m", "pytest")
_VENV_PYTHON = ".venv/bin/python"


@dataclass(frozen=True)
class ProjectFolder:
    """A folder of a commit."""

    path: str  # from the top, which is ""
    files: Mapping[str, str]  # every file of the commit, with its text if it is among READ

    def has(self, *names: str) -> bool:
        return any(posixpath.join(self.path, name) in self.files for name in names)

    def text(self, name: str) -> str:
        return self.files.get(posixpath.join(self.path, name), "")

    def below(self) -> Iterator[str]:
        start = f"{self.path}/" if self.path else ""
        return (name.removeprefix(start) for name in self.files if name.startswith(start))

    def value(self, name: str, *keys: str) -> Any:
        """From a JSON or TOML file. One that cannot be read holds nothing, and its installer will say why."""
        try:
            found = (json.loads if name.endswith(".json") else tomllib.loads)(self.text(name))
        except (ValueError, RecursionError):
            return None
        for key in keys:
            found = found.get(key) if isinstance(found, dict) else None
        return found

    def upward(self) -> list["ProjectFolder"]:
        parts = self.path.split("/") if self.path else []
        return [ProjectFolder("/".join(parts[:length]), self.files) for length in range(len(parts), -1, -1)]


class SetupStep(NamedTuple):
    argv: Argv
    # If it fails with words that match `stale`, the lock file is behind the manifest, and these install without it.
    stale: str = ""
    unlocked: tuple[Argv, ...] = ()


@dataclass(frozen=True, kw_only=True)
class Recipe:
    name: str
    language: str
    locks: tuple[str, ...]  # any of these shows that it is used, and where its workspace has its root
    chosen_by: Callable[[ProjectFolder], bool]  # or, with no lock file, this
    install: Callable[[ProjectFolder, bool], Sequence[SetupStep]]  # is told whether there is a lock file
    test: Callable[[ProjectFolder], Argv | None]
    lookup: Argv  # reaches the index that it is set to use, and nothing else
    download_variables: tuple[str, ...] = ()  # say where it keeps what it has downloaded
    bin: str = ""  # where it puts programs


@dataclass(frozen=True)
class Derived:
    recipes: tuple[Recipe, ...] = ()
    setup: tuple[SetupStep, ...] = ()  # like `test`, to be run in the project's folder
    test: Argv | None = None
    bins: tuple[str, ...] = ()  # from the top


def _for_tests(folder: ProjectFolder, *keys: str) -> list[str]:
    names = folder.value("pyproject.toml", *keys)
    return [name for name in _FOR_TESTS if isinstance(names, dict) and name in names]


def _options(option: str, values: Sequence[str]) -> Argv:
    return tuple(word for value in values for word in (option, value))


def _python_test(folder: ProjectFolder) -> Argv | None:
    if folder.has("manage.py") and "pytest" not in folder.text("pyproject.toml") and not folder.has("pytest.ini"):
        return ("python", "manage.py", "test")
    return _PYTEST if any(map(_PYTHON_TEST.fullmatch, folder.below())) else None


def _with_pytest(folder: ProjectFolder, installer: Argv) -> list[SetupStep]:
    """Many projects leave it to tox or to the machine, where it would import some other copy of the project."""
    is_declared = re.search(r"""(?m)["']pytest\s*([<>=~!\[;"'])|^pytest\s*=(?!\s*\[)""", folder.text("pyproject.toml"))
    return [SetupStep((*installer, "pytest"))] if _python_test(folder) == _PYTEST and not is_declared else []


def _uv(folder: ProjectFolder, locked: bool) -> list[SetupStep]:
    sync: Argv = ("uv", "sync", "--all-packages")
    sync += _options("--extra", _for_tests(folder, "project", "optional-dependencies"))
    sync += _options("--group", [name for name in _for_tests(folder, "dependency-groups") if name != "dev"])
    step = SetupStep((*sync, "--locked"), r"needs to be updated", (sync,)) if locked else SetupStep(sync)
    return [step, *_with_pytest(folder, ("uv", "pip", "install"))]


def _poetry(folder: ProjectFolder, locked: bool) -> list[SetupStep]:
    extras = _for_tests(folder, "project", "optional-dependencies") or _for_tests(folder, "tool", "poetry", "extras")
    groups = _for_tests(folder, "tool", "poetry", "group")
    optional = [name for name in groups if folder.value("pyproject.toml", "tool", "poetry", "group", name, "optional")]
    install = ("poetry", "install", *_options("--extras", extras), *_options("--with", optional))
    step = SetupStep(install, r"changed significantly", (("poetry", "lock"), install))
    return [step, *_with_pytest(folder, ("poetry", "run", "pip", "install"))]


def _requirements(folder: ProjectFolder) -> list[str]:
    return sorted(filter(folder.has, _REQUIREMENTS))


def _is_python_project(folder: ProjectFolder) -> bool:
    return folder.has("setup.py") or any(folder.value("pyproject.toml", key) for key in ("project", "build-system"))


def _pip(folder: ProjectFolder, locked: bool) -> list[SetupStep]:
    pip, requirements = (_VENV_PYTHON, "-m", "pip", "install"), _requirements(folder)
    wanted = _options("-r", requirements)
    # An application may have a [project] table and be impossible to build.
    is_package = folder.has("setup.py") or folder.value("pyproject.toml", "build-system")
    if is_package or (_is_python_project(folder) and not requirements):
        setup = folder.text("setup.py") + folder.text("setup.cfg")
        in_setup = [name for name in _FOR_TESTS if re.search(rf"""(?m)["']{name}["']\s*:|^{name}\s*=""", setup)]
        # `dev` often holds a maintainer's every tool, so it is taken only if there is nothing narrower.
        extras = (_for_tests(folder, "project", "optional-dependencies") or in_setup)[:1]
        wanted += ("-e", f".[{extras[0]}]" if extras else ".")
    groups = _options("--group", _for_tests(folder, "dependency-groups")[:1])
    wanted += (*groups, *(["pytest"] if _python_test(folder) == _PYTEST else []))
    newer_pip = [SetupStep((*pip, "pip>=25.1"))] if groups else []
    return [SetupStep(("python3", "-m", "venv", ".venv")), *newer_pip, SetupStep((*pip, *wanted))]


def _node(name: str, locks: Argv, locked: Argv, stale: str, unlocked: Argv, test_all: Argv, downloads: Argv) -> Recipe:
    def has_test(folder: ProjectFolder) -> bool:
        script = folder.value("package.json", "scripts", "test")
        return isinstance(script, str) and "no test specified" not in script

    def test(folder: ProjectFolder) -> Argv | None:
        if has_test(folder):
            return (name, "run", "test")
        inner = (posixpath.dirname(path) for path in folder.below() if path.endswith("/package.json"))
        if _is_workspace(folder, "JavaScript") and any(
            has_test(ProjectFolder(posixpath.join(folder.path, path), folder.files)) for path in inner
        ):
            is_berry = name == "yarn" and folder.has(".yarnrc.yml")
            return ("yarn", "workspaces", "foreach", "--all", "run", "test") if is_berry else test_all
        return ("bun", "test") if name == "bun" and any(".test." in path for path in folder.below()) else None

    def is_chosen(folder: ProjectFolder) -> bool:
        named = str(folder.value("package.json", "packageManager") or "").partition("@")[0]
        usual = "pnpm" if folder.has("pnpm-workspace.yaml") else "npm"
        return folder.has("package.json") and name == (named or usual)

    return Recipe(
        name=name,
        language="JavaScript",
        locks=locks,
        chosen_by=is_chosen,
        install=lambda folder, has_lock: [SetupStep(locked, stale, (unlocked,)) if has_lock else SetupStep(unlocked)],
        test=test,
        lookup=("npm", "view", "npm", "version") if name != "bun" else ("bun", "add", "--dry-run", "is-number"),
        download_variables=downloads,
        bin="node_modules/.bin",
    )


# In a folder, the first that fits is used for its language.
RECIPES = (
    Recipe(
        name="uv",
        language="Python",
        locks=("uv.lock",),
        chosen_by=lambda folder: folder.value("pyproject.toml", "tool", "uv") is not None,
        install=_uv,
        download_variables=("UV_CACHE_DIR",),
        test=_python_test,
        lookup=("uv", "pip", "install", "--no-cache", "--no-deps", "--target=.", "iniconfig"),
        bin=".venv/bin",
    ),
    Recipe(
        name="Poetry",
        language="Python",
        locks=("poetry.lock",),
        chosen_by=lambda folder: folder.value("pyproject.toml", "tool", "poetry") is not None,
        install=_poetry,
        download_variables=("POETRY_CACHE_DIR", "PIP_CACHE_DIR"),
        test=_python_test,
        lookup=("python3", "-m", "pip", "download", "--no-cache-dir", "--no-deps", "iniconfig"),
        bin=".venv/bin",
    ),
    Recipe(
        name="pip",
        language="Python",
        locks=(),
        chosen_by=lambda folder: _is_python_project(folder) or bool(_requirements(folder)),
        install=_pip,
        download_variables=("PIP_CACHE_DIR",),
        test=_python_test,
        lookup=("sh", "-c", f"python3 -m venv .venv && {_VENV_PYTHON} -m pip download --no-cache-dir iniconfig"),
        bin=".venv/bin",
    ),
    _node(
        "pnpm",
        locks=("pnpm-lock.yaml",),
        locked=("pnpm", "install", "--frozen-lockfile"),
        stale=r"OUTDATED_LOCKFILE|LOCKFILE_CONFIG_MISMATCH",
        unlocked=("pnpm", "install", "--no-frozen-lockfile"),
        test_all=("pnpm", "--recursive", "run", "test"),
        downloads=("pnpm_config_store_dir", "npm_config_store_dir"),
    ),
    _node(
        "yarn",
        locks=("yarn.lock",),
        locked=("yarn", "install", "--frozen-lockfile"),
        stale=r"needs to be updated|would have been modified",
        unlocked=("yarn", "install", "--no-immutable"),
        test_all=("yarn", "workspaces", "run", "test"),
        downloads=("YARN_CACHE_FOLDER",),
    ),
    _node(
        "bun",
        locks=("bun.lock", "bun.lockb"),
        locked=("bun", "install", "--frozen-lockfile"),
        stale=r"lockfile is frozen",
        unlocked=("bun", "install"),
        test_all=("bun", "run", "--filter=*", "test"),
        downloads=("BUN_INSTALL_CACHE_DIR",),
    ),
    _node(
        "npm",
        locks=("package-lock.json", "npm-shrinkwrap.json"),
        locked=("npm", "ci"),
        stale=r"are in sync",
        unlocked=("npm", "install", "--no-save"),
        test_all=("npm", "run", "test", "--workspaces", "--if-present"),
        downloads=("npm_config_cache",),
    ),
    Recipe(
        name="Cargo",
        language="Rust",
        locks=("Cargo.lock",),
        chosen_by=lambda folder: folder.has("Cargo.toml"),
        install=lambda folder, locked: [
            SetupStep(("cargo", "fetch", "--locked"), r"--locked was passed", (("cargo", "fetch"),))
            if locked
            else SetupStep(("cargo", "fetch"))
        ],
        test=lambda folder: ("cargo", "test", *([] if folder.path else ["--workspace"])),
        lookup=("cargo", "info", "itoa"),
    ),
    Recipe(
        name="Go",
        language="Go",
        locks=(),
        chosen_by=lambda folder: folder.has("go.mod"),
        install=lambda folder, locked: [SetupStep(("go", "mod", "download"))],
        test=lambda folder: ("go", "test", "./..."),
        lookup=("go", "mod", "download", "golang.org/x/sync@latest"),
    ),
)
# By these a command shows which language it is for.


class _Use(NamedTuple):
    recipe: Recipe
    root: ProjectFolder  # where it installs
    home: ProjectFolder  # where it tests


def derive(files: Mapping[str, str], folder: str) -> Derived:
    """For the project in that folder or around it. Failing that, for those one level down, such as `frontend`."""
    start = ProjectFolder(folder, files)
    uses = _uses(start.upward())
    if not uses:
        inner = {name.partition("/")[0] for name in start.below() if name.count("/") == 1} - {"docs", "doc"}
        uses = [use for name in sorted(inner) for use in _uses([ProjectFolder(posixpath.join(folder, name), files)])]
    setup, tests = [], []
    for recipe, root, home in uses:
        for step in recipe.install(root, root.has(*recipe.locks)):
            unlocked = tuple(run_in(argv, root.path, folder) for argv in step.unlocked)
            setup.append(SetupStep(run_in(step.argv, root.path, folder), step.stale, unlocked))
        if found := next(((test, place.path) for place in (home, root) if (test := recipe.test(place))), None):
            tests.append(found)
    bins = (
        posixpath.join(place.path, use.recipe.bin) for use in uses for place in (use.home, use.root) if use.recipe.bin
    )
    recipes = tuple(dict.fromkeys(use.recipe for use in uses))
    return Derived(recipes, tuple(setup), _joined(tests, folder) if tests else None, tuple(dict.fromkeys(bins)))


def run_in(argv: Argv, place: str, folder: str) -> Argv:
    """The command that, started in `folder`, runs `argv` in `place`."""
    return _joined([(argv, place)], folder)


def is_for_another_language(command: Sequence[str], recipes: Sequence[Recipe]) -> bool:
    words = {posixpath.basename(word) for word in re.findall(r"[\w./-]+", " ".join(command))}
    languages = {language for language, programs in PROGRAMS.items() if words.intersection(programs)}
    return bool(languages) and languages.isdisjoint(recipe.language for recipe in recipes)


def _uses(folders: Sequence[ProjectFolder]) -> list[_Use]:
    """`folders` go from the inside out."""
    uses = []
    for language in PROGRAMS:
        recipes = [recipe for recipe in RECIPES if recipe.language == language]
        if not (projects := [folder for folder in folders if any(recipe.chosen_by(folder) for recipe in recipes)]):
            continue
        home, locks = projects[0], [name for recipe in recipes for name in recipe.locks]
        workspaces = [folder for folder in projects if _is_workspace(folder, language)]
        root = workspaces[0] if workspaces and not home.has(*locks) else home
        locked = [recipe for recipe in recipes if root.has(*recipe.locks)]
        chosen = [recipe for recipe in recipes if recipe.chosen_by(root)]
        # Of two lock files one is left over, and the manifest may say which. For npm it need say nothing.
        named = [recipe for recipe in locked if recipe in chosen and recipe.name != "npm"]
        uses.append(_Use((named or locked or chosen)[0], root, home))
    return uses


def _is_workspace(folder: ProjectFolder, language: str) -> bool:
    marks = {
        "Python": folder.value("pyproject.toml", "tool", "uv", "workspace"),
        "JavaScript": folder.has("pnpm-workspace.yaml") or folder.value("package.json", "workspaces"),
        "Rust": folder.value("Cargo.toml", "workspace"),
    }
    return bool(marks.get(language))


def _joined(commands: Sequence[tuple[Argv, str]], folder: str) -> Argv:
    """One command, to be run in `folder`, that runs each of these in its own folder."""
    if len(commands) == 1 and commands[0][1] == folder:
        return commands[0][0]
    ways = [(posixpath.relpath(f"/{place}", f"/{folder}"), shlex.join(argv)) for argv, place in commands]
    parts = [line if way == "." else f"(cd {shlex.quote(f'./{way}')} && {line})" for way, line in ways]
    return ("sh", "-c", " && ".join(parts))
