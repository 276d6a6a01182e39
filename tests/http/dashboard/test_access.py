import asyncio
import json
import re
import time
from contextlib import asynccontextmanager
from uuid import uuid4

import pytest

from evex import main_capability_token
from tests.rigs import until
from tests.rigs.gateway import HOST_TOKEN, SECRET, call_tool

pytestmark = pytest.mark.anyio

HOST = {"Authorization": f"Bearer {HOST_TOKEN}"}
PAGES = ("/", "/sessions", "/children/x", "/sessions/x", "/workboards/x", "/events", "/metrics")


async def sign_in(client):
    """The header that actions need."""
    response = await client.post("/sign-in", data={"token": HOST_TOKEN})
    assert "httponly" in response.headers["set-cookie"].lower()
    assert "samesite=strict" in response.headers["set-cookie"].lower()
    return {"X-CSRF-Token": response.headers["location"].partition("=")[2]}


async def create(client, main, sample, task_key):
    mission = {"immediate_task": "Look", "checkout": sample.checkout("main")}
    return (await call_tool(client, main, "create_child", task_key=task_key, role="reviewer", mission=mission))[
        "child_id"
    ]


@asynccontextmanager
async def listening(client, *, stalled=False, headers=HOST):
    """Gives a function for the next event. httpx's ASGI transport would wait for the whole body."""
    chunks = asyncio.Queue()

    async def send(message):
        await asyncio.Event().wait() if stalled and message.get("body") else chunks.put_nowait(message.get("body", b""))

    async def next_event():
        while not (chunk := await asyncio.wait_for(chunks.get(), 60)).startswith(b"event:"):
            pass
        fields = dict(line.split(": ", 1) for line in chunk.decode().split("\r\n") if line)
        return fields["event"], json.loads(fields["data"])

    headers = [(name.lower().encode(), value.encode()) for name, value in {"Host": "localhost", **headers}.items()]
    scope = {"type": "http", "method": "GET", "path": "/events", "query_string": b"", "headers": headers}
    stream = asyncio.create_task(client.app(scope, asyncio.Event().wait, send))
    next_event.stream = stream
    try:
        yield next_event
    finally:
        stream.cancel()
        await asyncio.wait([stream])


async def test_only_the_host_token_or_a_current_cookie_opens_it(serve, monkeypatch):
    capability = main_capability_token(SECRET, uuid4())
    async with serve() as client:
        for path in PAGES:
            assert (await client.get(path, headers={"Authorization": f"Bearer {capability}"})).status_code == 401
        for wrong in (capability, ""):
            assert (await client.post("/sign-in", data={"token": wrong})).status_code == 401
        assert (await client.get("/sign-in?code=guess")).status_code == 401

        await sign_in(client)
        overview = await client.get("/")
        assert "Nothing waits for you" in overview.text
        assert "default-src 'none'; script-src 'self'" in overview.headers["content-security-policy"]
        [(name, cookie)] = client.cookies.items()
        assert (await client.get("/", headers={"Cookie": f"{name}=9{cookie}"})).status_code == 401
    async with serve(EVEX_HOST_TOKEN="a new host token") as client:
        assert (await client.get("/", headers={"Cookie": f"{name}={cookie}"})).status_code == 401
    async with serve() as client:
        assert (await client.get("/", headers={"Cookie": f"{name}={cookie}"})).status_code == 200
        link, tomorrow = client.app.state.sign_in.new_link(""), time.time() + 86_400
        monkeypatch.setattr(time, "time", lambda: tomorrow)
        assert (await client.get("/", headers={"Cookie": f"{name}={cookie}"})).status_code == 401
        assert (await client.get(link)).status_code == 401


