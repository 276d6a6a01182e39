"""Authority only narrows, whatever the settings and the order of events."""

import time
from unittest.mock import patch

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from evex.core.capabilities import Capabilities
from evex.core.errors import EvexError
from evex.core.roles import actions_of
from evex.missions.signed_files import SignedFiles
from evex.missions.tokens import Tokens
from evex.settings import Settings
from tests.core.test_missions import CHILD
from tests.rigs.gateway import SECRET

pytestmark = pytest.mark.anyio

LASTS, LIFETIME = 100, 250
SETTINGS = Settings.model_validate({"limits": {"childCapabilitySec": LASTS, "maxCapabilityLifetimeSec": LIFETIME}})
EVENTS = ["wait"] * 5 + ["cancel", "resume", "resume", "revoke", "restart"]


@settings(max_examples=40)
@given(st.lists(st.sampled_from(EVENTS), min_size=8, max_size=14))
async def test_a_child_is_heard_exactly_while_it_is_in_force(tmp_path_factory, events):
    files, now = SignedFiles(tmp_path_factory.mktemp("control"), [SECRET]), 0

    def replica():
        return Tokens(Capabilities([SECRET]), files, lambda: SETTINGS)

    with patch.object(time, "time", lambda: now), patch("os.fsync"):
        tokens, until, canceled, revoked = replica(), LASTS, False, False
        token, _ = tokens.child_tokens(CHILD)
        for event in events:
            match event:
                case "wait":
                    now += 50
                case "cancel":
                    canceled = await tokens.cancel(CHILD) or True
                case "resume":
                    await tokens.resume(CHILD)
                    until, canceled = now + LASTS, False
                case "revoke":
                    revoked = await tokens.revoke(CHILD.root_id) or True
                case "restart":
                    (tokens := replica()).tidy()
            if now < min(until, LIFETIME) and not (canceled or revoked):
                assert (await tokens.authenticate(token)).actions == actions_of(CHILD.role)
            else:
                with pytest.raises(EvexError, match=r"REVOKED|CANCELED|EXPIRED"):
                    await tokens.authenticate(token)
