from uuid import uuid4

import pytest
from hypothesis import given
from hypothesis import strategies as st

from evex import main_capability_token
from evex.core.capabilities import MAX_TOKEN_CHARS, Capabilities, Capability, signer
from evex.core.errors import EvexError
from evex.core.roles import CHILD_ACTIONS, HOOK_ACTION, MAIN_ACTIONS

OLD, NEW = "o" * 32, "n" * 32
ids = st.uuids().map(str)
capabilities = st.builds(
    Capability,
    main_id=ids,
    root_id=ids,
    child_id=st.none() | ids,
    task_key=st.none() | st.text(st.characters(codec="utf-8", min_codepoint=32), max_size=128),
    role=st.sampled_from([None, "writer", "deputy"]),
    actions=st.frozensets(st.sampled_from(sorted({*MAIN_ACTIONS, *CHILD_ACTIONS, HOOK_ACTION}))),
    issued_at=st.floats(0, 2**33),
    expires_at=st.floats(0, 2**33),
)


@given(capabilities)
def test_a_token_gives_back_its_capability(capability):
    token = Capabilities([NEW]).sign(capability)
    assert token.startswith("evx1_")
    assert len(token) <= MAX_TOKEN_CHARS
    assert Capabilities([NEW]).unsign(token) == capability


@given(capabilities, st.data())
def test_any_change_to_a_token_is_refused(capability, data):
    token = Capabilities([NEW]).sign(capability)
    place = data.draw(st.integers(0, len(token)) | st.integers(len(token) - 2, len(token)))
    changed = token[:place] + data.draw(st.text(max_size=4)) + token[place + data.draw(st.integers(0, 2)) :]
    if changed != token:
        with pytest.raises(EvexError, match="CAPABILITY_INVALID"):
            Capabilities([NEW]).unsign(changed)


def test_a_token_has_one_spelling():
    token = main_capability_token(NEW, uuid4())
    spellings = {token[:-1] + last for last in "ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz0123456789-_"}
    for spelling in (spellings - {token}) | {token + "=", token + "!!!!"}:
        with pytest.raises(EvexError, match="CAPABILITY_INVALID"):
            Capabilities([NEW]).unsign(spelling)


@given(st.text() | st.text().map("evx1_{}".format) | st.from_regex(r"evx1_[\w-]*\.[\w=-]*", fullmatch=True))
def test_noise_is_refused(text):
    with pytest.raises(EvexError, match="CAPABILITY_INVALID"):
        Capabilities([NEW]).unsign(text)


def test_an_old_key_verifies_until_it_is_dropped():
    main_id = uuid4()
    token = main_capability_token(OLD, main_id)
    assert Capabilities([OLD, NEW]).unsign(token).main_id == str(main_id)
    with pytest.raises(EvexError, match="CAPABILITY_INVALID"):
        Capabilities([NEW]).unsign(token)


def test_a_signature_for_another_purpose_is_worthless():
    payload = main_capability_token(NEW, uuid4()).removeprefix("evx1_").partition(".")[0]
    with pytest.raises(EvexError, match="CAPABILITY_INVALID"):
        Capabilities([NEW]).unsign("evx1_" + signer([NEW], "control").sign(payload).decode())


@pytest.mark.parametrize(
    ("code", "secret", "main_id", "options"),
    [
        ("SECRET_TOO_SHORT", "short", uuid4(), {}),
        ("INVALID_MAIN_ID", NEW, "../main", {}),
        ("INVALID_TTL", NEW, uuid4(), {"ttl_sec": 86_401}),
        ("INVALID_ACTIONS", NEW, uuid4(), {"actions": ["send_to_parent"]}),
    ],
)
def test_minting_refuses(code, secret, main_id, options):
    with pytest.raises(EvexError, match=code):
        main_capability_token(secret, main_id, **options)
