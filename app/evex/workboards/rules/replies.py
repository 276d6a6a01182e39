"""Reads what agents answer, as they really write it."""

import re

from evex.core.errors import EvexError
from evex.workboards.rules.item import Review, Submission

_MAX_SECTION_CHARS = 20_000
_MIN_RATIONALE_CHARS = 20
_HEADING = re.compile(r"^(?:#{1,6} +\**|\*\*)(summary|evidence|risks)[:* \t\r]*$", re.IGNORECASE | re.MULTILINE)
_VERDICT = re.compile(
    r"^[#*_` \t]*verdict[*_`]*:[*_` \t]*(accepted|rejected)[*_`.! \t\r]*$", re.IGNORECASE | re.MULTILINE
)


def read_submission(agent: str, reply: str) -> Submission:
    _, *parts = _HEADING.split(reply)
    sections: dict[str, str] = {}
    for name, text in zip(parts[::2], parts[1::2], strict=True):
        sections[name.lower()] = sections.get(name.lower(), "") + text
    if not sections.get("summary", "").strip():
        sections["summary"] = reply
    texts = {name: text.strip()[:_MAX_SECTION_CHARS] for name, text in sections.items()}
    return Submission.model_validate({"agent": agent, **texts})


def read_review(agent: str, reply: str) -> Review:
    """Models often put a sentence before the verdict, so it may stand on any line, but only one verdict may appear."""
    verdicts = {verdict.lower() for verdict in _VERDICT.findall(reply)}
    rationale = _VERDICT.sub("", reply).strip()[:_MAX_SECTION_CHARS]
    if len(verdicts) != 1 or len(rationale) < _MIN_RATIONALE_CHARS:
        raise EvexError(
            "REVIEW_FORMAT_INVALID",
            "The review needs one line `VERDICT: ACCEPTED` or `VERDICT: REJECTED`, and its reasons. "
            f"It began: {reply.strip()[:200]!r}",
        )
    return Review.model_validate({"agent": agent, "verdict": verdicts.pop(), "rationale": rationale})
