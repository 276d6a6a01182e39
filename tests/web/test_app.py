import os
import re
import subprocess
import time
from uuid import uuid4

import httpx
import pytest
from starlette.applications import Starlette
from starlette.routing import Mount

from evex import main_capability_token
from evex.core.roles import CHILD_ACTIONS, MAIN_ACTIONS
from tests.rigs import BIN, until
from tests.rigs.gateway import HOST_TOKEN, SECRET, Refused, call_tool, rpc

pytestmark = pytest.mark.anyio

HOST = {"Authorization": f"Bearer {HOST_TOKEN}"}


def bearer(token):
    return {"Authorization": f"Bearer {token}"}


async def issue(client, main_id, **more):
    return (await client.post("/capabilities", json={"main_id": str(main_id), **more}, headers=HOST)).json()


async def create(client, token, sample, task_key, role="reviewer"):
    mission = {"immediate_task": "Look", "checkout": sample.checkout("main")}
    return await call_tool(client, token, "create_child", task_key=task_key, role=role, mission=mission)


async def tools_of(client, token):
    return {tool["name"] for tool in (await rpc(client, token, "tools/list", {}))["tools"]}


async def refusal(client, token):
    """The code that the token is refused with, if it is."""
    try:
        await tools_of(client, token)
    except Refused as refused:
        return refused.code


@pytest.fixture
def clock(monkeypatch):
    real, ahead = time.time, [0]
    monkeypatch.setattr(time, "time", lambda: real() + ahead[0])
    return lambda seconds: ahead.__setitem__(0, ahead[0] + seconds)


async def test_each_caller_sees_and_may_call_only_its_own_tools(serve, provider, sample):
    async with serve() as client:
        issued = await issue(client, main_id := uuid4())
        main = issued["capability"]
        assert issued["mcp_url"] == "http://127.0.0.1:3101/mcp"
        await create(client, main, sample, "look")
        await create(client, main, sample, "lead", role="deputy")
        child, hook = provider.access["look"].token, provider.access["look"].hook_token
        assert await tools_of(client, main) == MAIN_ACTIONS
        assert await tools_of(client, child) == CHILD_ACTIONS
        assert await tools_of(client, provider.access["lead"].token) == MAIN_ACTIONS | CHILD_ACTIONS
        assert await tools_of(client, hook) == set()

        for token, tool in ((main, "send_to_parent"), (child, "create_child"), (hook, "send_to_parent")):
            with pytest.raises(Refused, match="TOOL_NOT_ALLOWED"):
                await call_tool(client, token, tool)
        with pytest.raises(Refused, match="UNKNOWN_CHILD"):
            await call_tool(client, main_capability_token(SECRET, uuid4()), "cancel_mission", task_key="look")
        statuses = [
            (await client.post("/completion-hook", headers=bearer(one))).status_code for one in (hook, child, "")
        ]
        assert statuses == [202, 403, 401]

        report = {"message_key": "k", "summary": "Fine", "wait_for_previous": True}
        assert (await call_tool(client, child, "send_to_parent", **report))["status"] in ("delivered", "queued")
        await until(lambda: provider.held.get(str(main_id)))
        assert (await call_tool(client, child, "send_to_parent", **report))["status"] == "duplicate"
        assert [message.fields["summary"] for message in provider.held[str(main_id)]] == ["Fine"]


async def test_a_bad_capability_reaches_no_provider(serve, provider, sample, clock):
    good = main_capability_token(SECRET, uuid4(), ttl_sec=60)
    narrow = main_capability_token(SECRET, uuid4(), actions=["list_children"])
    async with serve() as client:
        assert await refusal(client, good) is None
        clock(62)
        bad = {
            main_capability_token("another secret that is long enough to sign", uuid4()): "CAPABILITY_INVALID",
            narrow[:12] + narrow[12:].swapcase(): "CAPABILITY_INVALID",
            HOST_TOKEN: "CAPABILITY_INVALID",
            good: "CAPABILITY_EXPIRED",
            narrow: "TOOL_NOT_ALLOWED",
        }
        for token, code in bad.items():
            with pytest.raises(Refused, match=code):
                await create(client, token, sample, "look")
    assert provider.calls == []


async def test_a_body_is_read_only_after_authentication_and_only_up_to_the_limit(serve):
    sent = []

    async def endless():
        while True:
            sent.append(1)
            yield b" " * 2**14

    json_type = {"Content-Type": "application/json"}
    async with serve(EVEX_LIMITS__MAX_BODY_BYTES=2**16) as client:
        for path in ("/mcp", "/capabilities", "/completion-hook"):
            assert (await client.post(path, content=endless(), headers=json_type)).status_code == 401
        assert sent == []
        for path, headers in (("/mcp", bearer(main_capability_token(SECRET, uuid4()))), ("/capabilities", HOST)):
            assert (await client.post(path, content=endless(), headers=headers | json_type)).status_code == 413
        assert len(sent) == 6


