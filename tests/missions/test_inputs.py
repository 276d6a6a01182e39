"""Children, work items and recommendations take the same inputs as a delegated turn."""

import base64

import pytest

from evex.demo.script import mcp, script
from tests.agents.test_inputs import PICTURE
from tests.rigs.bridge import eventually
from tests.rigs.clis import reading
from tests.rigs.repos import make_repository, write

pytestmark = pytest.mark.real


@pytest.fixture
def shop(bridge, clis):
    bridge.configure(agents=clis.agents, defaults={"cwd": str(bridge.project / "shop")})
    write(bridge.project, {"docs/a": "text of the docs", "other/a": ""})
    (bridge.project / "a.png").write_bytes(base64.b64decode(PICTURE))
    return make_repository(bridge.project / "shop")


@pytest.mark.parametrize("way", ["create_child", "create_workboard", "collect_recommendations"])
def test_each_way_to_start_a_turn_takes_them(bridge, clis, shop, way):
    host, task = bridge.host(cwd=shop).initialize(), script(*reading("codex", bridge.project / "docs/a"))
    inputs = {"add_dirs": ["../docs"], "images": ["../a.png"], "reasoning_effort": "high"}

    def start(**more):
        if way == "create_child":
            return host.call(way, task_key="a", role="qa", agent="codex", mission={"immediate_task": task}, **more)
        if way == "collect_recommendations":
            return host.call(way, objective=task, targets=[{"agent": "codex"}, {"agent": "claude"}], **more)
        item = {"key": "a", "title": "a", "instructions": task, "agent": "codex", **more}
        board = host.call(way, title="a", objective="a", items=[item])
        return (
            board if "error" in board else host.call("run_workboard", workboard_id=board["workboard_id"], item_key="a")
        )

    assert start(add_dirs=["~"])["error"]["code"] == "PATH_DENIED"
    assert "error" not in start(**inputs)
    eventually(lambda: "text of the docs" in clis.seen)
    assert all(words in clis.seen for words in ('"effort": "high"', "data:image/png"))


def test_a_deputy_passes_on_only_what_it_was_given(bridge, clis, shop):
    host = bridge.host(cwd=shop).initialize()
    child = {"role": "qa", "mission": {"immediate_task": "Look."}}
    steps = [
        mcp("create_child", task_key=name, add_dirs=[str(bridge.project / name)], **child) for name in ("other", "docs")
    ]
    mission = {"immediate_task": script(*steps)}
    host.call(
        "create_child",
        task_key="lead",
        role="deputy",
        agent="codex",
        mission=mission,
        add_dirs=[str(bridge.project / "docs")],
    )

    eventually(lambda: host.call("wait")["messages"])
    assert "INPUTS_DENIED" in clis.seen
    assert len(list(bridge.home.glob(".local/share/evex/delivery/child-*"))) == 2


def test_a_host_outside_the_roots_must_name_where_work_is_written(bridge, shop):
    host = bridge.host(cwd="/").initialize()
    mission = {"immediate_task": "Edit.", "allowed_mutations": ["a"]}
    item = {"key": "a", "title": "a", "instructions": "Edit.", "sandbox": "workspace-write"}
    board = {"title": "a", "objective": "a", "items": [item]}

    assert host.call("create_child", task_key="a", role="writer", mission=mission)["error"]["code"] == "CWD_REQUIRED"
    assert host.call("create_workboard", **board)["error"]["code"] == "CWD_REQUIRED"
    assert "error" not in host.call("create_workboard", **board, cwd=str(shop))
    reading_board = host.call("create_workboard", **board | {"items": [item | {"key": "r", "sandbox": "read-only"}]})
    later = host.call("update_workboard", workboard_id=reading_board["workboard_id"], action="add_items", items=[item])
    assert later["error"]["code"] == "CWD_REQUIRED"
