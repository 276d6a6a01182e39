"""The official MCP conformance suite against `POST /mcp`, in both protocol eras.

Every scenario is run, and each is named below as one that applies or one that does not, so a new one cannot go unseen.
"""

import asyncio
import json
import os
import re
import socket
from fnmatch import fnmatch
from uuid import uuid4

import pytest
import uvicorn

from evex import main_capability_token
from tests.rigs import PROJECT
from tests.rigs.clis import CLI_BIN
from tests.rigs.gateway import SECRET

pytestmark = [pytest.mark.anyio, pytest.mark.real]

# With how many checks each passes, leaving out those in CHECKS_LEFT_OUT.
APPLYING = {
    "2025-11-25": {"server-initialize": 2, "ping": 2, "tools-list": 3, "dns-rebinding-protection": 2},
    "2026-07-28": {
        "server-stateless": 21,
        "tools-list": 4,
        "http-header-validation": 14,
        "dns-rebinding-protection": 2,
        "caching": 4,
        "server-sse-multiple-streams": 1,
    },
}
# Some of these pass, on the error for a tool that does not exist or with no check at all. None is counted.
NOT_APPLYING = (
    # They need the suite's own fixture tools.
    *("tools-call-*", "elicitation-*", "input-required-result-*", "json-schema-2020-12", "http-custom-header-*"),
    # They need a capability that EVEX does not declare.
    *("resources-*", "sep-2164-resource-not-found", "prompts-*", "completion-complete", "logging-set-level"),
    # They need an MCP session.
    *("server-session-lifecycle", "server-sse-*"),
)
CHECKS_LEFT_OUT = (
    # They call a fixture tool. The last two pass without it.
    *("*-rejects-undeclared-capability", "*-missing-capability-http-400"),
    *("*-no-independent-requests-on-stream", "*-no-log-without-loglevel"),
    # They need prompts, resources or subscriptions.
    *("sep-2549-prompts-*", "sep-2549-resources-*", "*subscription*", "*-honors-notification-filter"),
)


def among(name, patterns):
    return any(fnmatch(name, pattern) for pattern in patterns)


@pytest.fixture
async def url(serve):
    """The suite can send no header of its own, so the capability is added in front of the app."""
    header = b"authorization", f"Bearer {main_capability_token(SECRET, uuid4())}".encode()
    async with serve() as client:

        async def app(scope, receive, send):
            await client.app(scope | {"headers": [*scope["headers"], header]}, receive, send)

        with socket.create_server(("127.0.0.1", 0)) as listener:
            server = uvicorn.Server(uvicorn.Config(app, lifespan="off", log_config=None))
            serving = asyncio.create_task(server.serve([listener]))
            yield f"http://127.0.0.1:{listener.getsockname()[1]}/mcp"
            server.should_exit = True
            await serving


@pytest.mark.parametrize("era", APPLYING)
async def test_the_scenarios_that_apply_pass(url, era, tmp_path):
    suite = await asyncio.create_subprocess_exec(
        *("node", "--import", PROJECT / "tests/rigs/conformance.mjs", CLI_BIN / "conformance", "server"),
        *("--url", url, "--suite", "all", "--spec-version", era, "--output-dir", tmp_path / "results"),
        env={"PATH": os.environ["PATH"]},
        stdout=asyncio.subprocess.DEVNULL,
    )
    await suite.wait()

    passed = {}
    for file in tmp_path.glob("results/*/checks.json"):
        scenario = re.fullmatch(r"server-(.+)-\d{4}-\d\d-\d\dT.+", file.parent.name)[1]
        if scenario in APPLYING[era] or not among(scenario, NOT_APPLYING):
            checks = [check for check in json.loads(file.read_text()) if not among(check["id"], CHECKS_LEFT_OUT)]
            assert [check for check in checks if check["status"] not in ("SUCCESS", "INFO")] == []
            passed[scenario] = sum(check["status"] == "SUCCESS" for check in checks)
    assert passed == APPLYING[era]
