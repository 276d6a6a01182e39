"""Small projects for each package manager, locked by the real one. Each tests that `answer` is 42."""

import json
import os
import shutil
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import pytest

from tests.rigs import TOOLS
from tests.rigs.indexes import Index
from tests.rigs.repos import commit, make_repository, write

_PROGRAMS = [
    TOOLS / "bin",
    Path(sys.base_prefix, "bin"),
    *(Path(shutil.which(p) or "/").parent for p in ("node", "cargo")),
]
PATH = os.pathsep.join([*map(str, _PROGRAMS), os.defpath])
_RUSTUP = os.environ.get("RUSTUP_HOME") or os.path.expanduser("~/.rustup")
_IGNORED = ".venv\nnode_modules\n__pycache__\ntarget\n.yarn\n.pnp.*\n.env\n"

_PYPROJECT = """\
[project]
name = "shop"
version = "1.0"
description = "A sample"
requires-python = ">=3.11"
dependencies = ["greeter"]

[project.optional-dependencies]
test = ["pytest"]

[build-system]
requires = ["flit_core"]
build-backend = "flit_core.buildapi"
"""
_PYTHON = {
    "pyproject.toml": _PYPROJECT,
    "src/shop/__init__.py": "",
    "src/shop/answer.py": "answer = 42\n",
    "tests/test_shop.py": "import greeter\nfrom shop.answer import answer\n\ndef test_it():\n    assert answer == 42\n",
}
_MANIFEST = {"name": "shop", "version": "1.0.0", "scripts": {"test": "node test.js"}, "dependencies": {"greeter": "1"}}
_NODE = {
    "package.json": json.dumps(_MANIFEST),
    "answer.js": "exports.answer = 42\n",
    "test.js": "require('greeter'); require('assert').equal(require('./answer').answer, 42)\n",
}
_WORKSPACE = {
    "package.json": json.dumps({"name": "all", "private": True}),
    "pnpm-workspace.yaml": "packages:\n  - packages/*\n",
    "packages/core/package.json": json.dumps({"name": "core", "version": "1.0.0"}),
    "packages/core/index.js": "exports.answer = 42\n",
    "packages/shop/package.json": json.dumps(_MANIFEST | {"dependencies": {"greeter": "1", "core": "workspace:*"}}),
    "packages/shop/test.js": "require('greeter'); require('assert').equal(require('core').answer, 42)\n",
}
_RUST = {
    "Cargo.toml": '[package]\nname = "shop"\nversion = "1.0.0"\nedition = "2021"\n',
    "src/lib.rs": "pub const ANSWER: u8 = 42;\n",
    "tests/it.rs": "#[test]\nfn it() { assert_eq!(shop::ANSWER, 6 * 7) }\n",
}
_GO = {
    "go.mod": "module shop\n\ngo 1.19\n",
    "shop.go": "package shop\n\nconst Answer = 42\n",
    "shop_test.go": 'package shop\n\nimport "testing"\n\nfunc TestIt(t *testing.T) { if Answer != 6*7 { t.Fail() } }\n',
}


@dataclass(frozen=True)
class Kind:
    files: dict
    answer: str  # the file that holds it
    lock: str
    by_hand: str  # installs and tests a fresh clone
    test: str  # as an agent would type it


