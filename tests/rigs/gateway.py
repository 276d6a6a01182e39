"""`evex serve` as a process, and Mains that use it."""

import json
import os
import re
import subprocess
import time
import uuid
from contextlib import suppress
from pathlib import Path

import httpx

from evex.core.missions import child_id
from evex.core.roles import WRITING_ROLES
from evex.demo.openhands import free_port
from evex.demo.script import mcp, script, shell
from tests.rigs import BIN, until
from tests.rigs.leaks import MARKER, assert_no_secret
from tests.rigs.repos import make_mirror, write

SECRET = f"{MARKER}-that-signs-in-the-tests"
HOST_TOKEN = f"{MARKER}-of-the-host"
_TLS = httpx.create_ssl_context()  # made once: it takes longer than most requests


def http(**options):
    return httpx.AsyncClient(verify=_TLS, trust_env=False, timeout=120, **options)


class Refused(Exception):
    def __init__(self, error):
        super().__init__(f"{error['code']}: {error['message']}")
        self.code, self.message = error["code"], error["message"]


async def rpc(client, token, method, params):
    headers = {"Authorization": f"Bearer {token}", "Accept": "application/json, text/event-stream"}
    request = {"jsonrpc": "2.0", "id": 1, "method": method, "params": params}
    response = await client.post("/mcp", json=request, headers=headers)
    assert_no_secret(response.text, "an answer")
    answer = response.json()
    if "error" in answer:
        raise Refused(answer["error"])
    return answer["result"]


async def call_tool(client, token, tool, /, **arguments):
    result = await rpc(client, token, "tools/call", {"name": tool, "arguments": arguments})
    assert json.loads(result["content"][0]["text"]) == result["structuredContent"]
    if result.get("isError"):
        raise Refused(result["structuredContent"]["error"])
    return result["structuredContent"]


def gist(messages):
    return sorted((message["task_key"], message.get("status", message["kind"])) for message in messages)


class Gateway:
    """Give `beside` to make a replica of another."""

    def __init__(self, folder, openhands, config=None, *, openhands_url=None, beside=None):
        folder.mkdir(parents=True, exist_ok=True)
        self.openhands = openhands
        self.workspace = beside.workspace if beside else folder / "workspace"
        self.workspace.mkdir(exist_ok=True)
        self.sample = beside.sample if beside else make_mirror(self.workspace)
        port = free_port()
        self.url, self.log, self.process = f"http://127.0.0.1:{port}", folder / "gateway.log", None
        self.config = {"openhands": {"agent": openhands.native_agent()}, **(config or {})}
        self.config |= {"server": {"port": port, **self.config.get("server", {})}}
        self.config |= {"workspace": {"root": str(self.workspace)}}
        (folder / "config.json").write_text(json.dumps(self.config))
        self.env = {name: openhands.clis.env[name] for name in ("HOME", "PATH", "LANG", "TMPDIR")} | {
            "AGENT_BRIDGE_CONFIG": str(folder / "config.json"),
            "EVEX_MESSAGING_SECRET": SECRET,
            "EVEX_MESSAGING_PREVIOUS_SECRETS": f"{MARKER}-that-used-to-sign-in-the-tests",
            "EVEX_HOST_TOKEN": HOST_TOKEN,
            "OPENHANDS_URL": openhands_url or openhands.url,
            "OPENHANDS_API_KEY": openhands.api_key,
            "OPENHANDS_PUBLIC_URL": "https://openhands.example/canvas",
        }

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *exc_info):
        try:
            pages = self.pages() if self.process.poll() is None else {}
        finally:
            self.process.terminate()
            self.process.wait()
        for where, text in {**pages, "the log": self.log.read_text()}.items():
            assert_no_secret(text, where, "evx1_")

    def pages(self):
        """The metrics, the dashboard's overview and the first pages that it links to."""
        headers = {"Authorization": f"Bearer {HOST_TOKEN}"}
        with httpx.Client(base_url=self.url, headers=headers, verify=_TLS, trust_env=False, timeout=120) as client:
            pages = {path: client.get(path).text for path in ("/metrics", "/")}
            links = dict.fromkeys(re.findall(r'href="(/(?:children|sessions|workboards)[^"#]*)', pages["/"]))
            return pages | {path: client.get(path).text for path in list(links)[:8]}

    def start(self):
        with self.log.open("ab") as log:
            self.process = subprocess.Popen([BIN / "evex", "serve"], env=self.env, stdout=log, stderr=log)
        deadline = time.monotonic() + 90
        while self.process.poll() is None and time.monotonic() < deadline:
            with suppress(httpx.TransportError):
                return httpx.get(f"{self.url}/healthz", verify=_TLS, trust_env=False)
            time.sleep(0.05)
        raise AssertionError(self.log.read_text())

    def kill(self):
        self.process.kill()
        self.process.wait()

    def restart_with_clock_ahead(self, seconds):
        folder = self.log.parent / "clock"
        write(folder, {"sitecustomize.py": f"import time\ntime.time = lambda now=time.time: now() + {seconds}\n"})
        self.kill()
        self.env["PYTHONPATH"] = str(folder)
        self.start()

    async def as_host(self, method, path, body=None):
        async with http(base_url=self.url, headers={"Authorization": f"Bearer {HOST_TOKEN}"}) as client:
            return await client.request(method, path, json=body)

    async def call(self, token, tool, /, **arguments):
        async with http(base_url=self.url) as client:
            return await call_tool(client, token, tool, **arguments)

    async def main(self, agent=None, *, child_agent=None, ttl_sec=3600, **fields):
        """A Main with a real conversation. Its agent has our tools, and no shell unless one is given."""
        main_id = str(uuid.uuid4())
        token = (await self.as_host("POST", "/capabilities", {"main_id": main_id, "ttl_sec": ttl_sec})).json()[
            "capability"
        ]
        servers = {"evex": {"url": f"{self.url}/mcp", "headers": {"Authorization": f"Bearer {token}"}}}
        agent = agent | {"mcp_config": servers} if agent else self.openhands.native_agent(tools=[])
        await self.openhands.create(agent, main_id, **fields)
        return Main(self, main_id, token, child_agent)

    async def watched(self):
        metrics = (await self.as_host("GET", "/metrics")).text
        return int(re.search(r"^evex_watched_children (\d+)", metrics, re.MULTILINE)[1])

    def waiting(self):
        """The letters in `control/` that have not been handed over."""
        folders = [self.workspace / "control" / name for name in ("outbox", "orders")]
        return [name for folder in folders for _, _, names in os.walk(folder) for name in names]


