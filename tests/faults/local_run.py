"""Keeps local Children and workboards at work while the host and the daemon are killed."""

import asyncio
import random
import time
from collections import Counter
from contextlib import suppress
from itertools import cycle

import psutil

from evex.demo.dialects import CLI_DIALECTS
from evex.demo.model import ScriptedModel
from tests.faults.audit import Audit
from tests.faults.boards import Board
from tests.faults.hosts import HostMain
from tests.faults.work import Work, persist
from tests.rigs.bridge import Bridge
from tests.rigs.clis import Clis
from tests.rigs.repos import make_repository

CHILDREN_AT_ONCE = 3
TURNS_PER_BOARD = 16
STEPS_PER_DAEMON = 12  # answers of the model, so that a slow machine gets as far between kills as a fast one
RECEIPT_SEC = 2  # a shim that is killed with its host may not yet have passed on its receipt


class LocalRun:
    def __init__(self, bridge, model, seed):
        self.bridge, self.model, self.dice = bridge, model, random.Random(seed)
        self.main, self.kills = HostMain(bridge), []

    async def keep_waiting(self):
        while True:
            if not (await persist(lambda: self.main.call("wait", wait_sec=5)))["messages"]:
                await asyncio.sleep(0.2)

    async def break_things(self):
        kill_daemon_at = STEPS_PER_DAEMON
        deaths = cycle([("kill host", self.main.die), ("kill host and shim", self.main.kill)])
        while True:
            await asyncio.sleep(self.dice.uniform(0.5, 3))
            if len(self.model.requests) >= kill_daemon_at and (daemon := self.bridge.daemon()):
                with suppress(psutil.NoSuchProcess):
                    daemon.kill()
                self.kills.append((time.monotonic(), "kill daemon"))
                kill_daemon_at = len(self.model.requests) + STEPS_PER_DAEMON * self.dice.uniform(1, 2)
            elif self.dice.random() < 0.5:
                name, fault = next(deaths)
                await fault()
                self.kills.append((time.monotonic(), name))

    def judge_repeats(self):
        host_kills, retold, repeated = [at for at, name in self.kills if name == "kill host and shim"], [], []
        for read_at, message in self.main.repeats():
            lost_its_receipt = any(read_at <= at < read_at + RECEIPT_SEC for at in host_kills)
            (retold if lost_its_receipt else repeated).append(message.get("message_key", message["kind"]))
        return len(retold), repeated


async def local_fault_run(folder, *, turns, seed):
    folder.mkdir(parents=True, exist_ok=True)
    with ScriptedModel(CLI_DIALECTS) as model, Bridge(folder) as bridge:
        bridge.configure(agents=Clis(model, folder).write_home().agents | {"gemini": {"enabled": False}})
        make_repository(bridge.project)
        run, work = LocalRun(bridge, model, seed), Work(seed, CHILDREN_AT_ONCE)
        boards = [Board(run.main, f"board-{number}") for number in range(-(-turns // TURNS_PER_BOARD))]

        async def drive_boards():
            for board in boards:
                await board.drive()

        try:
            async with asyncio.TaskGroup() as group:
                waiting, breaking = group.create_task(run.keep_waiting()), group.create_task(run.break_things())
                await asyncio.gather(work.run([run.main], ["codex"], turns), drive_boards())
                breaking.cancel()
                await Audit(work, model).when_all_has_arrived()
                await asyncio.sleep(RECEIPT_SEC)  # for a repeat to show
                waiting.cancel()
        finally:
            await run.main.close()
        result = await Audit(work, model).result()
        retold, repeated = run.judge_repeats()
        for found in [{"repeated": repeated}, *[await board.judge(model) for board in boards]]:
            result |= {fault: result[fault] + names for fault, names in found.items()}
        faults = Counter(name for _, name in run.kills)
        return result | {"boards": len(boards), "retold": retold, "faults": dict(faults)}
