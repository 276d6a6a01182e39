"""What commands print."""

import json
import re
import sys
from typing import TextIO

_CONTROLS = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")


def print_json(value: object) -> None:
    print(json.dumps(value, indent=2), flush=True)


def print_untrusted(text: str, stream: TextIO | None = None) -> None:
    """On a terminal, what an agent wrote must not move the cursor or pose as something else. A pipe gets it exactly."""
    stream = stream or sys.stdout
    if stream.isatty():
        text = _CONTROLS.sub(lambda found: ascii(found[0])[1:-1], text.replace("\r\n", "\n"))
    print(text, file=stream, end="" if text.endswith("\n") else "\n", flush=True)


def print_progress(text: str) -> None:
    print_untrusted(text, sys.stderr)
