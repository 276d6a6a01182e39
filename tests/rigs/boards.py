"""Workboards on real sessions, git and SQLite, with stand-in agents whose every turn a test decides."""

import inspect
import re
from contextlib import asynccontextmanager
from dataclasses import dataclass

from evex.core.backend import Health, Job
from evex.core.host import Host
from evex.core.operations import Call
from evex.settings import Settings
from evex.wiring.service import Service

ACCEPTED = "VERDICT: ACCEPTED\nIt meets every criterion that was set."


def item(key, **more):
    return {"key": key, "title": key, "instructions": f"Do {key}.", **more}


def writer(key, **more):
    return item(key, sandbox="workspace-write", **more)


@dataclass(frozen=True)
class Asked:
    agent: str
    step: str  # run, review or advise
    key: str | None
    job: Job


class StandIn:
    max_prompt_chars = 1_000_000

    def __init__(self, name, rig):
        self._name, self._rig = name, rig

    async def probe(self):
        return Health(sandboxes=("read-only", "workspace-write"))

    async def admit(self, cwd, sandbox):
        pass

    async def run(self, job, report):
        title = re.search(r"^# The item: (.*)$", job.prompt, re.MULTILINE)
        step = "advise" if not title else "review" if job.prompt.startswith("Review") else "run"
        asked = Asked(self._name, step, title and title[1], job)
        self._rig.turns.append(asked)
        reply = self._rig.act(asked)
        reply = await reply if inspect.isawaitable(reply) else reply
        report.output = reply or (ACCEPTED if step == "review" else f"## Summary\nResult of {asked.key}.")
        return "completed"


class Boards:
    """`act` is given each turn, and returns the reply or None for a plain success."""

    def __init__(self, folder, **config):
        self.project = folder / "project"
        self.project.mkdir(exist_ok=True)
        places = {"allowedRoots": [self.project], "stateDir": folder / "state", "workspace": {"root": folder / "work"}}
        self.config = places | config
        self.turns = []
        self.act = lambda asked: None

    @property
    def settings(self):
        return self.service.settings

    @settings.setter
    def settings(self, settings):
        self.service.settings = settings

    @asynccontextmanager
    async def running(self):
        self.service = Service(
            Settings.model_validate(self.config), backends={name: StandIn(name, self) for name in ("codex", "claude")}
        )
        self.local, self.planning = self.service.local, self.service.planning
        self.host = Host(cwd=self.project)
        async with self.service.running():
            yield self

    async def call(self, name, /, **arguments):
        return await self.service.operations.call(name, arguments, Call(caller=self.host))

    async def create(self, *items, **more):
        board = await self.call("create_workboard", title="Plan", objective="Ship it.", items=list(items), **more)
        self.id = board["workboard_id"]
        return board

    async def run(self, **more):
        return await self.call("run_workboard", workboard_id=self.id, **{"wait_sec": 120} | more)

    async def get(self, **more):
        return await self.call("get_workboard", workboard_id=self.id, **more)

    async def update(self, action, **more):
        return await self.call("update_workboard", workboard_id=self.id, action=action, **more)

    async def news(self):
        return (await self.call("wait", wait_sec=120))["messages"]

    def asked(self, step, key):
        return [turn for turn in self.turns if (turn.step, turn.key) == (step, key)]


def statuses(board):
    return {row["key"]: row["status"] for row in board["items"]}
