"""Children of every kind at work at once, with a marker in every secret.

The rigs search each tool result, log, metric and page. This adds what only a run that stands still can show.
"""

import json
import re
from contextlib import suppress

import psutil
import pytest

from evex.core.capabilities import Capabilities
from evex.core.roles import HOOK_ACTION
from evex.demo.script import mcp, script, shell, wait_for
from tests.rigs import until
from tests.rigs.clis import AGENTS, DUMMY_KEY
from tests.rigs.gateway import SECRET, Gateway
from tests.rigs.leaks import CAPABILITY, MARKER, assert_no_secret, secrets_in

pytestmark = [pytest.mark.anyio, pytest.mark.real]


def descendants(parent):
    return set(psutil.Process(parent.pid).children(recursive=True))


def shown_by(parent, but=frozenset()):
    """The command line and the environment of each descendant."""
    for process in descendants(parent) - but:
        with suppress(psutil.Error):
            yield " ".join(process.cmdline()), " ".join(process.environ().values())


def but_hook_tokens(secrets):
    """A Child's hook command holds one, which can only say that its turn is ending."""
    capabilities = (secret for secret in secrets if re.fullmatch(CAPABILITY, secret))
    return secrets - {token for token in capabilities if Capabilities([SECRET]).unsign(token).actions == {HOOK_ACTION}}


async def test_no_secret_reaches_a_command_line_a_model_or_another_party(
    openhands, gateway_with_every_secret, tmp_path
):
    gateway, asked_before = gateway_with_every_secret, len(openhands.model.requests)
    # Other tests leave ACP Mains on this server. EVEX did not start those, and they do inherit the server's keys.
    of_other_tests = descendants(openhands._process)
    main = await gateway.main()
    go = tmp_path / "go"
    steps = wait_for(go), shell("env"), mcp("send_to_parent", message_key="k", summary="done")
    for agent in AGENTS:
        await main.create(agent, *steps, agent=agent)
    await main.create("qa", wait_for(go), shell("false"), role="qa", capabilities=["runtime_environment"])

    def asked():
        return openhands.model.requests[asked_before:]

    await until(lambda: len({one.path for one in asked() if script(*steps) in json.dumps(one.body)}) >= len(AGENTS))
    holders = set()
    for argv, environment in shown_by(gateway.process):
        assert_no_secret(argv, "a command line")
        if found := secrets_in(environment):
            [token] = [secret for secret in found if secret.startswith("evx1_")]
            holders.add(agent := Capabilities([SECRET]).unsign(token).task_key)
            assert found <= {token, f"{MARKER}-{agent}"}
    assert holders == set(AGENTS)
    for argv, environment in shown_by(openhands._process, but=of_other_tests):
        assert but_hook_tokens(secrets_in(argv)) == set()
        assert {one for one in secrets_in(environment) if not one.startswith("evx1_")} <= {DUMMY_KEY}

    go.touch()
    messages = await main.receives(4)
    assert sorted(message["kind"] for message in messages) == ["RECOVERY_WAKE", *["RESULT"] * 3]
    assert_no_secret(json.dumps(messages), "the Main's conversation")
    prompts = json.dumps([request.body for request in asked()])
    assert "HOME=" in prompts
    assert_no_secret(prompts, "a prompt")
    child = main.child_id("qa")
    record = json.dumps([await openhands.conversation(child), await openhands.events(child)])
    assert but_hook_tokens(secrets_in(record)) <= {DUMMY_KEY}
    files = "".join(file.read_text(errors="replace") for file in gateway.workspace.rglob("*") if file.is_file())
    assert but_hook_tokens(secrets_in(files)) == set()


@pytest.fixture
def gateway_with_every_secret(openhands, tmp_path):
    (tmp_path / "root").mkdir()
    config = openhands.clis.config(tmp_path / "root", stateDir=str(tmp_path / "state"))
    keys = {f"KEY_OF_{agent.upper()}": f"{MARKER}-{agent}" for agent in AGENTS}
    for agent, variable in zip(AGENTS, keys, strict=True):
        config["agents"][agent]["provider"] |= {"apiKeyFile": None, "apiKeyEnv": variable}
    runtime = {"url": f"{openhands.model.url}/runtime", "headers": {"Authorization": f"Bearer {MARKER}-runtime"}}
    config["openhands"] = {
        "agent": openhands.native_agent(),
        "localChildren": "workspace-write",
        "runtimeEnvironment": runtime,
    }
    gateway = Gateway(tmp_path / "gateway", openhands, config)
    gateway.env |= keys
    with gateway:
        yield gateway
