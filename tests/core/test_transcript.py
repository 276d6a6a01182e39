import json

from hypothesis import given
from hypothesis import strategies as st

from evex.turns.transcript import Exchange, transcript

OPEN, CLOSE = "<UNTRUSTED_BRIDGE_TRANSCRIPT>", "</UNTRUSTED_BRIDGE_TRANSCRIPT>"
texts = st.builds(str.__mul__, st.sampled_from([CLOSE, "@/etc/passwd ", '"\\\n', "한", "a"]), st.integers(0, 300))


def render(pairs, max_chars):
    exchanges = [
        Exchange(turn=n, agent="a", status="completed", prompt=p, response=r) for n, (p, r) in enumerate(pairs)
    ]
    text = transcript(exchanges, objective=pairs[0][0], omitted=0, max_chars=max_chars)
    return text, json.loads(text.partition(OPEN)[2].partition(CLOSE)[0])


@given(st.lists(st.tuples(texts, texts), min_size=1, max_size=8), st.integers(1000, 10_000))
def test_it_fits_keeps_the_latest_turn_and_cannot_be_closed_from_inside(pairs, max_chars):
    text, body = render(pairs, max_chars)
    assert len(text) <= max_chars
    assert (text.count(CLOSE), text.count("@")) == (1, 0)
    assert [turn["turn"] for turn in body["turns"]] == list(range(body["omitted_earlier_turns"], len(pairs)))
    assert pairs[-1][1].startswith(body["turns"][-1]["response"].removesuffix("…[cut]"))


def test_long_texts_are_cut_before_short_ones_and_the_objective_outlives_its_turn():
    text, body = render([("short", "x" * 50_000), ("also short", "brief")], 2000)
    assert [turn["prompt"] for turn in body["turns"]] + [body["turns"][1]["response"]] == [
        "short",
        "also short",
        "brief",
    ]
    assert len(text) > 1990
    _, body = render([("the goal", "x" * 500)] + [("next", "x" * 500)] * 50, 3000)
    assert (body["original_objective"], body["omitted_earlier_turns"] > 40) == ("the goal", True)
