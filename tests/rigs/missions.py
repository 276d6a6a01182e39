"""Missions through the real wiring, git and SQLite. The agents are stand-ins, and a test ends each turn."""

import asyncio
import re
import time
from collections import defaultdict
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass, field
from unittest.mock import patch
from uuid import uuid4

from evex import main_capability_token
from evex.core.backend import Health
from evex.core.errors import EvexError
from evex.core.host import Host
from evex.core.messages import read_message
from evex.core.operations import Call
from evex.core.ports import RECIPIENT_MISSING, Sighting
from evex.core.roles import WRITING_ROLES
from evex.core.wakes import Ending
from evex.settings import Settings
from evex.settings.secrets import Secrets
from evex.wiring.service import Service
from tests.rigs.gateway import SECRET
from tests.rigs.repos import make_mirror, make_repository


async def soon(condition, timeout=60):
    """As `until`, for what takes milliseconds."""
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        assert time.monotonic() < deadline, f"still waiting after {timeout} s"
        await asyncio.sleep(0.002)
    return value


class Caller:
    """A host, or the holder of a token."""

    def __init__(self, world, *, host=None, token=None, sandbox="full-access"):
        self.world, self.host, self.token, self.sandbox = world, host, token, sandbox
        self.heard = []

    async def call(self, tool, /, **arguments):
        service = self.world.service
        caller = self.host or await service.authenticate(self.token)
        return await service.operations.call(tool, arguments, Call(caller=caller, ceiling=self.sandbox))

    async def create(self, key, role="waiter", *, agent=None, task="Do it.", **mission):
        whole = {
            "immediate_task": task,
            **({"allowed_mutations": ["edit"]} if role in WRITING_ROLES else {}),
            **mission,
        }
        return await self.call("create_child", task_key=key, role=role, agent=agent, mission=whole)

    async def resume(self, key, message_key="1", **context):
        return await self.call("resume_mission", task_key=key, message_key=message_key, context=context)

    async def cancel(self, key):
        return await self.call("cancel_mission", task_key=key)

    async def statuses(self):
        return {row["task_key"]: row["status"] for row in (await self.call("list_children"))["children"]}

    async def report(self, key="done", kind="RESULT"):
        return await self.call("send_to_parent", message_key=key, kind=kind, summary=key)

    async def news(self):
        """What a host is told, once EVEX has nothing more to do."""
        await self.world.quiet()
        messages = (await self.call("wait", wait_sec=0))["messages"]
        await self.world.service.local.inbox.goodbye(self.host)
        self.heard += messages
        return messages


class Turn(Caller):
    def __init__(self, world, token, messages, cwd):
        super().__init__(world, token=token)
        self.messages, self.cwd = messages, cwd
        self.ending = asyncio.get_running_loop().create_future()
        self.child_id = cwd.name.removeprefix("child-")

    def end(self, reply="Done."):
        self.ending.set_result(reply)

    def fail(self):
        self.ending.set_exception(EvexError("AGENT_FAILED", "It broke."))


class LocalAgent:
    max_prompt_chars = 1_000_000

    def __init__(self, world):
        self._world = world

    async def probe(self):
        return Health(sandboxes=("read-only", "workspace-write"))

    async def admit(self, cwd, sandbox):
        pass

    async def run(self, job, report):
        messages = list(filter(None, map(read_message, re.findall(r"^[A-Z_]+\n.*", job.prompt, re.MULTILINE))))
        turn = Turn(self._world, job.mcp and job.mcp.token, messages, job.environment.top if job.mcp else job.cwd)
        turn.prompt = job.prompt
        await report.remember("native")
        self._world.turns.append(turn)
        report.output = await turn.ending
        return "completed"


@dataclass
class Conversation:
    child: object
    turn: Turn | None = None
    settled: str | None = None

    @property
    def ending(self):
        future = self.turn.ending
        if not future.done():
            return None
        status = "canceled" if future.cancelled() else "error" if future.exception() else "finished"
        key, response = self.turn.messages[-1]["message_id"], future.result() if status == "finished" else ""
        return Ending(key=key, status=status, response=response, settled=key == self.settled)