async def test_host_and_origin_are_checked_and_a_service_name_works(serve):
    token = main_capability_token(SECRET, uuid4())
    async with serve(EVEX_SERVER__HOST="0.0.0.0", EVEX_SERVER__URL="http://gateway:3101") as client:
        client.headers["Host"] = "gateway:3101"
        assert await refusal(client, token) is None
        client.headers["Origin"] = "http://evil.example"
        assert await refusal(client, token) == "HOST_REFUSED"
        client.headers = {"Host": "evil.example:3101"}
        assert await refusal(client, token) == "HOST_REFUSED"
        assert (await client.post("/capabilities", headers=HOST)).status_code == 421
        assert [(await client.get(path)).status_code for path in ("/healthz", "/readyz")] == [200, 200]


async def test_the_admin_port_takes_the_hosts_routes_away_from_agents(serve):
    async with serve(EVEX_SERVER__ADMIN_PORT=3102) as client:
        assert (await issue(client, uuid4()))["error"]["code"] == "WRONG_PORT"
        assert (await client.get("/metrics", headers=HOST)).status_code == 404
        client.base_url = "http://127.0.0.1:3102"
        token = (await issue(client, uuid4()))["capability"]
        assert await refusal(client, token) == "WRONG_PORT"
        assert "evex_messages" in (await client.get("/metrics", headers=HOST)).text
        assert (await client.get("/metrics", headers=bearer(token))).status_code == 401


def mounted(client):
    """A client of a host that has mounted the app under a prefix."""
    outer = Starlette(routes=[Mount("/evex", client.app)])
    return httpx.AsyncClient(transport=httpx.ASGITransport(outer), base_url="http://127.0.0.1:3101/evex")


async def test_under_a_prefix_each_route_keeps_its_port(serve):
    async with serve(EVEX_SERVER__ADMIN_PORT=3102) as direct, mounted(direct) as client:
        assert (await issue(client, uuid4()))["error"]["code"] == "WRONG_PORT"
        assert await refusal(client, "wrong") == "CAPABILITY_INVALID"
        assert (await client.get("/healthz", headers={"Host": "pod"})).status_code == 200
        client.base_url = "http://127.0.0.1:3102/evex"
        assert await refusal(client, (await issue(client, uuid4()))["capability"]) == "WRONG_PORT"


async def test_under_a_prefix_the_dashboard_links_to_itself(serve):
    async with serve() as direct, mounted(direct) as client:
        pages = [await client.get("/")]
        welcome = await client.post("/sign-in", data={"token": HOST_TOKEN})
        assert welcome.headers["location"].startswith("/evex/#proof=")
        pages += [await client.get(path) for path in ("/", "/children/unknown")]
        assert [page.status_code for page in pages] == [401, 200, 404]
        links = {link for page in pages for link in re.findall(r'(?:href|src|action)="(/[^"]*)"', page.text)}
        assert links >= {"/evex/", "/evex/sign-in", "/evex/static/page.js"}
        assert [link for link in links if not link.startswith("/evex/")] == []
        assert (await client.get("/static/page.js")).status_code == 200


async def test_issuance_is_checked_and_off_without_a_host_token(serve, tmp_path):
    async with serve() as client:
        assert (await issue(client, "nobody"))["error"]["code"] == "INVALID_MAIN_ID"
        assert (await issue(client, uuid4(), ttl_sec=86_401))["error"]["code"] == "INVALID_TTL"
        assert "'ttl_sec'" in (await issue(client, uuid4(), ttl=5))["error"]["message"]
    (tmp_path / "secrets").mkdir()
    (tmp_path / "secrets/EVEX_HOST_TOKEN").touch()
    for blank in ({}, {"EVEX_HOST_TOKEN": "\n"}, {"EVEX_SECRETS_DIR": tmp_path / "secrets"}):
        async with serve(**{"EVEX_HOST_TOKEN": ""} | blank) as client:
            assert (await client.post("/capabilities", headers={"Authorization": "Bearer "})).status_code == 403
            assert (await client.get("/metrics")).status_code == 401


async def test_keys_rotate_and_come_from_files(serve, tmp_path):
    (tmp_path / "secrets").mkdir()
    (tmp_path / "secrets/EVEX_MESSAGING_SECRET").write_text("n" * 32 + "\n")
    rotated = {"EVEX_MESSAGING_SECRET": "", "EVEX_SECRETS_DIR": tmp_path / "secrets"}
    old, new = main_capability_token(SECRET, uuid4()), main_capability_token("n" * 32, uuid4())
    async with serve(**rotated, EVEX_MESSAGING_PREVIOUS_SECRETS=f"{'x' * 32},{SECRET}") as client:
        assert (await refusal(client, old), await refusal(client, new)) == (None, None)
    async with serve(**rotated) as client:
        assert (await refusal(client, old), await refusal(client, new)) == ("CAPABILITY_INVALID", None)