async def test_an_action_needs_the_cookie_and_its_own_proof(serve, provider, sample):
    async with serve() as client:
        child = {"id": await create(client, main_capability_token(SECRET, main_id := uuid4()), sample, "look")}
        child["version"] = "at-work"
        assert (await client.post("/actions/cancel-child", json=child, headers=HOST)).status_code == 401
        of_another_visit, proof = await sign_in(client), await sign_in(client)
        for headers in ({}, of_another_visit, proof | {"Origin": "http://evil.example"}):
            assert (await client.post("/actions/cancel-child", json=child, headers=headers)).status_code == 403
        assert proof["X-CSRF-Token"] not in (await client.get(f"/children/{child['id']}")).text
        assert [message.kind for message in provider.held[child["id"]]] == ["MISSION"]

        assert (await client.post("/actions/cancel-child", json=child, headers=proof)).status_code == 204
        assert provider.held[child["id"]][-1].kind == "CANCEL_MISSION"
        [wake] = await until(lambda: provider.held.get(str(main_id)))
        assert (wake.kind, wake.fields["status"]) == ("RECOVERY_WAKE", "canceled")


async def test_an_action_that_was_drawn_for_an_earlier_state_does_nothing(serve, provider, sample):
    async with serve() as client:
        child_id = await create(client, main := main_capability_token(SECRET, uuid4()), sample, "look")
        proof = await sign_in(client)

        async def drawn():
            page = (await client.get(f"/children/{child_id}")).text
            return {"id": child_id, "version": re.search(r'name="version" value="(.*?)"', page)[1]}

        at_work = await drawn()
        await call_tool(client, main, "cancel_mission", task_key="look")

        async def has_stopped():
            return await drawn() != at_work

        await until(has_stopped)
        for action in ("resume-child", "cancel-child"):
            refused = await client.post(f"/actions/{action}", json=at_work, headers=proof)
            assert (refused.status_code, refused.json()["error"]["code"]) == (409, "PAGE_OUTDATED")
        assert provider.held[child_id][-1].kind == "CANCEL_MISSION"

        assert (await client.post("/actions/resume-child", json=await drawn(), headers=proof)).status_code == 204
        await until(lambda: provider.held[child_id][-1].kind == "RESUME_MISSION")


async def test_signing_out_ends_that_visit_on_every_replica_and_its_streams(serve):
    async with serve() as client, serve() as replica:
        await sign_in(replica)
        proof = await sign_in(client)
        [(name, value)] = client.cookies.items()
        copied = {"Cookie": f"{name}={value}"}
        async with listening(replica, headers=copied) as next_event:
            assert (await next_event())[0] == "snapshot"
            assert (await client.post("/actions/sign-out", headers=proof)).status_code == 204
            await until(next_event.stream.done)
        for server in (client, replica):
            assert (await server.get("/", headers=copied)).status_code == 401
            assert (await server.post("/actions/cancel-child", headers=copied | proof)).status_code == 401
        assert (await replica.get("/")).status_code == 200


async def test_the_stream_follows_any_replica_past_a_stalled_client_and_stores_nothing(serve, sample, tmp_path):
    main = main_capability_token(SECRET, uuid4())
    async with serve() as client, serve() as replica, listening(client, stalled=True):
        async with listening(client) as next_event:
            assert (await next_event())[1]["children"] == []
            for maker, task_key in ((client, "here"), (replica, "there")):
                await create(maker, main, sample, task_key)
                rows = []
                while (task_key, "running") not in rows:
                    kind, data = await next_event()
                    rows = [(row["task_key"], row["status"]) for row in data["children"]["changed"]]
                assert kind == "change"

        await call_tool(client, main, "cancel_mission", task_key="here")
        before = {path for path in tmp_path.rglob("*") if "locks" not in path.parts}

        async def reconnected():
            async with listening(client) as next_event:
                kind, data = await next_event()
            return (kind, [row["status"] for row in data["children"]]) == ("snapshot", ["running", "canceled"])

        await until(reconnected)
        assert {path for path in tmp_path.rglob("*") if "locks" not in path.parts} == before
