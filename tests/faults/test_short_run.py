import pytest

from tests.faults.audit import FAULTS
from tests.faults.local_run import local_fault_run
from tests.faults.run import fault_run

pytestmark = [pytest.mark.anyio, pytest.mark.real, pytest.mark.timeout(600)]


def faults_in(result):
    return {fault: result[fault] for fault in FAULTS if result[fault]}


async def test_nothing_is_lost_or_repeated_under_faults(tmp_path):
    result = await fault_run(tmp_path, turns=20, replicas=2, seed=1)
    assert (result["turns"], result["cancels"], result["deputies"], faults_in(result)) == (20, 2, 1, {})
    assert {"kill gateway", "restart OpenHands", "drop connections", "repeat hooks"} <= result["faults"].keys()


async def test_a_local_host_misses_nothing_when_it_and_the_daemon_are_killed(tmp_path):
    result = await local_fault_run(tmp_path, turns=12, seed=1)
    assert (result["turns"], result["cancels"], result["deputies"], faults_in(result)) == (12, 1, 1, {})
    assert result["faults"].keys() == {"kill host", "kill host and shim", "kill daemon"}
