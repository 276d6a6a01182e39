import json
import tracemalloc

import pytest
from hypothesis import given
from hypothesis import strategies as st

from mcp_bridge.framing import MAX_VALUES, BadFrame, Framing, parse

messages = st.lists(st.dictionaries(st.text(max_size=5), st.text(max_size=20), max_size=3), max_size=5)
fragments = st.sampled_from(
    [
        b"Content-Length:",
        b"content-type: a",
        b" 2",
        b"99",
        b"-1",
        b"\r\n",
        b"\n",
        b"{}",
        b'{"id":1,',
        b"\xff",
        b"x" * 50,
    ]
)


def feed(framing, data, step):
    frames = [frame for start in range(0, len(data), step) for frame in framing.feed(data[start : start + step])]
    return [frame.code if isinstance(frame, BadFrame) else frame for frame in frames]


def counted(body):
    return b"Content-Length: %d\r\n\r\n%b" % (len(body), body)


@given(messages, st.integers(1, 40), st.sampled_from([counted, lambda body: body + b"\n", lambda body: body + b"\r\n"]))
def test_messages_survive_any_cutting(sent, step, encode):
    data = b"".join(encode(json.dumps(message, ensure_ascii=False).encode()) for message in sent)
    assert [parse(frame) for frame in feed(Framing(detect=True), data, step)] == sent


@given(st.lists(fragments | st.binary(max_size=8), max_size=25).map(b"".join), st.integers(1, 30))
def test_noise_gives_the_same_frames_however_it_is_cut(data, step):
    assert feed(Framing(detect=True, limit=40), data, step) == feed(Framing(detect=True, limit=40), data, 10_000)


@given(st.binary(max_size=40) | st.text('{}[]":,1idmetho', max_size=40).map(str.encode))
def test_parsing_gives_an_object_or_a_refusal(frame):
    try:
        outcome = parse(frame)
    except BadFrame as bad:
        outcome = bad.reply()["error"]
    assert isinstance(outcome, dict)


@pytest.mark.parametrize("frame", [b"[" * 100_000, b"[]", b'{"method":"a","id":[]}', b'{"method":"a","id":null}'])
def test_what_is_no_message_is_refused(frame):
    with pytest.raises(BadFrame):
        parse(frame)


def test_answers_are_framed_like_the_first_message():
    lines, headers = Framing(detect=True), Framing(detect=True)
    assert lines.feed(b"\xef\xbb\xbf{}\n\n") == [b"{}"]
    assert headers.feed(b"\r\nContent-Type: application/json\r\ncontent-length:2\r\n\r\n{}") == [b"{}"]
    assert lines.encode("é".encode()) == "é\n".encode()
    assert headers.encode("é".encode()) == "Content-Length: 2\r\n\r\né".encode()


@pytest.mark.parametrize("encode", [counted, lambda body: body + b"\n"])
@pytest.mark.parametrize("order", [("jsonrpc", "id", "params"), ("params", "jsonrpc", "id")])
def test_an_oversized_frame_is_skipped_in_little_memory_and_refused_by_id(encode, order):
    fields = {"jsonrpc": "2.0", "id": 7, "params": {"id": 1, "text": "x" * 2_000_000}}
    data = encode(json.dumps({key: fields[key] for key in order}).encode()) + encode(b"{}")
    framing = Framing(detect=True, limit=1000)
    tracemalloc.start()
    refused, following = [frame for at in range(0, len(data), 4096) for frame in framing.feed(data[at : at + 4096])]
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert (refused.code, refused.request_id, following) == ("FRAME_TOO_LARGE", 7, b"{}")
    assert peak < 500_000


def test_an_id_that_is_not_json_does_not_break_the_refusal_of_a_long_frame():
    [refused] = Framing(limit=10).feed(b'{"a":"too long","id":05}\n')
    assert (refused.code, refused.request_id) == ("FRAME_TOO_LARGE", None)


@pytest.mark.parametrize("value", [b"{}", b'""', b'"\\\\"'])
def test_values_are_counted_and_text_is_not(value):
    assert parse(b'{"text":"%b"}' % (b'\\",' * (MAX_VALUES + 1)))
    with pytest.raises(BadFrame, match="keys and values") as refused:
        parse(b'{"id":7,"values":[%b]}' % b",".join([value] * MAX_VALUES))
    assert refused.value.request_id == 7
