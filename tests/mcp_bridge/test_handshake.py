import pytest
from hypothesis import given
from hypothesis import strategies as st

from mcp_bridge import handshake
from mcp_bridge.errors import EvexError

KEY = b"k" * 32
values = st.none() | st.booleans() | st.integers() | st.lists(st.none()) | st.text(st.characters(), max_size=64)
noise = st.fixed_dictionaries(
    {}, optional={"proof": values, "nonce": values | st.just("\ud800" * 48), "config": values}
)


def opening():
    hello = handshake.check_hello(handshake.hello("/config.json"))
    challenge = handshake.challenge(KEY, hello)
    return hello, challenge, handshake.answer(KEY, hello, challenge)


def test_an_answer_is_good_once_and_only_under_its_key():
    hello, challenge, answer = opening()
    handshake.check_answer(KEY, hello, challenge, answer)
    with pytest.raises(EvexError, match="CLIENT_AUTH_FAILED"):
        handshake.check_answer(KEY, hello, handshake.challenge(KEY, hello), answer)
    with pytest.raises(EvexError, match="CLIENT_AUTH_FAILED"):
        handshake.check_answer(b"another", hello, challenge, answer)
    with pytest.raises(EvexError, match="DAEMON_AUTH_FAILED"):
        handshake.answer(KEY, hello, handshake.challenge(b"another", hello))


def test_the_daemons_proof_cannot_be_sent_back_to_it():
    hello, challenge, _ = opening()
    with pytest.raises(EvexError, match="CLIENT_AUTH_FAILED"):
        handshake.check_answer(KEY, hello, challenge, challenge)


@pytest.mark.parametrize("change", [{"protocol": 2}, {"config": "/other.json"}, {"nonce": "0" * 48}])
def test_both_proofs_are_bound_to_the_hello(change):
    hello, challenge, answer = opening()
    with pytest.raises(EvexError, match="DAEMON_AUTH_FAILED"):
        handshake.answer(KEY, hello | change, challenge)
    with pytest.raises(EvexError, match="CLIENT_AUTH_FAILED"):
        handshake.check_answer(KEY, hello | change, challenge, answer)


@given(noise)
def test_noise_is_refused_at_every_step(message):
    hello, challenge, _ = opening()
    with pytest.raises(EvexError, match="HANDSHAKE_INVALID"):
        handshake.check_hello(message)
    with pytest.raises(EvexError, match="DAEMON_AUTH_FAILED"):
        handshake.answer(KEY, hello, message)
    with pytest.raises(EvexError, match="CLIENT_AUTH_FAILED"):
        handshake.check_answer(KEY, hello, challenge, message)
