import pytest

from evex.core.commit_messages import commit_message


@pytest.mark.parametrize(
    ("summary", "expected"),
    [
        ("Fix the rounding of totals.", "Fix the rounding of totals"),
        ("## Summary\r\n\r\n**Fixed** a_b in v1.2. It was off.\r\n- one", "Fixed a_b in v1.2. It was off\n\n- one"),
        ("Fixed totals, e.g. In carts. All tests pass.", "Fixed totals, e.g. In carts\n\nAll tests pass."),
        ("Done.", "Work on cart"),
        ("", "Work on cart"),
        ("word " * 20, f"{'word ' * 13}word...\n\n{'word ' * 13}word\n{'word ' * 5}word"),
        ("Fix it\n\nSigned-off-by: Someone", "Fix it\n\nSigned-off-by: Someone"),
    ],
)
def test_the_subject_comes_from_the_summary_and_the_trailer_stands_alone(summary, expected):
    assert commit_message(summary, task="Work on cart", agent="codex") == f"{expected}\n\nAssisted-by: codex"
