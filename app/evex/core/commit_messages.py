"""Turns what an agent says of its work into a commit message."""

import re
import textwrap

from evex.core.sizes import well_formed

_SUBJECT_CHARS = 72
_BODY_CHARS = 4000
_MARKUP = re.compile(r"^[\s#>*+-]+|\*\*")
_ONLY_A_HEADING = re.compile(r"(summary|result|report|done)?\W*", re.IGNORECASE)


def commit_message(summary: str, *, task: str, agent: str) -> str:
    """The subject is the summary's first sentence or, if it says nothing, the task."""
    lines = well_formed(summary[:_BODY_CHARS]).strip().splitlines()
    while lines and _ONLY_A_HEADING.fullmatch(_MARKUP.sub("", lines[0])):
        del lines[0]
    first = " ".join(_MARKUP.sub("", lines[0]).split()) if lines else " ".join(task.split())
    sentence, *others = re.split(r"(?<=\w\w[.!])(?<!e\.g\.|i\.e\.) (?=[A-Z])", first, maxsplit=1)
    subject = sentence.rstrip(".:")
    if len(subject) > _SUBJECT_CHARS:
        subject, others = f"{textwrap.wrap(subject, _SUBJECT_CHARS - 3)[0]}...", [first]
    body = "\n".join(textwrap.fill(line, _SUBJECT_CHARS, break_long_words=False) for line in (*others, *lines[1:]))
    # In a paragraph of its own, so that nothing in the summary can pass for a trailer.
    return "\n\n".join(filter(None, [subject, body.strip(), f"Assisted-by: {agent}"]))