class Main:
    """The tests make a Main's tool calls for it, and read its conversation."""

    def __init__(self, gateway, main_id, token, child_agent):
        self.gateway, self.id, self.token, self._child_agent = gateway, main_id, token, child_agent
        self.url = gateway.url

    async def call(self, tool, /, **arguments):
        async with http(base_url=self.url) as client:
            return await call_tool(client, self.token, tool, **arguments)

    def request(self, task_key, *steps, role="writer", mission=None, **more):
        """The arguments of `create_child`, for a Child that follows these steps."""
        whole = {"immediate_task": script(*steps), "checkout": self.checkout(task_key)}
        whole |= {"allowed_mutations": ["edit and commit"]} if role in WRITING_ROLES else {}
        agent = {"agent": self._child_agent} if self._child_agent else {}
        return {"task_key": task_key, "role": role, "mission": whole | (mission or {}), **agent, **more}

    def checkout(self, task_key):
        return self.gateway.sample.checkout(self.branch(task_key))

    def branch(self, task_key):
        return f"work/{self.id[:8]}/{task_key}"

    def child_id(self, task_key):
        return child_id(self.id, task_key)

    async def create(self, task_key, *steps, **options):
        return await self.call("create_child", **self.request(task_key, *steps, **options))

    async def resume(self, task_key, message_key, *steps):
        context = {"next": script(*steps)}
        return await self.call("resume_mission", task_key=task_key, message_key=message_key, context=context)

    async def statuses(self):
        return {child["task_key"]: child["status"] for child in (await self.call("list_children"))["children"]}

    async def reaches(self, task_key, status):
        async def reached():
            return (await self.statuses()).get(task_key) == status

        await until(reached)

    async def messages(self):
        return await self.gateway.openhands.messages(self.id)

    async def received(self):
        """The messages that its agent can read."""
        return await self.gateway.openhands.readable_messages(self.id)

    async def receives(self, count, timeout=120):
        """All its messages, once there are at least this many."""

        async def enough():
            messages = await self.messages()
            return len(messages) >= count and messages

        return await until(enough, timeout)


async def assert_keys_are_hidden(main):
    created = await main.create(
        "env", shell("env > env.log"), mcp("send_to_parent", message_key="done", summary="done")
    )
    assert (await main.receives(1))[0]["kind"] == "RESULT"
    environment, openhands = Path(created["checkout_path"], "env.log").read_text(), main.gateway.openhands
    assert "HOME=" in environment
    assert openhands.api_key not in environment
    assert openhands.cipher_key not in environment
    return await openhands.conversation(created["child_id"])
