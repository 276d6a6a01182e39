"""Counts the requests that OpenHands gets while many Children are watched and nothing happens."""

import asyncio

from evex.demo.script import wait_for
from tests.rigs.gateway import Gateway
from tests.rigs.openhands import running_openhands
from tests.rigs.proxy import Proxy


async def idle_run(folder, *, children, seconds):
    with running_openhands(folder / "openhands", OH_MAX_CONCURRENT_RUNS=str(children + 10)) as openhands:
        config = {"openhands": {"agent": openhands.native_agent(tools=[])}, "limits": {"maxChildrenPerMain": children}}
        with (
            Proxy(openhands.url) as proxy,
            Gateway(folder / "gateway", openhands, config, openhands_url=proxy.url) as gateway,
        ):
            main = await gateway.main()
            for number in range(children):
                await main.create(f"child-{number}", wait_for(folder / "never"))
            await proxy.falls_silent(for_sec=2)
            before = len(proxy.requests)
            await asyncio.sleep(seconds)
            return {"watched": await gateway.watched(), "seconds": seconds, "requests": len(proxy.requests) - before}
