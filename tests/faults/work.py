"""What a Main asks of its Children in a fault run, wherever it and they live."""

import asyncio
import random
import time
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

import httpx

from evex.demo.script import fail, mcp, reply, script, shell, sleep, wait_for
from tests.rigs import until
from tests.rigs.gateway import Main, Refused

TURNS_PER_CHILD = 4
OUTAGE_SEC, PATIENCE_SEC = 90, 300
LEDGER = "ledger.txt"  # in each checkout, since a sandboxed Child can write nowhere else


async def persist(attempt):
    """Call as a Main would: again, with the same arguments, until there is an answer."""
    deadline = time.monotonic() + OUTAGE_SEC
    while True:
        try:
            return await attempt()
        except (httpx.HTTPError, ConnectionError, ValueError, Refused):
            if time.monotonic() > deadline:
                raise
        await asyncio.sleep(0.05)


def note(word):
    return f"echo {word} >> {LEDGER}"


@dataclass
class Job:
    main: Main
    key: str
    agent: str
    child_id: str = ""
    checkout: Path | None = None
    turns: list[str] = field(default_factory=list)  # the names of those that were asked of it
    canceled: str | None = None  # one of them

    async def status(self):
        return (await persist(self.main.statuses)).get(self.key)

    async def start(self, *steps, **options):
        async def started():
            created = await persist(lambda: self.main.create(self.key, *steps, agent=self.agent, **options))
            self.child_id, self.checkout = created["child_id"], Path(created["checkout_path"])
            return await self.status() not in (None, "queued")

        await until(started, timeout=PATIENCE_SEC)

    async def is_at_rest(self):
        await asyncio.sleep(0.3)
        return await self.status() not in ("running", "queued", "canceling")

    async def heard(self):
        with suppress(httpx.HTTPError, AssertionError):  # OpenHands may be restarting
            return [message for message in await self.main.received() if message.get("task_key") == self.key]
        return []


class Work:
    def __init__(self, seed, at_once):
        self.seed, self.room = seed, asyncio.Semaphore(at_once)
        self.writers, self.deputies = [], []

    @property
    def turns(self):
        return sum(len(job.turns) for job in self.writers)

    def ledger(self):
        folders = {job.checkout.parent for job in self.writers + self.deputies}
        return [word for folder in folders for file in folder.glob(f"*/{LEDGER}") for word in file.read_text().split()]

    async def run(self, mains, agents, turns):
        """Every third Child has a turn canceled, and there is a deputy for every five."""
        drives = []
        for number in range(-(-turns // TURNS_PER_CHILD)):
            main, agent = mains[number % len(mains)], random.Random(f"{self.seed}:{number}").choice(agents)
            drives.append(self.drive_writer(Job(main, f"child-{number}", agent), cancels=number % 3 == 1))
            if number % 5 == 0:
                drives.append(self.drive_deputy(Job(main, f"deputy-{number}", agent)))
        await asyncio.gather(*drives)

    def steps(self, turn):
        dice = random.Random(f"{self.seed}:{turn}")
        report = mcp("send_to_parent", message_key=turn, kind=dice.choice(["RESULT", "NEEDS_INPUT"]), summary=turn)
        ending = dice.choice([[report], [report, report], [report, sleep(0.3)], [reply(turn)], [fail(400)]])
        return [shell(note(turn)), sleep(dice.random()), *ending]

    async def drive_writer(self, job, *, cancels):
        async with self.room:
            await job.start(*self.steps(f"{job.key}.0"))
            job.turns.append(f"{job.key}.0")
            self.writers.append(job)
            for number in range(1, TURNS_PER_CHILD):
                await until(job.is_at_rest, timeout=PATIENCE_SEC)
                turn = f"{job.key}.{number}"
                if cancels and number == 1:
                    await self.begin_and_cancel(job, turn)
                else:
                    await persist(lambda turn=turn: job.main.resume(job.key, turn, *self.steps(turn)))
                job.turns.append(turn)
            await until(job.is_at_rest, timeout=PATIENCE_SEC)

    async def begin_and_cancel(self, job, turn):
        """Its command writes once more if it is still alive when the cancel is over."""
        command = f"{note(turn)}; until [ -e canceled ]; do sleep 0.2; done; {note(f'{turn}:late')}"
        await persist(lambda: job.main.resume(job.key, turn, shell(command), wait_for(job.checkout / "never")))

        async def under_way_or_cut():
            return await job.is_at_rest() or turn in self.ledger()

        await until(under_way_or_cut, timeout=PATIENCE_SEC)
        job.canceled = turn
        await persist(lambda: job.main.call("cancel_mission", task_key=job.key, message_key=turn))
        await until(job.is_at_rest, timeout=PATIENCE_SEC)
        (job.checkout / "canceled").touch()

    async def drive_deputy(self, job):
        """It has one Child, whose result tells it to report. It is resumed whenever a fault has cut its turn."""
        part, resumed = f"{job.key}.part", set()
        relay = script(mcp("send_to_parent", message_key=job.key, summary=job.key))
        steps = shell(note(part)), mcp("send_to_parent", message_key=part, summary=relay)

        async def has_ended():
            await asyncio.sleep(0.5)
            heard = await job.heard()
            for key in {message["message_id"] for message in heard if not is_last_word(message)} - resumed:
                await persist(
                    lambda key=key: job.main.call("resume_mission", task_key=job.key, message_key=key, context={})
                )
                resumed.add(key)
            return any(map(is_last_word, heard))

        async with self.room:
            create = mcp("create_child", **job.main.request(part, *steps, agent=job.agent))
            await job.start(create, role="deputy", mission={"allowed_mutations": ["edit and commit"]})
            self.deputies.append(job)
            with suppress(AssertionError):  # the audit says what is missing
                await until(has_ended, timeout=PATIENCE_SEC / 2)


def is_last_word(message):
    return message["kind"] == "RESULT" or message.get("status") == "finished"
