from contextlib import asynccontextmanager

import httpx
import pytest

from evex import create_app
from evex.core.ports import Sighting
from evex.core.wakes import Ending
from evex.settings.load import load_settings
from tests.rigs.gateway import HOST_TOKEN, SECRET
from tests.rigs.repos import make_mirror


class Embedded:
    """The Provider of an embedding host, whose Children stay at work until they are stopped."""

    check_runner = None

    def __init__(self):
        self.calls, self.held, self.access, self.children = [], {}, {}, {}

    @asynccontextmanager
    async def watch(self, listener, access):
        self._access = access
        yield

    async def holds(self, recipient_id, message):
        self.calls.append("holds")
        return message.id in {held.id for held in self.held.get(recipient_id, [])}

    async def deliver(self, recipient_id, message, *, again):
        self.held.setdefault(recipient_id, []).append(message)

    async def history(self, recipient_id, *, about=None, after=None):
        return [held.as_json() for held in self.held.get(recipient_id, []) if about in (None, held.child_id)]

    def vet(self, request, main):
        self.calls.append("vet")

    async def start(self, child):
        self.children[child.id], self.access[child.task_key] = child, self._access(child)

    async def send(self, child, message, *, again=False):
        await self.deliver(child.id, message, again=again)

    stop = send

    async def observe(self, child):
        self.calls.append("observe")
        return Ending(key="1", status="canceled") if self.held[child.id][-1].kind == "CANCEL_MISSION" else None

    async def settle(self, child, ending):
        self.calls.append("settle")

    async def survey(self, among=None):
        return [Sighting(child=child, status="running", settled=False) for child in among or []]

    def link(self, child):
        return None


@pytest.fixture
def provider():
    return Embedded()


@pytest.fixture
def sample(tmp_path):
    return make_mirror(tmp_path)


@pytest.fixture
def serve(provider, tmp_path, monkeypatch):
    """Opens a client to a new app. Apps of one test share a workspace, as replicas do."""

    @asynccontextmanager
    async def serve(**variables):
        defaults = {"EVEX_MESSAGING_SECRET": SECRET, "EVEX_HOST_TOKEN": HOST_TOKEN, "EVEX_WORKSPACE__ROOT": tmp_path}
        with monkeypatch.context() as patch:
            for name, value in (defaults | variables).items():
                patch.setenv(name, str(value))
            app = create_app(load_settings(), provider=provider)
        client = httpx.AsyncClient(transport=httpx.ASGITransport(app), base_url="http://127.0.0.1:3101")
        client.app = app
        async with app.router.lifespan_context(app), client:
            yield client

    return serve
