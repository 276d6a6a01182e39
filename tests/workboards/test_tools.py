import io

import pytest
from rich.console import Console

from evex.cli.boards import board_table
from evex.core.errors import EvexError
from evex.core.sizes import json_bytes
from tests.rigs.boards import Boards, item

pytestmark = pytest.mark.anyio


@pytest.mark.parametrize(
    ("items", "more", "message"),
    [
        ([item("a"), item("A")], {}, "Two items have the key"),
        ([item("a", depends_on=["x"])], {}, "which is not an item"),
        ([item("a", depends_on=["b"]), item("b", depends_on=["a"])], {}, "cycle: a -> b -> a"),
        ([item("../a")], {}, "items.0.key"),
        ([item("a", dependsOn=[])], {}, "nearest valid name is 'depends_on'"),
        ([item("a", sandbox="full-access")], {}, "items.0.sandbox"),
        ([item("a", checks=["test"])], {}, "for writing items"),
        ([item("a", requirements={"network": "none"})], {}, "no agent could run this"),
        ([item("a", requirements={"capabilities": ["remote"]})], {}, "no agent on a board has 'remote'"),
        ([item("a", agent="gpt")], {}, "AGENT_UNKNOWN"),
        ([item("a")], {"checks": ["rm -rf"]}, "UNKNOWN_CHECK"),
        ([item("a")], {"cwd": "/etc"}, "CWD_DENIED"),
        ([item(f"i{n}", instructions="x" * 100_000) for n in range(50)], {}, "WORKBOARD_TOO_LARGE"),
    ],
)
async def test_an_unsound_plan_is_refused(rig, items, more, message):
    with pytest.raises(EvexError, match=message):
        await rig.create(*items, **more)
    assert (await rig.call("get_workboard"))["workboards"] == []


async def test_a_repeated_create_makes_one_board_and_a_slip_cancels_nothing(rig):
    assert await rig.create(item("a"), idempotency_key="k") == await rig.create(item("a"), idempotency_key="k")
    with pytest.raises(EvexError, match="IDEMPOTENCY_KEY_REUSED"):
        await rig.create(item("b"), idempotency_key="k")
    with pytest.raises(EvexError, match="cancel takes no item_key"):
        await rig.update("cancel", item_key="a")


async def test_references_reach_the_prompt_unopened(rig):
    (rig.project / "data.csv").write_text("CONTENT")
    reference = {"id": "d", "kind": "dataset", "data_class": "public", "accessibility": "local", "path": "data.csv"}
    await rig.create(item("a", artifacts=[reference]))
    await rig.run()

    assert all('"path":"data.csv"' in turn.job.prompt and "CONTENT" not in turn.job.prompt for turn in rig.turns)


@pytest.mark.parametrize(
    ("damage", "code"),
    [
        ("schema_version = 99", "WORKBOARD_UNSUPPORTED_VERSION"),
        ("document = substr(document, 1, 50)", "WORKBOARD_CORRUPT"),
        ("document = json_set(document, '$.items[0].status', 'accepted')", "WORKBOARD_CORRUPT"),
    ],
)
async def test_a_damaged_or_newer_board_is_refused_and_left_as_it_is(tmp_path, damage, code):
    def document():
        return rig.local.database.read(lambda db: db.execute("SELECT document FROM workboards").fetchone()[0])

    rig = Boards(tmp_path)
    async with rig.running():
        await rig.create(item("a"))
        await rig.local.database.write(lambda db: db.execute(f"UPDATE workboards SET working = 1, {damage}"))
        before = await document()

    async with rig.running():
        assert [news["error"]["code"] for news in await rig.news()] == [code]
        for call in (rig.get(), rig.run(), rig.update("cancel")):
            with pytest.raises(EvexError, match=code):
                await call
        assert await document() == before


@pytest.mark.slow
async def test_the_largest_board_fits_a_reply_and_its_brief_comes_in_pages(rig):
    rig.act = lambda turn: f"{'한' * 5000} end of {turn.key}" if turn.step == "run" else None
    keys = [f"{n:k>64}" for n in range(64)]
    gated = [item(key, title="한" * 500, approval={"required": True, "reason": "한" * 2000}) for key in keys[4:]]
    await rig.create(*map(item, keys[:4]), *gated)
    while (await rig.run())["activity"] == "working":
        pass

    brief, offset = "", 0
    while offset is not None:
        page = await rig.get(offset=offset)
        assert json_bytes(page) < 40_000
        brief, offset = brief + page["integrator_brief"], page["next_offset"]
    assert all(f"end of {key}" in brief for key in keys[:4])


async def test_the_tools_are_small(rig):
    table = rig.service.operations
    sizes = [
        json_bytes({"name": tool.name, "description": tool.description, "inputSchema": table.schema_of(tool)})
        for tool in rig.planning.tools
    ]
    assert sum(sizes[:4]) <= 3800
    assert sizes[4] <= 700


async def test_the_table_shows_each_item_as_plain_text(rig):
    gated = item("b", title="[red]x\x1b[2J", approval={"required": True}, depends_on=["a"])
    await rig.create(item("a"), gated, item("c", depends_on=["b"]))
    console = Console(file=io.StringIO(), width=120)

    console.print(board_table(await rig.run()))
    assert "needs a decision" in str((await rig.call("get_creator_status"))["next_safe_actions"])

    assert [" ".join(line.split()) for line in console.file.getvalue().splitlines()] == [
        f"Plan (needs decision) {rig.id}",
        "Item Title Status Agent Reviewer Attempts Note",
        "a a accepted codex claude 1/2",
        "b [red]x [2J ready 0/2 needs approval",
        "c c ready 0/2 after b",
        "b: It needs approval.",
    ]
