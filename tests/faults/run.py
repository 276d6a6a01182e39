"""Keeps Children at work while gateways, the server and connections fail around them."""

import asyncio
import random
from collections import Counter
from contextlib import ExitStack, suppress

import httpx

from evex.demo.script import script, shell, sleep
from tests.faults.audit import Audit
from tests.faults.work import Work
from tests.rigs.gateway import Gateway
from tests.rigs.openhands import running_openhands
from tests.rigs.proxy import Proxy

CHILDREN_AT_ONCE = 6
TURNS_PER_RESTART = 40


class Run:
    def __init__(self, work, openhands, upstream, gateways):
        self.work, self.openhands, self.upstream, self.gateways = work, openhands, upstream, gateways
        self.faults = Counter()

    async def keep_busy(self, main):
        while True:
            with suppress(httpx.HTTPError, AssertionError):
                await self.openhands.say(main.id, script(shell("sleep 2"), sleep(2)))
                self.faults["busy Main"] += 1
            await asyncio.sleep(5)

    async def break_things(self, stop):
        dice, restarts = random.Random(self.work.seed), 0
        faults = [self.kill_gateway, self.drop_connections, self.repeat_hooks, self.lose_an_answer]
        while not stop.is_set():
            for fault in dice.sample(faults, len(faults)):
                await asyncio.sleep(dice.uniform(0.3, 2))
                await fault(dice)
                self.faults[fault.__name__.replace("_", " ")] += 1
            if self.work.turns > TURNS_PER_RESTART * restarts + 4 and not stop.is_set():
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
        for job in [job for job in self.work.writers if job.agent == "openhands"][-CHILDREN_AT_ONCE:]:
            hooks = (await self.openhands.conversation(job.child_id))["hook_config"]
            command = hooks["stop"][0]["hooks"][0]["command"]
            await (await asyncio.create_subprocess_exec("sh", "-c", command, env=self.gateways[0].env)).wait()


async def fault_run(folder, *, turns, replicas, seed, acp=False):
    with ExitStack() as stack:
        openhands = stack.enter_context(running_openhands(folder / "openhands"))
        upstream, balancer = stack.enter_context(Proxy(openhands.url)), stack.enter_context(Proxy())
        agent = openhands.acp_agent() if acp else openhands.native_agent()
        config, gateways = {"server": {"url": balancer.url}, "openhands": {"agent": agent}}, []
        agents = ["openhands"]
        if replicas == 1:  # local Children have one daemon
            agents.append("codex")
            config |= openhands.clis.config(folder)
            config["openhands"]["localChildren"] = "workspace-write"
        for number in range(replicas):
            place, beside = folder / f"gateway-{number}", gateways[0] if gateways else None
            gateways.append(
                stack.enter_context(Gateway(place, openhands, config, openhands_url=upstream.url, beside=beside))
            )
            balancer.add(gateways[-1].url)
        mains = [await gateways[0].main(openhands.native_agent()), await gateways[0].main()]
        for main in mains:
            main.url = balancer.url

        work, stop = Work(seed, CHILDREN_AT_ONCE), asyncio.Event()
        run = Run(work, openhands, upstream, gateways)
        async with asyncio.TaskGroup() as group:
            busy = group.create_task(run.keep_busy(mains[0]))
            group.create_task(run.break_things(stop))
            await work.run(mains, agents, turns)
            stop.set()
            busy.cancel()
        result = await Audit(work, openhands.model, openhands).when_all_has_arrived(lambda: not gateways[0].waiting())
        return result | {"faults": dict(run.faults)}
