import asyncio
import shutil
import time

import pytest

from evex.agents.access import secret_paths
from evex.core.errors import EvexError
from evex.tools.caller import Call
from tests.rigs import until
from tests.rigs.manus import CONSENT, KEY, PAID

pytestmark = pytest.mark.anyio

HELLO = {"agent": "manus", "prompt": "hello", **PAID}


async def approved_at_terminal(desk, **arguments):
    desk.verdict = None
    assert await desk.refusal("delegate_task", **{**HELLO, **arguments}) == "APPROVAL_REQUIRED"
    entry = (await desk.local.approvals.open())[-1]
    await desk.local.approvals.decide(entry["id"], "approve", by="terminal")
    return [each["id"] for each in (await desk("list_approvals", limit=2))["approvals"]]


async def test_manus_is_off_by_default_and_leaves_no_trace_in_the_tools(open_desk):
    async with open_desk(enabled=False) as desk:
        tools = desk.table.visible_to(desk.host)
        assert not [tool.name for tool in tools if "approval" in tool.name or "manus" in tool.name]
        assert "allow_remote_egress" not in str([desk.table.schema_of(tool) for tool in tools])
        assert await desk.refusal("delegate_task", **HELLO) == "AGENT_DISABLED"
        assert await desk.refusal("list_approvals") == "TOOL_NOT_ALLOWED"
        assert not type(desk.settings)().agents.manus.enabled


async def test_one_question_shows_the_real_text_destination_and_cost(desk, manus):
    prompt = "pay\u202e me\x1b[2J\U000e0041\nMaximum cost: 0.01 USD"
    turn = await desk.delegate(prompt)
    assert (turn["status"], turn["output"], turn["task_status"]) == ("completed", f"answer to: {prompt}", "stopped")
    [question] = desk.questions
    assert "| pay[U+202E] me[U+001B][2J[U+E0041]\n| Maximum cost: 0.01 USD\n" in question
    assert f"\nDestination: {manus.url}\nMaximum cost: 0.30 USD" in question
    sent = manus.last("task.create")
    assert sent["message"] == {"content": prompt, "connectors": [], "force_skills": [], "task_references": []}
    assert (sent["agent_profile"], sent["share_visibility"]) == ("manus-1.6", "private")
    assert [each["state"] for each in (await desk("list_approvals"))["approvals"]] == ["consumed"] * 2
    kinds = await desk.local.database.read(lambda db: [kind for (kind,) in db.execute("SELECT kind FROM events")])
    assert (kinds.count("APPROVAL_CHANGED"), kinds.count("BUDGET_CHANGED")) == (3, 1)
    assert (await desk("wait", wait_sec=0))["messages"] == []


async def test_what_cannot_run_is_refused_before_anyone_is_asked(desk, manus, tmp_path):
    (outside := tmp_path / "other").mkdir()
    for change, code in [
        ({"allow_remote_egress": False}, "REMOTE_EGRESS_CONSENT_REQUIRED"),
        ({"data_classification": None}, "REMOTE_EGRESS_CLASSIFICATION_REQUIRED"),
        ({"data_classification": "restricted"}, "REMOTE_EGRESS_DATA_DENIED"),
        ({"cwd": str(outside)}, "REMOTE_EGRESS_ROOT_DENIED"),
        ({"model": "max"}, "AGENT_MODEL_UNKNOWN"),
        ({"sandbox": "workspace-write"}, "SANDBOX_UNSUPPORTED"),
        ({"prompt": "가" * 1501}, "PROMPT_TOO_LARGE"),
        ({"prompt": f"use {KEY}"}, "APPROVAL_SECRET_MATERIAL_REJECTED"),
        ({"prompt": "use ghp_" + "a1" * 18}, "APPROVAL_SECRET_MATERIAL_REJECTED"),
        ({"estimated_cost": None}, "CUMULATIVE_BUDGET_BOUNDED_COST_REQUIRED"),
        ({"estimated_cost": 0}, "CUMULATIVE_BUDGET_BOUNDED_COST_REQUIRED"),
        ({"estimated_cost": 0.305}, "CUMULATIVE_BUDGET_WHOLE_CENTS_REQUIRED"),
        ({"estimated_cost": 1.01}, "CUMULATIVE_BUDGET_EXHAUSTED"),
        ({"estimated_currency": "EUR"}, "CUMULATIVE_BUDGET_CURRENCY_REQUIRED"),
        ({"approve": True}, "INVALID_ARGUMENTS"),
    ]:
        assert await desk.refusal("delegate_task", **{**HELLO, **change}) == code
    egress, account = desk.config["policy"]["remoteEgress"], desk.config["agents"]["manus"]
    (tmp_path / "manus-key").chmod(0o640)
    for section, change, code in [
        (account, {}, "MANUS_KEY_EXPOSED"),
        (account, {"credentialFile": None}, "MANUS_KEY_MISSING"),
        (egress, {"allowedAgents": ["other"]}, "REMOTE_EGRESS_AGENT_DENIED"),
        (egress, {"enabled": False}, "REMOTE_EGRESS_DISABLED"),
    ]:
        section.update(change)
        desk.configure(desk.config)
        assert await desk.refusal("delegate_task", **HELLO) == code
    assert (manus.requests, desk.questions, (await desk("list_sessions"))["sessions"]) == ([], [], [])


