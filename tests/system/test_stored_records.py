"""Each `.json` in `stored/` holds the tokens, `control/` files and tags that a release wrote.

`python -m tests.system.test_stored_records` writes the one for the current version. Run it just before a release.
"""

import asyncio
import json
import tempfile
import time
from importlib.metadata import version
from pathlib import Path
from unittest.mock import patch

import pytest

from evex.core.capabilities import Capabilities, signer
from evex.core.errors import EvexError
from evex.core.missions import Child
from evex.core.worktrees import Worktree
from evex.missions.queue import MessageQueue, PendingMessage
from evex.missions.signed_files import SignedFiles
from evex.missions.store import ChildStore
from evex.missions.tokens import Tokens
from evex.openhands.tags import child_in, tags_of
from evex.settings import Settings

pytestmark = pytest.mark.anyio

STORED = Path(__file__).with_name("stored")
SECRET, NOW, DAY = "a secret that signs nothing but these samples", 1_800_000_000.0, 86400
MAIN, REVOKED = "00000000-0000-4000-8000-00000000000a", "00000000-0000-4000-8000-00000000000b"
MAINS_TOOLS = {"create_child", "cancel_mission", "resume_mission", "list_children"}
CHILDS_TOOLS = {"send_to_parent", "request_user_decision", "publish_navigation_links"}


def child(number, role):
    return Child(
        id=f"00000000-0000-4000-8000-00000000000{number}",
        main_id=MAIN,
        root_id=MAIN,
        task_key=f"Grüße {role}",
        role=role,
        agent="openhands",
        provider="openhands",
        inbox="openhands",
        request_digest="d" * 32,
        created_at=NOW,
        worktree=Worktree(path="/w/delivery/x", mirror="/w/m.git", repository="a/b", branch="b", base_sha="0" * 40),
        model="big",
        reasoning_effort="high",
        allowed_paths=("src",),
        checks=("test",),
        ceiling="read-only",
    )


WRITER, DEPUTY, CANCELED = child(1, "writer"), child(2, "deputy"), child(3, "qa")


def opened(folder):
    files = SignedFiles(folder, [SECRET])
    return files, Tokens(Capabilities([SECRET]), files, Settings), ChildStore(files)


async def write_sample(folder):
    files, authority, store = opened(folder)
    tokens = {"main": (await authority.issue(MAIN, 60))[0], "revoked": (await authority.issue(REVOKED, DAY))[0]}
    for one in (WRITER, DEPUTY, CANCELED):
        tokens[one.role], tokens["hook"] = authority.child_tokens(one)
        await store.admit(one)
    tokens["hook"] = authority.child_tokens(WRITER)[1]
    await authority.issue(MAIN, DAY)
    await authority.revoke(REVOKED)
    await authority.cancel(CANCELED)
    store.note_report(WRITER, "fingerprint")
    await MessageQueue(files, "orders").put(
        PendingMessage(child=CANCELED, message=CANCELED.message("MISSION", "mission"))
    )
    outbox, result = (
        MessageQueue(files, "outbox"),
        PendingMessage(child=WRITER, message=WRITER.message("RESULT", "k", summary="Hi")),
    )
    await outbox.put(result)
    await outbox.mark_tried(result)
    files = {str(file.relative_to(folder)): file.read_text() for file in sorted(folder.rglob("*")) if file.is_file()}
    sample = {"tokens": tokens, "control": files, "tags": tags_of(WRITER), "message_id": result.message.id}
    (STORED / f"{version('evex-gateway')}.json").write_text(json.dumps(sample, indent=1) + "\n")


@pytest.fixture(params=sorted(STORED.glob("*.json")), ids=lambda file: file.stem)
def sample(request, tmp_path, monkeypatch):
    monkeypatch.setattr(time, "time", lambda: NOW + 3600)
    stored = json.loads(request.param.read_text())
    for name, text in stored["control"].items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    return stored


async def test_a_token_grants_what_it_did(sample, tmp_path):
    _, authority, _ = opened(tmp_path)
    granted = {"main": MAINS_TOOLS, "writer": CHILDS_TOOLS, "deputy": MAINS_TOOLS | CHILDS_TOOLS}
    for holder, actions in (granted | {"hook": {"completion_hook"}}).items():
        assert (await authority.authenticate(sample["tokens"][holder])).actions == actions  # the Main's, as renewed
    for holder, refusal in {"revoked": "CAPABILITY_REVOKED", "qa": "MISSION_CANCELED"}.items():
        with pytest.raises(EvexError, match=refusal):
            await authority.authenticate(sample["tokens"][holder])


async def test_control_files_are_read(sample, tmp_path):
    files, _, store = opened(tmp_path)
    assert sorted(await store.children_of(MAIN), key=lambda one: one.id) == [WRITER, DEPUTY, CANCELED]
    assert (await store.report(WRITER)).checkout_state == "fingerprint"
    [order], [result] = [await MessageQueue(files, name).all_pending() for name in ("orders", "outbox")]
    assert (order.child, order.message.kind, order.tried) == (CANCELED, "MISSION", False)
    assert (result.message.id, result.message.fields, result.tried) == (sample["message_id"], {"summary": "Hi"}, True)


def test_tags_are_read(sample):
    assert child_in({"id": WRITER.id, "tags": sample["tags"]}) == WRITER


async def test_keys_of_a_later_release_are_ignored(tmp_path):
    record = WRITER.model_dump(mode="json") | {"later": 1}
    record["worktree"]["later"] = 2
    (gate := tmp_path / (name := f"admitted/{MAIN}/{WRITER.id}")).parent.mkdir(parents=True)
    gate.write_bytes(signer([SECRET], "control").sign(f"{name}\n{json.dumps(record)}\n"))
    assert await opened(tmp_path)[2].get(MAIN, WRITER.id) == WRITER
    assert child_in({"id": WRITER.id, "tags": {"evex0": json.dumps(record)}}) == WRITER


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch, patch.object(time, "time", lambda: NOW):
        asyncio.run(write_sample(Path(scratch)))
