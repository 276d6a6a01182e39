"""How soon a Child has its dependencies, and what a check costs, through the real shim and daemon."""

import itertools
import json
import os
from pathlib import Path

import pytest

from evex.demo.dialects import CLI_DIALECTS
from evex.demo.model import ScriptedModel
from evex.demo.script import mcp, reply, script, shell
from tests.benchmarks.figures import Figure, in_turn, timed
from tests.rigs.bridge import Bridge, eventually
from tests.rigs.clis import Clis
from tests.rigs.indexes import Index
from tests.rigs.projects import KINDS, PATH, Managers, as_user
from tests.rigs.repos import git, make_repository

INSTALLS = {"npm": "npm ci", "pnpm": "pnpm install --frozen-lockfile", "uv": "uv sync --locked --extra test"}
_keys = (f"task-{number}" for number in itertools.count())


def make_project(managers, path, kind, packages):
    """Each package has 100 files."""
    names = [f"{kind}{packages}n{number}" for number in range(packages)]
    for name in names:
        texts = {f"{name}/part{n % 10}/file{n}": f"# {name} {n}\n" * 100 for n in range(100)}
        (managers.index.add_wheel if kind == "uv" else managers.index.add_npm)(name, texts)
    manifest, text = next((name, text) for name, text in KINDS[kind].files.items() if '"greeter"' in text)
    listed = json.dumps(names if kind == "uv" else dict.fromkeys(names, "1"))[1:-1]
    return managers.make(path, kind, **{manifest: text.replace('"greeter"', f'{listed}, "greeter"')})


def create(host, agent, project, *steps, **more):
    mission = {"immediate_task": script(*steps), "checkout": {"repository": str(project)}, "allowed_mutations": ["a"]}
    created = host.call(
        "create_child", task_key=(key := next(_keys)), role="writer", agent=agent, mission=mission | more
    )
    assert "failed_setup" not in created, created
    return key, created


def hear(host):
    while not (messages := host.call("wait")["messages"]):
        pass
    return messages[0]


async def readiness(host, managers, project, kind, agents):
    """The median time of `create_child` on each agent, and of the same by hand."""

    def through_evex(agent):
        async def once():
            os.sync()
            took = await timed(lambda: create(host, agent, project, reply("done")))()
            assert not hear(host)["evidence"]["failed_setup"]
            eventually(lambda: not list(Path.home().glob(".local/share/evex/environments/projects/*/layers/*/*/*.new")))
            return took

        return once

    async def by_hand():
        os.sync()
        path = project.with_name(next(_keys))
        return await timed(lambda: (git(project, "worktree", "add", path), managers.sh(path, INSTALLS[kind])))()

    return await in_turn(3, *map(through_evex, agents), by_hand)


async def checks(host, folder):
    """From a resume to its result, with a check that does nothing, beside an ignored folder and beside none."""
    project = make_repository(folder / "checked", {".gitignore": "data/\n"})

    def reporting(make_data):
        key, created = create(host, "codex", project, reply("ready"), checks=["nothing"])
        hear(host)
        make_data(Path(created["checkout_path"], "data"))

        def once():
            steps = script(shell("date +%N > work"), mcp("send_to_parent", message_key=next(_keys), summary="Done"))
            host.call("resume_mission", task_key=key, message_key=next(_keys), context={"next": steps})
            assert hear(host)["evidence"]["checks"][0]["passed"]

        return timed(once)

    def fill(data):
        data.mkdir()
        for number in range(20_000):
            (data / str(number)).write_bytes(b"x" * 100_000)
        os.sync()

    return await in_turn(7, reporting(fill), reporting(lambda data: None))


async def environments(folder):
    with pytest.MonkeyPatch.context() as patch, Index() as index, ScriptedModel(CLI_DIALECTS) as model:
        patch.setenv("HOME", str(folder))
        managers, clis = as_user(Managers(index, patch)), Clis(model, folder).write_home()
        with Bridge(folder) as bridge:
            bridge.configure(agents=clis.agents, checks={"nothing": ["true"]})
            host = bridge.host(PATH=PATH).initialize()
            for packages, kind in itertools.product((400, 10), INSTALLS):
                project = make_project(managers, bridge.project / f"{kind}-{packages}", kind, packages)
                mounted, copied, by_hand = await readiness(host, managers, project, kind, ("codex", "gemini"))
                case, target = f"{kind}, {packages * 100:,} files", 1 / 3 if (kind, packages) == ("npm", 400) else 1.2
                yield Figure(f"`create_child`, mounted: {case}", "ms", mounted, by_hand, target)
                yield Figure(f"`create_child`, spare copy: {case}", "ms", copied, by_hand, target)
            beside_data, beside_none = await checks(host, bridge.project)
            yield Figure(
                "A turn and its check: 2 GB of ignored files against none", "ms", beside_data, beside_none, 1.2
            )
