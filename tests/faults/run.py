"""Keeps Children at work while gateways, the server and connections fail around them."""

import asyncio
import random
from collections import Counter
from contextlib import ExitStack, suppress

import httpx

from evex.demo.script import fail, mcp, reply, script, shell, sleep
from tests.faults.audit import audit
from tests.rigs import until
from tests.rigs.gateway import Gateway, Refused
from tests.rigs.openhands import running_openhands
from tests.rigs.proxy import Proxy

TURNS_PER_CHILD = 4
CHILDREN_AT_ONCE = 6
TURNS_PER_RESTART = 40


async def persist(attempt):
    """Call as a Main would: again, with the same arguments, until there is an answer."""

    async def answered():
        with suppress(httpx.HTTPError, ValueError, Refused):
            return [await attempt()]

    return (await until(answered, timeout=300))[0]


class Run:
    def __init__(self, folder, openhands, upstream, gateways, seed):
        self.openhands, self.upstream, self.gateways = openhands, upstream, gateways
        self.seed, self.ledger = seed, folder / "ledger"
        self.ledger.touch()
        self.faults, self.ordered = Counter(), {}  # ordered: the names of the turns asked of each Child

    def steps(self, turn):
        dice = random.Random(f"{self.seed}:{turn}")
        report = mcp("send_to_parent", message_key=turn, kind=dice.choice(["RESULT", "NEEDS_INPUT"]), summary=turn)
        ending = dice.choice([[report], [report, report], [report, sleep(0.3)], [reply(turn)], [fail(400)]])
        return [shell(f"echo {turn} >> {self.ledger}"), sleep(dice.random()), *ending]

    async def drive_child(self, main, key, room):
        async def status():
            return (await persist(main.statuses)).get(key)

        async def started():
            await persist(lambda: main.create(key, *self.steps(f"{key}.0")))
            return await status() not in (None, "queued")

        async def at_rest():
            await asyncio.sleep(0.3)
            return await status() not in ("running", "queued")

        async with room:
            await until(started, timeout=300)
            turns = self.ordered[main, key] = [f"{key}.0"]
            for number in range(1, TURNS_PER_CHILD):
                await until(at_rest, timeout=300)
                turn = f"{key}.{number}"
                await persist(lambda turn=turn: main.resume(key, turn, *self.steps(turn)))
                turns.append(turn)
            await until(at_rest, timeout=300)

    async def keep_busy(self, main):
        while True:
            with suppress(httpx.HTTPError, AssertionError):
                await self.openhands.say(main.id, script(shell("sleep 2"), sleep(2)))
                self.faults["busy Main"] += 1
            await asyncio.sleep(5)

    async def break_things(self, stop):
        dice, restarts = random.Random(self.seed), 0
        faults = [self.kill_gateway, self.drop_connections, self.repeat_hooks, self.lose_an_answer]
        while not stop.is_set():
            for fault in dice.sample(faults, len(faults)):
                await asyncio.sleep(dice.uniform(0.3, 2))
                await fault(dice)
                self.faults[fault.__name__.replace("_", " ")] += 1
            if sum(map(len, self.ordered.values())) > TURNS_PER_RESTART * restarts + 4 and not stop.is_set():
                restarts += 1
                await asyncio.to_thread(self.openhands.stop, 0 if restarts % 2 else 10)
                await self.openhands.start()
                self.faults["restart OpenHands"] += 1
        self.upstream.cut_after = None

    async def kill_gateway(self, dice):
        gateway = dice.choice(self.gateways)
        gateway.kill()
        await asyncio.sleep(dice.uniform(0, 2))
        await asyncio.to_thread(gateway.start)

    async def drop_connections(self, dice):
        self.upstream.drop_all()

    async def lose_an_answer(self, dice):
        once = iter([True])
        self.upstream.cut_after = lambda line: line.endswith("/events") and next(once, False)

    async def repeat_hooks(self, dice):
        for main, key in list(self.ordered)[-CHILDREN_AT_ONCE:]:
            hooks = (await self.openhands.conversation(main.child_id(key)))["hook_config"]
            command = hooks["stop"][0]["hooks"][0]["command"]
            await (await asyncio.create_subprocess_exec("sh", "-c", command, env=self.gateways[0].env)).wait()


async def fault_run(folder, *, turns, replicas, seed, acp=False):
    with ExitStack() as stack:
        openhands = stack.enter_context(running_openhands(folder / "openhands"))
        upstream, balancer = stack.enter_context(Proxy(openhands.url)), stack.enter_context(Proxy())
        agent = openhands.acp_agent() if acp else openhands.native_agent()
        config, gateways = {"server": {"url": balancer.url}, "openhands": {"agent": agent}}, []
        for number in range(replicas):
            place, beside = folder / f"gateway-{number}", gateways[0] if gateways else None
            gateways.append(
                stack.enter_context(Gateway(place, openhands, config, openhands_url=upstream.url, beside=beside))
            )
            balancer.add(gateways[-1].url)
        mains = [await gateways[0].main(openhands.native_agent()), await gateways[0].main()]
        for main in mains:
            main.url = balancer.url

        run, stop, room = (
            Run(folder, openhands, upstream, gateways, seed),
            asyncio.Event(),
            asyncio.Semaphore(CHILDREN_AT_ONCE),
        )
        async with asyncio.TaskGroup() as group:
            busy = group.create_task(run.keep_busy(mains[0]))
            group.create_task(run.break_things(stop))
            children = range(-(-turns // TURNS_PER_CHILD))
            await asyncio.gather(*(run.drive_child(mains[number % 2], f"child-{number}", room) for number in children))
            stop.set()
            busy.cancel()

        async def all_arrived():
            return not gateways[0].waiting() and not (await audit(run))["lost"]

        with suppress(AssertionError):  # the audit says what is missing
            await until(all_arrived, timeout=60)
        return await audit(run) | {"faults": dict(run.faults)}
