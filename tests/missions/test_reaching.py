"""A Child on OpenHands gets our address only where no proxy would be used for it."""

import subprocess
from pathlib import Path

import httpx
import pytest

from evex.core.ports import Access
from evex.openhands.reaching import our_server

PROXY = "http://127.0.0.1:1"


class Shell:
    """Runs a command as the server would, with these variables."""

    def __init__(self, env):
        self.env = env

    async def request(self, method, path, body):
        done = subprocess.run(["/bin/bash", "-c", body["command"]], env=self.env, capture_output=True, text=True)
        return httpx.Response(200, json={"stdout": done.stdout})


@pytest.mark.anyio
@pytest.mark.parametrize(
    ("env", "is_direct"),
    [
        ({}, True),
        ({"http_proxy": PROXY}, False),
        ({"all_proxy": PROXY}, False),
        ({"http_proxy": PROXY, "no_proxy": "intranet.test, 127.0.0.1"}, True),
        ({"HTTP_PROXY": PROXY, "NO_PROXY": "127.0.0.1", "no_proxy": "intranet.test"}, False),
        ({"HTTP_PROXY": PROXY, "NO_PROXY": "127.0.0.0/8,127.0.0.10"}, False),
    ],
)
async def test_each_spelling_of_a_proxy_is_seen(env, is_direct):
    access = Access(url="http://127.0.0.1:2", token="token", hook_token="hook", gate=Path("gate"))
    assert ("url" in await our_server(Shell(env), access)) == is_direct
