"""What is derived from a project's files, and what the config puts in its place."""

import json
import shlex

import pytest

from evex.core.errors import EvexError
from evex.settings.load import settings_from
from evex.worktrees.recipes import derive
from tests.rigs.repos import commit

NODE = json.dumps({"scripts": {"test": "jest"}})
PYTHON = '[project]\nname = "a"\ndependencies = ["pytest>=8"]\n'
TEST = {"tests/test_a.py": ""}
VENV, PIP = "python3 -m venv .venv", ".venv/bin/python -m pip install"


@pytest.mark.parametrize(
    ("files", "folder", "setup", "test"),
    [
        ({"README.md": "", "docs/requirements.txt": ""}, "", [], None),
        ({"package.json": '{"scripts": {"test": "echo no test specified"}}'}, "", ["npm install --no-save"], None),
        ({"package.json": "{broken", "yarn.lock": ""}, "", ["yarn install --frozen-lockfile"], None),
        (
            {"package.json": NODE, "package-lock.json": "", "pnpm-lock.yaml": ""},
            "",
            ["pnpm install --frozen-lockfile"],
            "pnpm run test",
        ),
        (
            {"package.json": '{"packageManager": "yarn@4"}', "yarn.lock": "", "pnpm-lock.yaml": ""},
            "",
            ["yarn install --frozen-lockfile"],
            None,
        ),
        (
            {"package.json": '{"workspaces": ["a"]}', "a/package.json": "{}", "package-lock.json": ""},
            "",
            ["npm ci"],
            None,
        ),
        (
            {"package.json": '{"workspaces": ["a"]}', "a/package.json": NODE, "package-lock.json": ""},
            "a",
            ["sh -c '(cd ./.. && npm ci)'"],
            "npm run test",
        ),
        (
            {"package.json": "{}", "package-lock.json": "", "a/package.json": NODE},
            "a",
            ["npm install --no-save"],
            "npm run test",
        ),
        (
            {"pyproject.toml": PYTHON + "[dependency-groups]\ndev = []\ntests = []\ndocs = []", "uv.lock": "", **TEST},
            "",
            ["uv sync --all-packages --group tests --locked"],
            "python -m pytest",
        ),
        (
            {"pyproject.toml": "[tool.poetry.group.test]\noptional = true", **TEST},
            "",
            ["poetry install --with test", "poetry run pip install pytest"],
            "python -m pytest",
        ),
        (
            {"requirements.txt": "", "requirements-dev.txt": "", "requirements-docs.txt": "", "manage.py": ""},
            "",
            [VENV, f"{PIP} -r requirements-dev.txt -r requirements.txt"],
            "python manage.py test",
        ),
        (
            {"setup.py": "extras_require={'dev': [], 'testing': []}", **TEST},
            "",
            [VENV, f"{PIP} -e '.[testing]' pytest"],
            "python -m pytest",
        ),
        (
            {"web/package.json": NODE, "web/package-lock.json": "", "api/go.mod": ""},
            "",
            ["sh -c '(cd ./api && go mod download)'", "sh -c '(cd ./web && npm ci)'"],
            "sh -c '(cd ./api && go test ./...) && (cd ./web && npm run test)'",
        ),
        (
            {"Cargo.toml": "[workspace]\nmembers = ['a']", "Cargo.lock": "", "a/Cargo.toml": ""},
            "a",
            ["sh -c '(cd ./.. && cargo fetch --locked)'"],
            "cargo test",
        ),
    ],
)
def test_what_is_derived(files, folder, setup, test):
    derived = derive(files, folder)
    assert [shlex.join(step.argv) for step in derived.setup] == setup
    assert (derived.test and shlex.join(derived.test)) == test


@pytest.mark.anyio
async def test_checks_are_per_project_and_global_ones_are_defaults(place):
    user = place.sample.origin
    commit(user, {"package.json": "\ufeff" + NODE})

    async def checks(folder=user):
        return {name: shlex.join(c.command) for name, c in (await place.worktrees.project_in(folder)).checks.items()}

    place.config["checks"] = {"test": ["python", "-m", "pytest"], "lint": ["true"]}
    assert await checks() == {"test": "npm run test", "lint": "true"}
    place.config["checks"]["test"] = ["sh", "-c", "npm ci && npm test"]
    assert (await checks())["test"] == "sh -c 'npm ci && npm test'"
    place.configure(f"{user}/", checks={"test": ["make"]})
    assert await checks() == {"test": "make", "lint": "true"}
    assert (await checks(user / "src"))["test"] == "sh -c '(cd ./.. && make)'"


@pytest.mark.anyio
async def test_a_mirror_has_its_entry_by_name(place):
    place.configure("Acme/App", checks={"own": ["true"]})
    await place.prepare(checks=["own"])
    with pytest.raises(EvexError, match=r'This project has: own.*projects\."acme/app"\.checks'):
        await place.prepare("other", checks=["test"])


@pytest.mark.parametrize(
    ("projects", "advice"),
    [
        ({"shop": {}}, "starts with / or ~"),
        ({"./shop": {}}, "starts with / or ~"),
        ({"/shop": {"setup": ["npm", "ci"]}}, "each a list itself"),
        ({"/shop": {"setup": "npm ci"}}, "each a list itself"),
        ({"/shop": {"network": ["https://example.com"]}}, "no scheme"),
        ({"/shop": {"copyFiles": ["../.env"]}}, "from the top"),
        ({"/shop": {"check": {}}}, "'checks'"),
    ],
)
def test_a_faulty_entry_is_refused_with_its_fix(projects, advice):
    with pytest.raises(EvexError, match=advice):
        settings_from({"projects": projects}, None)