KINDS = {
    "uv": Kind(_PYTHON, "src/shop/answer.py", "uv lock", "uv run --extra test pytest", "pytest"),
    "poetry": Kind(
        _PYTHON | {"pyproject.toml": _PYPROJECT + '[[tool.poetry.source]]\nname = "own"\nurl = "INDEX/simple/"\n'},
        "src/shop/answer.py",
        "poetry lock",
        "poetry install -E test && poetry run pytest",
        "pytest",
    ),
    "pip": Kind(
        _PYTHON,
        "src/shop/answer.py",
        "true",
        "python3 -m venv .venv && .venv/bin/pip install -e .[test] && .venv/bin/pytest",
        "pytest",
    ),
    "npm": Kind(_NODE, "answer.js", "npm install --package-lock-only", "npm ci && npm test", "npm test"),
    "pnpm": Kind(
        _WORKSPACE, "packages/core/index.js", "pnpm install --lockfile-only", "pnpm i && pnpm -r test", "pnpm -r test"
    ),
    "yarn": Kind(_NODE, "answer.js", "yarn install", "yarn install && yarn test", "yarn test"),
    "berry": Kind(
        _NODE | {".yarnrc.yml": "npmRegistryServer: INDEX/npm\nunsafeHttpWhitelist: [127.0.0.1]\n"},
        "answer.js",
        "yarn install",
        "yarn install && yarn test",
        "yarn test",
    ),
    "bun": Kind(_NODE, "answer.js", "bun install --lockfile-only", "bun install && bun run test", "bun run test"),
    "cargo": Kind(_RUST, "src/lib.rs", "cargo generate-lockfile", "cargo test", "cargo test"),
    "go": Kind(_GO, "shop.go", "true", "go test ./...", "go test ./..."),
}


@dataclass(frozen=True)
class Managers:
    """A user whose settings name the index."""

    index: Index
    monkeypatch: pytest.MonkeyPatch

    @property
    def env(self):
        return {name: os.environ[name] for name in ("HOME", "PATH", "RUSTUP_HOME", "PYTHON_KEYRING_BACKEND")}

    def use(self, url, npmrc=""):
        settings = {
            ".npmrc": f"registry={url}/npm/\naudit=false\n{npmrc}",
            ".yarnrc": f'registry "{url}/npm/"\ndisable-self-update-check true\n',
            ".config/pip/pip.conf": f"[global]\nindex-url = {url}/simple/\ntrusted-host = index.test\nretries = 0\n",
            ".config/uv/uv.toml": f'[[index]]\nurl = "{url}/simple/"\ndefault = true\n',
        }
        write(Path.home(), settings)

    def sh(self, cwd, command, check=True):
        done = subprocess.run(command, shell=True, cwd=cwd, env=self.env, capture_output=True, text=True)
        assert not (check and done.returncode), done.stdout + done.stderr
        return done

    def make(self, path, kind, **more):
        if kind == "berry":
            self.monkeypatch.setenv("PATH", f"{TOOLS}/berry/node_modules/.bin:{PATH}")
        files = {name: text.replace("INDEX", self.index.url) for name, text in KINDS[kind].files.items()}
        make_repository(path, {".gitignore": _IGNORED, **files, **more})
        self.sh(path, KINDS[kind].lock)
        commit(path, {}, "Lock")
        return path


def with_answer(kind, number):
    return {KINDS[kind].answer: KINDS[kind].files[KINDS[kind].answer].replace("42", str(number))}


def conda_program(name):
    """One that only `micromamba` installs."""
    if not (TOOLS / "conda/bin" / name).exists() and not os.environ.get("CI"):
        pytest.skip(f"{name} needs micromamba")
    return TOOLS / "conda/bin" / name


def as_user(rig):
    """Give this process the user's variables, and none of this machine's for a package manager."""
    for name in list(os.environ):
        if name.upper().startswith(("PIP_", "UV_", "NPM_", "COREPACK_", "PYENV_", "CARGO_")) or "proxy" in name.lower():
            rig.monkeypatch.delenv(name)
    own = {"PATH": PATH, "RUSTUP_HOME": _RUSTUP, "PYTHON_KEYRING_BACKEND": "keyring.backends.null.Keyring"}
    for name, value in own.items():
        rig.monkeypatch.setenv(name, value)
    rig.use(rig.index.url)
    return rig


@pytest.fixture
def managers(own_environment, monkeypatch):
    with Index() as index:
        yield as_user(Managers(index, monkeypatch))
