"""Authority only narrows, whatever the settings and the order of events."""

import time
from unittest.mock import patch

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from evex.core.capabilities import Capabilities
from evex.core.errors import EvexError
from evex.core.roles import actions_of
from evex.missions.authority import Authority
from evex.missions.control import Control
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
    control, now = Control(tmp_path_factory.mktemp("control"), [SECRET]), 0

    def replica():
        return Authority(Capabilities([SECRET]), control, lambda: SETTINGS)

    with patch.object(time, "time", lambda: now), patch("os.fsync"):
        authority, until, canceled, revoked = replica(), LASTS, False, False
        token, _ = authority.child_tokens(CHILD)
        for event in events:
            match event:
                case "wait":
                    now += 50
                case "cancel":
                    canceled = await authority.cancel(CHILD) or True
                case "resume":
                    await authority.resume(CHILD)
                    until, canceled = now + LASTS, False
                case "revoke":
                    revoked = await authority.revoke(CHILD.root_id) or True
                case "restart":
                    (authority := replica()).tidy()
            if now < min(until, LIFETIME) and not (canceled or revoked):
                assert (await authority.authenticate(token)).actions == actions_of(CHILD.role)
            else:
                with pytest.raises(EvexError, match=r"REVOKED|CANCELED|EXPIRED"):
                    await authority.authenticate(token)
