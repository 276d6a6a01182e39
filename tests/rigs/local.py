"""The local path in this process, called through its tool table."""

import asyncio
import os
from contextlib import asynccontextmanager, suppress
from pathlib import Path

import psutil

from evex.core.backend import Health
from evex.core.errors import EvexError
from evex.core.host import Host
from evex.core.operations import Call
from evex.settings import Settings
from evex.wiring.service import Service
from tests.rigs.leaks import assert_no_secret


class Bridge:
    def __init__(self, config, backends=None):
        self.config, self.service = config, Service(Settings.model_validate(config), backends=backends)
        self.local, self.table = self.service.local, self.service.operations
        self.host = self.connect()
        self.progress = []

    @property
    def settings(self):
        return self.service.settings

    @settings.setter
    def settings(self, settings):
        self.service.settings = settings

    def configure(self, config):
        self.config, self.settings = config, Settings.model_validate(config)

    def connect(self, **more):
        return Host(**{"cwd": self.settings.allowed_roots[0], **more})

    async def __call__(self, name, /, host=None, **arguments):
        async def progress(line):
            self.progress.append(line)

        result = await self.table.call(name, arguments, Call(caller=host or self.host, progress=progress))
        assert_no_secret(repr(result), "a result")
        return result

    async def refusal(self, name, /, **arguments):
        try:
            result = await self(name, **arguments)
        except EvexError as error:
            return error.code
        raise AssertionError(f"not refused: {result}")

    async def whole(self, result, field="output"):
        pages, offset = [], 0
        while offset is not None:
            turn = {"session_id": result["session_id"], "turn": result["turn"]}
            page = await self("get_turn_output", **turn, field=field, offset=offset, max_chars=100_000)
            pages.append(page["text"])
            offset = page["next_offset"]
        return "".join(pages)


@asynccontextmanager
async def running(config, backends=None):
    bridge = Bridge(config, backends)
    async with bridge.service.running():
        yield bridge


class Echo:
    """A backend that answers with its prompt. One that ends in `hold` first waits for `release`."""

    max_prompt_chars = 2_000_000

    def __init__(self):
        self.jobs = []
        self.release = asyncio.Event()

    async def probe(self):
        return Health(auth="authenticated", sandboxes=("read-only", "workspace-write", "full-access"))

    async def admit(self, cwd, sandbox):
        pass

    async def run(self, job, report):
        self.jobs.append(job)
        await report.remember(job.native_id or f"native-{len(self.jobs)}")
        report.output = job.prompt
        if job.prompt.endswith("hold"):
            await self.release.wait()
        return "waiting" if job.prompt == "ask" else "completed"


def processes_in(folder, name=None):
    """The live processes that work in a folder, which is how a test finds those that it caused."""
    found = []
    for process in psutil.process_iter():
        with suppress(psutil.Error):
            is_named = name in (None, process.name())
            if process.pid != os.getpid() and is_named and Path(process.cwd()).is_relative_to(folder):
                found.append(process)
    return found