async def test_issuing_again_extends_a_main_up_to_its_lifetime(serve, clock):
    async with serve(EVEX_LIMITS__MAX_CAPABILITY_LIFETIME_SEC=1000) as client:
        first = (await issue(client, main_id := uuid4(), ttl_sec=100))["capability"]
        clock(200)
        assert await refusal(client, first) == "CAPABILITY_EXPIRED"
        await issue(client, main_id, ttl_sec=5000)
        assert await refusal(client, first) is None
        clock(801)
        assert await refusal(client, first) == "CAPABILITY_EXPIRED"


async def test_a_revocation_ends_the_whole_tree_on_every_replica(serve, provider, sample, clock):
    async with serve() as one, serve() as other:
        main = (await issue(one, main_id := uuid4()))["capability"]
        await create(one, main, sample, "lead", role="deputy")
        await create(one, provider.access["lead"].token, sample, "look")
        tree = [main, provider.access["lead"].token, provider.access["look"].token]
        assert [await refusal(other, token) for token in tree] == [None] * 3

        assert (await one.delete(f"/capabilities/{main_id}", headers=bearer(main))).status_code == 401
        assert (await one.delete(f"/capabilities/{main_id}", headers=HOST)).status_code == 204
        assert await refusal(one, main) == "CAPABILITY_REVOKED"
        clock(1)
        assert [await refusal(other, token) for token in tree] == ["CAPABILITY_REVOKED"] * 3
        assert (await issue(other, main_id))["error"]["code"] == "CAPABILITY_REVOKED"


async def test_a_canceled_child_and_its_own_children_are_refused_until_resumed(serve, provider, sample, clock):
    main = main_capability_token(SECRET, uuid4(), ttl_sec=86_400)
    async with serve(EVEX_LIMITS__CHILD_CAPABILITY_SEC=100, EVEX_LIMITS__MAX_CAPABILITY_LIFETIME_SEC=90_000) as client:
        await create(client, main, sample, "lead", role="deputy")
        deputy = provider.access["lead"].token
        await create(client, deputy, sample, "look")
        await call_tool(client, main, "cancel_mission", task_key="lead")
        assert {await refusal(client, access.token) for access in provider.access.values()} == {"MISSION_CANCELED"}
        clock(200)
        await call_tool(client, main, "resume_mission", task_key="lead", message_key="1", context={})
        assert await refusal(client, deputy) is None
        assert await refusal(client, provider.access["look"].token) == "MISSION_CANCELED"


async def test_a_forged_or_moved_letter_is_not_delivered(serve, provider, sample, tmp_path):
    async def never(*arguments, **options):
        raise ConnectionError

    async with serve() as client:
        main_id = str(uuid4())
        child = (await create(client, main_capability_token(SECRET, main_id), sample, "look"))["child_id"]
        provider.deliver = never
        await call_tool(
            client, provider.access["look"].token, "request_user_decision", question="?", options=["a", "b"]
        )
    outbox = tmp_path / "control/outbox" / child
    [letter] = [file for file in outbox.iterdir() if not file.suffix]
    (outbox / "moved").write_bytes(letter.read_bytes())
    (outbox / "forged").write_bytes(letter.read_bytes().replace(letter.name.encode(), b"forged").replace(b"?", b"!"))
    del provider.deliver
    async with serve():
        await until(lambda: not letter.exists())
    assert [message.fields["question"] for message in provider.held[main_id]] == ["?"]


async def test_a_child_can_queue_only_so_many_messages(serve, provider, sample, monkeypatch):
    async def unreachable(*arguments, **options):
        raise ConnectionError

    async def ask(key):
        token = provider.access["look"].token
        return await call_tool(client, token, "send_to_parent", message_key=key, kind="NEEDS_INPUT", summary="?")

    monkeypatch.setattr("evex.missions.spool.MAX_WAITING", 2)
    monkeypatch.setattr("evex.missions.courier._CHILD_PATIENCE_SEC", 0)
    async with serve() as client:
        await create(client, main_capability_token(SECRET, main_id := str(uuid4())), sample, "look")
        provider.deliver = unreachable
        assert [(await ask(key))["status"] for key in "121"] == ["queued", "queued", "duplicate"]
        with pytest.raises(Refused, match="TOO_MANY_MESSAGES"):
            await ask("3")
        del provider.deliver
        await until(lambda: len(provider.held.get(main_id, ())) == 2)
        await ask("3")


async def test_mint_prints_only_a_working_capability(serve):
    env = {"PATH": os.defpath, "HOME": os.environ["HOME"], "EVEX_MESSAGING_SECRET": SECRET}
    minted = subprocess.run([BIN / "evex", "mint", str(uuid4())], env=env, capture_output=True, text=True, check=True)
    async with serve() as client:
        assert await tools_of(client, minted.stdout.removesuffix("\n")) == MAIN_ACTIONS