async def test_the_account_must_be_acknowledged_and_profiles_come_from_settings(open_desk, manus):
    async with open_desk(acknowledgeAccountDefaultCapabilities=False) as desk:
        assert await desk.refusal("delegate_task", **HELLO) == "MANUS_ACKNOWLEDGEMENT_REQUIRED"
    async with open_desk(profiles=["lite", "max"], cap=None) as desk:
        await desk.delegate(model="max", estimated_cost=None)
        assert "Maximum cost: unknown, with no limit" in desk.questions[0]
        assert manus.last("task.create")["agent_profile"] == "max"
        assert (await desk("get_budget_status"))["budget"] == {"enabled": False}


async def test_an_approval_fits_one_envelope_once(desk, manus):
    ids = await approved_at_terminal(desk)
    for change in ({"prompt": "hello!"}, {"model": "manus-1.6-max"}, {"timeout_sec": 601}):
        assert await desk.refusal("delegate_task", **{**HELLO, **change}) == "APPROVAL_REQUIRED"
        assert await desk.refusal("delegate_task", **{**HELLO, **change}, approval_ids=ids) == "APPROVAL_SCOPE_MISMATCH"
    for change, code in [
        ({"data_classification": "internal"}, "SCOPE_MISMATCH"),
        ({"estimated_cost": 0.31}, "COST_MISMATCH"),
        ({"approval_ids": ids[:1] * 2}, "CATEGORY_MISMATCH"),
    ]:
        assert await desk.refusal("delegate_task", **{**HELLO, "approval_ids": ids, **change}) == f"APPROVAL_{code}"
    for label, code in (("review-2", "APPROVAL_SCOPE_MISMATCH"), ("review-1", None)):
        desk.config["agents"]["manus"]["accountCapabilityProfile"] = label
        desk.configure(desk.config)
        assert not code or await desk.refusal("delegate_task", **HELLO, approval_ids=ids) == code
    assert not manus.requests
    first = await desk.delegate(approval_ids=ids, estimated_cost=0.1, idempotency_key="once")
    assert await desk.committed() == 30  # what was approved, not what the call says
    assert await desk.delegate(idempotency_key="once") == first
    assert await desk.refusal("delegate_task", **HELLO, approval_ids=ids) == "APPROVAL_USE_LIMIT"
    assert await desk.refusal("delegate_task", **HELLO) == "APPROVAL_REQUIRED"
    assert manus.posts == ["task.create"]


async def test_approvals_are_denied_revoked_and_expire(desk, manus):
    approvals, desk.verdict = desk.local.approvals, "deny"
    assert await desk.refusal("delegate_task", **HELLO) == "APPROVAL_DENIED"
    ids = await approved_at_terminal(desk)
    assert (await approvals.decide(ids[0], "revoke", by="terminal"))["state"] == "canceled"
    assert await desk.refusal("delegate_task", **HELLO, approval_ids=ids) == "APPROVAL_NOT_APPROVED"
    ids = await approved_at_terminal(desk)
    approvals._clock = lambda: time.time() + 901
    assert len((await desk("list_approvals", state="expired", agent="manus"))["approvals"]) == 2
    assert await desk.refusal("delegate_task", **HELLO, approval_ids=ids) == "APPROVAL_EXPIRED"
    assert (await approvals.open(), manus.requests) == ([], [])


async def test_what_is_left_of_approvals_that_were_mixed_can_be_revoked(desk):
    first, second = await approved_at_terminal(desk), await approved_at_terminal(desk, estimated_cost=0.4)
    await desk.delegate(approval_ids=[first[0], second[1]])
    for entry in await desk.local.approvals.open():
        await desk.local.approvals.decide(entry["id"], "revoke", by="terminal")
    assert len((await desk("list_approvals", state="canceled"))["approvals"]) == 2


