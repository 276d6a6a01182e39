import pytest

from tests.rigs.gateway import Gateway
from tests.rigs.missions import World
from tests.rigs.proxy import Proxy


@pytest.fixture(scope="session")
def proxy(openhands):
    with Proxy(openhands.url) as relay:
        yield relay


@pytest.fixture(scope="session")
def gateway(openhands, proxy, tmp_path_factory):
    """Its OpenHands Children are native agents, and its Mains may have local Children too."""
    config = {
        **openhands.clis.config(tmp_path_factory.mktemp("root")),
        "openhands": {"agent": openhands.native_agent(), "localChildren": "workspace-write"},
        "checks": {"has-feature": ["cat", "feature.txt"], "fails": ["sh", "-c", "echo broken; exit 3"]},
    }
    with Gateway(tmp_path_factory.mktemp("gateway"), openhands, config, openhands_url=proxy.url) as running:
        yield running


@pytest.fixture(scope="session")
def acp_gateway(openhands, gateway, tmp_path_factory):
    config = {"openhands": {"agent": openhands.acp_agent()}, "checks": gateway.config["checks"]}
    with Gateway(tmp_path_factory.mktemp("acp"), openhands, config) as running:
        yield running


@pytest.fixture
async def world(tmp_path):
    async with World(tmp_path) as running:
        yield running
