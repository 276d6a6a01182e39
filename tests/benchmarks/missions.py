"""Creating a Child and hearing of its end, on the real OpenHands server, against the same calls made directly."""

import asyncio
import itertools
import shlex
import shutil
import time
from contextlib import aclosing, asynccontextmanager
from pathlib import Path
from uuid import uuid4

from evex.core.ports import Access
from evex.demo.script import reply, script, shell, wait_for
from evex.openhands.admission import PROMPT
from evex.openhands.client import OpenHandsClient
from evex.openhands.hooks import hook_config
from evex.openhands.log import status_in
from tests.benchmarks.figures import Figure, in_turn, timed
from tests.benchmarks.load import Connection
from tests.rigs import until
from tests.rigs.gateway import Gateway, http
from tests.rigs.openhands import running_openhands
from tests.rigs.repos import make_mirror

WORK = shell("echo done > result.txt && git add result.txt && git commit -qm Result")


async def git(cwd, *arguments):
    process = await asyncio.create_subprocess_exec("git", *map(str, arguments), cwd=cwd, stdout=-1, stderr=-1)
    await process.communicate()
    assert process.returncode == 0


@asynccontextmanager
async def stream(openhands, conversation_id):
    """Gives a function that waits for an event."""
    async with (
        aclosing(OpenHandsClient(openhands.url, openhands.api_key)) as client,
        client.socket(f"/sockets/session/{conversation_id}") as socket,
    ):
        await socket.receive()

        async def event_with(wanted):
            while not wanted((await socket.receive_json()).get("event", {})):
                pass
            return time.perf_counter()

        yield event_with


def finishes(event):
    return status_in(event) == "finished"


class Direct:
    """A script with no capabilities, locks, stored letters or checks on the checkout."""

    def __init__(self, client, gateway, main):
        self._client, self._gateway, self._main = client, gateway, main

    async def create(self, sample, task):
        identity, gateway = str(uuid4()), self._gateway
        path, at = gateway.workspace / "direct" / identity, f"/api/conversations/{identity}"
        await git(sample.mirror, "worktree", "add", "-b", identity, path, sample.head)
        servers = {"evex": {"url": f"{gateway.url}/mcp", "headers": {"Authorization": f"Bearer {self._main.token}"}}}
        body = {"conversation_id": identity, "workspace": {"working_dir": str(path)}, "autotitle": False}
        body["hook_config"] = hook_config(Access(url=gateway.url, token="", hook_token="none", gate=path / ".git"))
        await self._client.post(
            "/api/conversations", json=body | {"agent": gateway.openhands.native_agent(mcp_config=servers)}
        )
        async with stream(gateway.openhands, identity) as event_with:
            await self._post_and_run(at, PROMPT)
            await event_with(finishes)
            await self._client.get(at)
            await self._client.get(f"{at}/events/search?kind=SystemPromptEvent&limit=1")
            await self._deliver(at, task)
        return identity, path

    async def wake(self, identity, path, base):
        at = f"/api/conversations/{identity}"
        await self._client.get(at)
        await self._client.get(f"{at}/events/search?sort_order=TIMESTAMP_DESC&limit=20")
        await git(path, "status", "--porcelain=v2", "--branch", "--untracked-files=all")
        await git(path, "ls-files", "-v")
        reads = ("rev-list", "--count"), ("log", "--format=%H %s"), ("diff", "--name-only")
        await asyncio.gather(*(git(path, *read, f"{base}..HEAD") for read in reads))
        await self._deliver(f"/api/conversations/{self._main.id}", f"RECOVERY_WAKE {identity}")

    async def _deliver(self, at, text):
        await self._client.get(f"{at}/events/search", params={"source": "user", "body": uuid4().hex})
        await self._client.get(at)
        await self._post_and_run(at, text)

    async def _post_and_run(self, at, text):
        await self._client.post(f"{at}/events", json={"content": [{"type": "text", "text": text}], "run": False})
        await self._client.get(at)
        while (await self._client.post(f"{at}/run")).status_code == 409:
            await asyncio.sleep(0.01)


async def compare(gateway, client, sample, folder, rounds):
    """The medians of (create, wake) through EVEX and directly."""
    openhands, main = gateway.openhands, await gateway.main()
    direct, keys = Direct(client, gateway, main), (f"task-{number}" for number in itertools.count())

    async def one_child(create, after_finish):
        go, made = folder / uuid4().hex, []
        task = script(WORK, shell(f"touch {go}.ready"), wait_for(go), reply("done"))

        async def creating():
            made.extend(await create(task))

        create_ms = await timed(creating)()
        await until(Path(f"{go}.ready").exists)
        async with stream(openhands, made[0]) as child_event, stream(openhands, main.id) as main_event:
            woken = asyncio.create_task(main_event(lambda event: made[0] in str(event.get("llm_message"))))
            go.touch()
            ended = await child_event(finishes)
            await after_finish(*made)
            wake_ms = (await woken - ended) * 1000
        await openhands.reaches(main.id, "finished")
        return create_ms, wake_ms

    async def through_evex(task):
        key = next(keys)
        request = main.request(key, mission={"immediate_task": task, "checkout": sample.checkout(main.branch(key))})
        async with Connection(int(gateway.url.rpartition(":")[2]), main.token) as connection:
            assert b'"status":"started"' in await connection.call("create_child", **request)
        return main.child_id(key), None

    return await in_turn(
        rounds,
        lambda: one_child(through_evex, lambda *made: asyncio.sleep(0)),
        lambda: one_child(lambda task: direct.create(sample, task), lambda *made: direct.wake(*made, sample.head)),
    )


async def count_git_processes(folder, openhands):
    folder.mkdir()
    (folder / "git").write_text(
        f'#!/bin/sh\necho >> {shlex.quote(str(folder))}/calls\nexec {shutil.which("git")} "$@"\n'
    )
    (folder / "git").chmod(0o755)
    gateway = Gateway(folder, openhands)
    gateway.env["PATH"] = f"{folder}:{gateway.env['PATH']}"
    with gateway:
        await (await gateway.main()).create("counted", wait_for(folder / "never"))
    return len((folder / "calls").read_text())


async def missions(folder):
    with running_openhands(folder / "openhands") as openhands:
        with Gateway(folder / "gateway", openhands) as gateway:
            async with http(base_url=openhands.url, headers={"X-Session-API-Key": openhands.api_key}) as client:
                for size, rounds in ((50, 11), (20_000, 5)):
                    files = {f"d{number % 200}/f{number}.txt": f"{number:>63}\n" * 32 for number in range(size)}
                    sample = make_mirror(gateway.workspace, f"acme/size-{size}", files)
                    ours, theirs = await compare(gateway, client, sample, folder, rounds)
                    yield Figure(f"`create_child`: {size:,} files", "ms", ours[0], theirs[0], 1.2)
                    yield Figure(
                        f"Turn's end until its Main holds the wake: {size:,} files", "ms", ours[1], theirs[1], 1.5
                    )
        yield Figure(
            "`create_child`: git processes", "", await count_git_processes(folder / "count", openhands), target=10
        )