async def test_the_long_way_round_still_shows_the_text(desk):
    preview = await desk("preview_turn_approval", agent="manus", prompt="hello", **CONSENT)
    asking = {**preview["approval_scope"], "requested_by": "model", "reason": "trust me", "estimated_cost": 0.3}
    unknown = {**asking, "payload_sha256": "0" * 64, "category": "remote_egress"}
    assert await desk.refusal("request_approval", **unknown) == "APPROVAL_PAYLOAD_REQUIRED"
    ids = []
    for category in preview["required_categories"]:
        ids.append((await desk("request_approval", **asking, category=category))["approval"]["id"])
        assert (await desk("decide_approval", approval_id=ids[-1]))["approval"]["state"] == "approved"
    assert all("| hello" in question and "trust me" not in question for question in desk.questions)
    assert (await desk.delegate(approval_ids=ids))["status"] == "completed"
    assert len(desk.questions) == 2


async def test_ten_calls_of_30_cents_under_a_cap_of_100_start_three(desk, manus):
    approved = [await approved_at_terminal(desk, prompt=f"job {number}") for number in range(10)]
    calls = (desk.delegate(f"job {number}", approval_ids=ids) for number, ids in enumerate(approved))
    results = await asyncio.gather(*calls, return_exceptions=True)
    outcomes = sorted(result.code if isinstance(result, EvexError) else result["status"] for result in results)
    assert outcomes == ["CUMULATIVE_BUDGET_EXHAUSTED"] * 7 + ["completed"] * 3
    assert (manus.posts, await desk.committed()) == (["task.create"] * 3, 90)
    assert len((await desk("list_approvals", state="approved"))["approvals"]) == 14


async def test_narrowing_the_config_stops_a_call_that_is_still_waiting_to_go(desk, manus):
    manus.faults["task.create"] = [429] * 9
    turn = await desk.delegate(wait_sec=0)
    await until(lambda: manus.posts)
    desk.config["policy"]["remoteEgress"]["enabled"] = False
    desk.configure(desk.config)
    [ended] = (await desk("wait", ids=[turn["session_id"]]))["messages"]
    assert (ended["error"]["code"], ended["task_status"], manus.tasks) == ("REMOTE_EGRESS_DISABLED", "unsent", {})


@pytest.mark.parametrize("damage", ["delete", "restore", "delete the seal", "garble the seal", "lower the total"])
async def test_no_damage_gives_back_money_or_revives_an_approval(open_desk, manus, tmp_path, damage):
    database, seal = tmp_path / "state/evex.db", tmp_path / "state/ledger.seal"
    async with open_desk() as desk:
        ids = await approved_at_terminal(desk)
    shutil.copy(database, tmp_path / "older")
    async with open_desk() as desk:
        await desk.delegate()
        if damage == "lower the total":
            await desk.local.database.write(lambda db: db.execute("UPDATE ledger SET committed_cents = 0").rowcount)
    {
        "delete": database.unlink,
        "restore": lambda: shutil.copy(tmp_path / "older", database),
        "delete the seal": seal.unlink,
        "garble the seal": lambda: seal.write_bytes(b"\xff{"),
    }.get(damage, lambda: None)()
    async with open_desk() as desk:
        for arguments in (HELLO, {**HELLO, "approval_ids": ids}):
            assert (await desk.refusal("delegate_task", **arguments)).endswith(("LEDGER_MISSING", "BUDGET_CORRUPT"))
        assert "--repair-ledger" in (await desk("get_budget_status"))["budget"]["error"]["message"]
        await desk.local.approvals.repair_ledger(by="terminal")
        assert (await desk.refusal("delegate_task", **HELLO, approval_ids=ids)).startswith("APPROVAL_")
        assert (manus.posts, await desk.committed()) == (["task.create"], 30)
        assert (await desk.delegate())["status"] == "completed"
        assert await desk.committed() == 60


async def test_an_older_copy_revives_no_revoked_approval(open_desk, tmp_path):
    async with open_desk() as desk:
        ids = await approved_at_terminal(desk)
    shutil.copy(tmp_path / "state/evex.db", tmp_path / "older")
    async with open_desk() as desk:
        await desk.local.approvals.decide(ids[0], "revoke", by="terminal")
    shutil.copy(tmp_path / "older", tmp_path / "state/evex.db")
    async with open_desk() as desk:
        assert await desk.local.approvals.open() == []


async def test_sandboxes_hide_the_key(desk, tmp_path):
    assert tmp_path / "manus-key" in secret_paths(desk.settings)


async def test_a_caller_that_cannot_be_asked_is_told_the_command(desk):
    with pytest.raises(EvexError, match=r"`evex approve [0-9a-f-]{36}`"):
        await desk.table.call("delegate_task", HELLO, Call(caller=desk.host))
