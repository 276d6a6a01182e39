import pytest

from evex.core.host import Host
from evex.missions import service as missions
from evex.service import Service
from evex.settings import Settings
from evex.tools.caller import Call
from tests.rigs import until
from tests.rigs.local import Echo
from tests.rigs.repos import make_repository, write

pytestmark = [pytest.mark.anyio, pytest.mark.slow]


async def test_a_call_does_not_wait_out_a_long_setup_and_its_failure_still_reaches_the_main(tmp_path, monkeypatch):
    monkeypatch.setattr(missions, "MAIN_PATIENCE_SEC", 0.2)
    project, agent, signals = make_repository(tmp_path / "project"), Echo(), tmp_path / "signals"
    signals.mkdir()
    setup = [["sh", "-c", f"until [ -e {signals}/go ]; do sleep 0.05; done; echo no-such-package; false"]]
    places = {"allowedRoots": [project], "stateDir": tmp_path / "state", "workspace": {"root": tmp_path / "work"}}
    settings = Settings.model_validate(places | {"projects": {str(project): {"setup": setup, "readable": [signals]}}})
    service, call = Service(settings, backends={"codex": agent}), Call(caller=Host(cwd=project / "src"))
    request = {"task_key": "job", "role": "qa", "agent": "codex", "mission": {"immediate_task": "Look."}}

    async with service.running():
        assert (await service.tools.call("create_child", request, call))["status"] == "queued"
        assert not agent.jobs
        write(signals, {"go": ""})
        await until(lambda: agent.jobs)
        [wake] = (await service.tools.call("wait", {}, call))["messages"]

    assert "no-such-package" in agent.jobs[0].prompt
    assert wake["evidence"]["failed_setup"]["output"] == "no-such-package\n"
