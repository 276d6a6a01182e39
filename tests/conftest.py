import os
import signal

import pytest
from hypothesis import settings

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=100, database=None)
settings.load_profile("seeded")

# A shell starts a background job with SIGINT ignored, and the programs that tests interrupt would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)

pytest_plugins = [
    "tests.rigs.clis",
    "tests.rigs.openhands",
    "tests.rigs.bridge",
    "tests.rigs.hangs",
    "tests.rigs.projects",
]


@pytest.fixture(scope="session")
def anyio_backend():
    return "asyncio", {"use_uvloop": True}


@pytest.fixture(autouse=True)
def own_environment(monkeypatch, tmp_path_factory):
    """No test sees the settings, logins or home folder of whoever runs it."""
    for name in list(os.environ):
        if name.startswith(("EVEX_", "AGENT_BRIDGE_", "OPENHANDS_", "XDG_", "GIT_CONFIG", "LLM_")):
            monkeypatch.delenv(name)
    monkeypatch.setenv("HOME", str(tmp_path_factory.mktemp("home")))