@dataclass
class Server:
    """In the place of OpenHands. Its turns go on while EVEX is away."""

    world: object
    check_runner = None
    conversations: dict = field(default_factory=dict)
    logs: dict = field(default_factory=lambda: defaultdict(list))
    looks: int = 0
    listener: object = None
    refuse: object = None  # given each message, it may raise
    down: Exception | None = None

    @asynccontextmanager
    async def watch(self, listener, access):
        self.listener, self._access = listener, access
        yield
        self.listener = None

    async def holds(self, recipient_id, message):
        return any(held["message_id"] == message.id for held in self.logs[recipient_id])

    async def deliver(self, recipient_id, message, *, again):
        if self.refuse:
            self.refuse(message)
        if not (again and await self.holds(recipient_id, message)):
            self.logs[recipient_id].append(message.as_json())

    async def history(self, recipient_id, *, about=None, after=None):
        return [held for held in self.logs[recipient_id] if about in (None, held["child_id"])]

    def vet(self, request, main):
        pass

    async def start(self, child):
        self.conversations.setdefault(child.id, Conversation(child))

    async def send(self, child, message, *, again):
        if child.id not in self.conversations:
            raise EvexError(RECIPIENT_MISSING, "It was deleted.")
        await self.deliver(child.id, message, again=again)
        read = [held for turn in self.world.turns_of(child.id) for held in turn.messages]
        if unread := [held for held in self.logs[child.id] if held not in read and held["kind"] != "CANCEL_MISSION"]:
            turn = Turn(self.world, self._access(child).token, unread, child.worktree.path)
            turn.ending.add_done_callback(lambda _: self._changed(child))
            self.conversations[child.id].turn = turn
            self.world.turns.append(turn)

    async def stop(self, child, notice):
        if (conversation := self.conversations.get(child.id)) and conversation.turn:
            conversation.turn.ending.cancel()
        self.logs[child.id].append(notice.as_json())

    async def observe(self, child):
        self.looks += 1
        conversation = self.conversations.get(child.id)
        return conversation.ending if conversation else Ending(key="deleted", status="deleted")

    async def settle(self, child, ending):
        if child.id in self.conversations:
            self.conversations[child.id].settled = ending.key

    async def survey(self, among=None):
        if self.down:
            raise self.down
        chosen = [one for one in self.conversations.values() if one.turn and (among is None or one.child in among)]
        return [
            Sighting(child=one.child, status=end.status if end else "running", settled=bool(end and end.settled))
            for one in chosen
            for end in [one.ending]
        ]

    def link(self, child):
        return None

    def delete(self, child_id):
        self._changed(self.conversations.pop(child_id).child)

    def _changed(self, child):
        if self.listener:
            self.listener.changed(child)


class World:
    def __init__(self, folder, **config):
        self.root = folder / "code"
        self.project = make_repository(self.root / "project")
        self.workspace = folder / "work"
        self.config = {"allowedRoots": [self.root], "stateDir": folder / "state", "workspace": {"root": self.workspace}}
        self.config |= config
        self.turns, self.server = [], Server(self)
        self._skew, self._running, self._patches = 0, AsyncExitStack(), AsyncExitStack()

    async def __aenter__(self):
        now = time.time
        self._patches.enter_context(patch("time.time", lambda: now() + self._skew))
        self._patches.enter_context(patch("os.fsync"))
        await self.start()
        self.host = self.connect()
        return self

    async def __aexit__(self, *error):
        async with self._patches:
            await self.stop()

    async def start(self):
        self.service = Service(self._settings(), provider=self.server, backends={"codex": LocalAgent(self)})
        await self._running.enter_async_context(self.service.running())

    async def stop(self):
        await self._running.aclose()

    async def restart(self, *hosts):
        """These hosts are still there afterwards, as is the first."""
        await self.stop()
        await self.start()
        for caller in (self.host, *hosts):
            await self.service.local.inbox.project(caller.host)
        await self.quiet()

    def configure(self, **config):
        self.config |= config
        self.service.settings = self._settings()

    def jump(self, *, days):
        self._skew += days * 86400

    def connect(self, **options):
        return Caller(self, host=Host(cwd=self.project, since=time.time()), **options)

    def conversation(self):
        """A Main that lives on the server. Its Children work in `main.checkout(branch)`."""
        main_id = str(uuid4())
        main = Caller(self, token=main_capability_token(SECRET, main_id))
        main.id, main.log, main.checkout = main_id, self.server.logs[main_id], make_mirror(self.workspace).checkout
        return main

    def turns_of(self, child_id):
        return [turn for turn in self.turns if turn.child_id == child_id]

    def running(self, child_id=None):
        return [turn for turn in self.turns if not turn.ending.done() and child_id in (None, turn.child_id)]

    async def turn(self, created):
        """The running turn of the Child in that reply."""
        [turn] = await soon(lambda: self.running(created["child_id"]))
        return turn

    async def quiet(self):
        """Return once EVEX only waits for agents."""
        missions, sessions = self.service.missions, self.service.local.turns
        workers = [part.reconciler for part in (missions.supervisor, missions.sender, missions.recovery)]

        def is_quiet():
            at_agents = [turn for turn in self.running() if hasattr(turn, "prompt")]
            return sessions.under_way == len(at_agents) and not any(each.subjects for each in workers)

        await asyncio.sleep(0)  # for the callbacks of a turn that has just been ended
        await soon(is_quiet)

    def _settings(self):
        agents = {"agents": {"claude": {"enabled": False}, "gemini": {"enabled": False}}}
        secrets = Secrets.model_validate({"EVEX_MESSAGING_SECRET": SECRET})
        return Settings.model_validate(agents | self.config).with_sources(secrets=secrets)
