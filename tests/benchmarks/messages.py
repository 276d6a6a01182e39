"""`send_to_parent` under load, and the gateway's memory."""

import asyncio
import socket
import statistics
import subprocess
import sys
import time
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from uuid import uuid4

import psutil

from evex.core.missions import Child, child_id
from evex.core.worktrees import Worktree
from evex.demo.openhands import free_port
from evex.missions.store import ChildStore
from evex.settings import Settings
from evex.settings.secrets import Secrets
from evex.wiring.keys import open_control
from tests.benchmarks.figures import Figure, cpu_sec, in_turn, resident_mb
from tests.benchmarks.load import Connection
from tests.benchmarks.upstream import MAIN_PREFIX
from tests.rigs import BIN, TOOLS, until
from tests.rigs.bridge import eventually
from tests.rigs.gateway import SECRET

HERE = Path(__file__).parent
SDK_PYTHON = TOOLS / "baselines/sdk/bin/python"
CALLS_A_BURST = 768
SOAK_SEC = 600


def _listens(port):
    with suppress(OSError), socket.create_connection(("127.0.0.1", port)):
        return True


@contextmanager
def server(folder, port, *argv, **env):
    with (folder / f"{port}.log").open("wb") as log:
        process = subprocess.Popen(list(map(str, argv)), env={"HOME": str(folder), **env}, stdout=log, stderr=log)
    try:
        eventually(lambda: _listens(port))
        process.port = port
        yield process
    finally:
        process.kill()
        process.wait()


class Stand:
    """EVEX and the baseline in front of one instant upstream. Each client is a Child with a Main of its own."""

    def __init__(self, folder, stack):
        ports, self._folder = [free_port() for _ in range(3)], folder
        url = f"http://127.0.0.1:{ports[0]}"
        variables = {"OPENHANDS_URL": url, "EVEX_MESSAGING_SECRET": SECRET, "EVEX_WORKSPACE__ROOT": str(folder)}
        stack.enter_context(server(folder, ports[0], sys.executable, HERE / "upstream.py", ports[0]))
        self.evex = stack.enter_context(
            server(folder, ports[1], BIN / "evex", "serve", EVEX_SERVER__PORT=str(ports[1]), **variables)
        )
        self.baseline = stack.enter_context(
            server(folder, ports[2], SDK_PYTHON, HERE / "sdk_servers.py", "http", ports[2], url)
        )

    async def admit(self, count):
        """The tokens of so many new Children, for EVEX and for the baseline."""
        secrets = Secrets.model_validate({"EVEX_MESSAGING_SECRET": SECRET})
        settings = Settings.model_validate({"workspace": {"root": self._folder}}).with_sources(secrets=secrets)
        control, authority = open_control(lambda: settings)
        children = [sample_child(MAIN_PREFIX + str(uuid4())[8:], "task", self._folder) for _ in range(count)]
        for child in children:
            await ChildStore(control).admit(child)
        return [authority.child_tokens(child)[0] for child in children], [child.main_id for child in children]

    async def burst(self, process, tokens, summary, calls=CALLS_A_BURST):
        """CPU microseconds for each call, and the p99 in milliseconds."""
        latencies, ready = [], asyncio.Barrier(len(tokens) + 1)

        async def client(token):
            async with Connection(process.port, token) as connection:
                await ready.wait()
                for _ in range(calls // len(tokens)):
                    began = time.perf_counter()
                    reply = await connection.call(
                        "send_to_parent", message_key=uuid4().hex, kind="NEEDS_INPUT", summary=summary
                    )
                    latencies.append(time.perf_counter() - began)
                    assert b'"status":"delivered"' in reply or b'"status":"queued"' in reply, reply

        async with asyncio.TaskGroup() as group:
            for token in tokens:
                group.create_task(client(token))
            await ready.wait()
            before = cpu_sec(process.pid)
        await until(lambda: not any(self._folder.glob("control/outbox/*/*")))  # what was queued counts too
        return (cpu_sec(process.pid) - before) / len(latencies) * 1e6, statistics.quantiles(latencies, n=100)[98] * 1000


def sample_child(main_id, task_key, workspace, **more):
    identity = child_id(main_id, task_key)
    path = workspace / f"delivery/child-{identity}"
    worktree = Worktree(
        path=path, mirror=workspace / "mirrors/a--b.git", repository="a/b", branch=task_key, base_sha="0" * 40
    )
    facts = {
        "role": "writer",
        "agent": "openhands",
        "provider": "openhands",
        "inbox": "openhands",
        "request_digest": "0",
    }
    return Child(
        id=identity,
        main_id=main_id,
        root_id=main_id,
        task_key=task_key,
        created_at=time.time(),
        worktree=worktree,
        **facts | more,
    )


async def messages(folder):
    with ExitStack() as stack:
        stand = Stand(folder, stack)
        ours, theirs = await stand.admit(256)
        for clients, chars, target in ((1, 100, None), (32, 100, 1 / 3), (32, 20_000, 1 / 3), (256, 100, 1 / 5)):
            (cpu, p99), (base_cpu, base_p99) = await in_turn(
                3,
                lambda clients=clients, chars=chars: stand.burst(stand.evex, ours[:clients], "x" * chars),
                lambda clients=clients, chars=chars: stand.burst(stand.baseline, theirs[:clients], "x" * chars),
            )
            case = f"{clients} client{'s' * (clients > 1)}, {chars:,} characters"
            yield Figure(f"`send_to_parent`, CPU: {case}", "µs", cpu, base_cpu, target)
            yield Figure(f"`send_to_parent`, p99: {case}", "ms", p99, base_p99, 1 / 4 if clients == 32 else None)
        yield Figure("Memory after 256 clients", "MB", resident_mb(stand.evex.pid), target=130)
        more, _ = await stand.admit(1000 - 256)
        for start in range(0, len(more), 248):
            await stand.burst(stand.evex, more[start : start + 248], "x", calls=248)
        await until(lambda: len(psutil.Process(stand.evex.pid).net_connections()) > 1000)
        yield Figure("Memory with 1,000 watched Children", "MB", resident_mb(stand.evex.pid), target=200)


async def soak(folder):
    with ExitStack() as stack:
        stand = Stand(folder, stack)
        tokens, _ = await stand.admit(32)
        began, sizes = time.monotonic(), []
        while (elapsed := time.monotonic() - began) < SOAK_SEC:
            await stand.burst(stand.evex, tokens, "x" * 1000)
            sizes.append((elapsed, resident_mb(stand.evex.pid)))
        second_minute = max(size for elapsed, size in sizes if 60 <= elapsed < 120)
        last_minute = max(size for elapsed, size in sizes if elapsed >= SOAK_SEC - 60)
        measure = (
            f"Memory in the last minute of a 10-minute soak ({len(sizes) * CALLS_A_BURST:,} calls), against the second"
        )
        yield Figure(measure, "MB", last_minute, second_minute, 1.05)
