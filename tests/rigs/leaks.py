"""Every secret of the tests holds one marker, and the rigs look for it in whatever EVEX gives out."""

import re

from tests.rigs.manus import KEY as MANUS_KEY

MARKER = "planted-secret"
CAPABILITY = r"evx1_[\w-]{20,}\.[\w-]{43}"
_SECRET = re.compile(rf"{MARKER}[\w-]*|{MANUS_KEY}|{CAPABILITY}")


def secrets_in(text, *unmarked):
    """`unmarked` are the secrets that a program made for itself."""
    return {*_SECRET.findall(text), *(secret for secret in unmarked if secret in text)}


def assert_no_secret(text, where, *unmarked):
    assert not (found := secrets_in(text, *unmarked)), f"{where} holds {found}"
