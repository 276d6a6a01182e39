from contextlib import asynccontextmanager

import pytest

from evex.core.operations import Call
from tests.rigs.local import Bridge, Echo
from tests.rigs.manus import PAID, ManusServer


class Desk(Bridge):
    """The local path, with a person at the host who gives `verdict` to every question."""

    def __init__(self, config):
        super().__init__(config, {"echo": Echo()})
        self.verdict = "approve"
        self.questions = []
        self.results = []

    async def __call__(self, name, /, **arguments):
        async def ask(topic, message):
            self.questions.append(message)
            return self.verdict

        self.results.append(await self.table.call(name, arguments, Call(caller=self.host, ask=ask)))
        return self.results[-1]

    async def delegate(self, prompt="hello", **more):
        return await self("delegate_task", **{"agent": "manus", "prompt": prompt, **PAID, **more})

    async def follow(self, turn, prompt="more", **more):
        return await self("continue_session", session_id=turn["session_id"], prompt=prompt, **{**PAID, **more})

    async def committed(self):
        return (await self("get_budget_status"))["budget"]["committed_cents"]


@pytest.fixture
def manus():
    with ManusServer() as server:
        yield server


@pytest.fixture
def open_desk(manus, tmp_path):
    (root := tmp_path / "project").mkdir()

    @asynccontextmanager
    async def open_desk(**options):
        places = {"allowedRoots": [str(tmp_path)], "stateDir": str(tmp_path / "state")}
        desk = Desk({**places, **manus.config(root, tmp_path, **options)})
        desk.host.cwd = root
        async with desk.service.running():
            yield desk
        private = [*manus.tasks, *manus.request_ids, "marker-"]
        assert not [each for each in private if each in str(desk.results)]
        assert not manus.over_limit

    return open_desk


@pytest.fixture
async def desk(open_desk):
    async with open_desk() as desk:
        yield desk
