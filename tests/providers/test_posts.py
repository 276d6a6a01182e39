"""A post whose sender has died is not made again, wherever inside OpenHands it is waiting."""

import asyncio
from contextlib import aclosing

import pytest

from evex.core.messages import Message
from evex.openhands.client import OpenHandsClient
from evex.openhands.posts import Posts
from tests.rigs import until
from tests.rigs.proxy import Proxy

pytestmark = [pytest.mark.anyio, pytest.mark.real]


def hook(command):
    return [{"matcher": "*", "hooks": [{"command": command}]}]


async def test_a_post_that_is_starting_the_agent_is_not_overtaken(openhands, tmp_path):
    # The first hook holds up the agent's start, and the second widens the gap before the message is logged.
    starting = hook(f"touch {tmp_path}/starting; until [ -e {tmp_path}/go ]; do sleep 0.05; done; sleep 0.5")
    hooks = {"session_start": starting, "user_prompt_submit": hook("sleep 2")}
    conversation = await openhands.conversation(await openhands.create(openhands.native_agent(), hook_config=hooks))
    message = Message(kind="RESULT", child_id="child", task_key="task", message_key="once", sent_at="now")
    with Proxy(openhands.url) as proxy:
        proxy.on_request = lambda line: line.startswith("PATCH") and (tmp_path / "go").touch()
        async with aclosing(OpenHandsClient(proxy.url, openhands.api_key)) as client:
            first = asyncio.create_task(Posts(client).post(conversation, message, again=False))
            await until((tmp_path / "starting").exists)
            first.cancel()
            await Posts(client).post(conversation, message, again=True)
    assert len(await openhands.messages(conversation["id"])) == 1
