import pytest

from tests.faults.run import fault_run

pytestmark = [pytest.mark.anyio, pytest.mark.real, pytest.mark.timeout(600)]


async def test_nothing_is_lost_or_repeated_under_faults(tmp_path):
    result = await fault_run(tmp_path, turns=24, replicas=2, seed=1)
    assert (result["turns"], result["lost"], result["repeated"], result["run_twice"]) == (24, [], [], [])
    assert {"kill gateway", "restart OpenHands", "drop connections", "repeat hooks"} <= result["faults"].keys()
