"""Authority only narrows, whatever the settings and the order of events."""

import time
from types import SimpleNamespace
from unittest.mock import AsyncMock, patch

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from evex.core.capabilities import Capabilities
from evex.core.errors import EvexError
from evex.core.roles import actions_of
from evex.missions.authority import Authority
from evex.missions.control import Control
from evex.service.missions import Gateway
from evex.settings import Settings
from tests.core.test_missions import CHILD
from tests.core.test_sandbox import RANK, levels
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
                    (authority := replica()).forget_expired()
            if now < min(until, LIFETIME) and not (canceled or revoked):
                assert (await authority.authenticate(token)).actions == actions_of(CHILD.role)
            else:
                with pytest.raises(EvexError, match=r"REVOKED|CANCELED|EXPIRED"):
                    await authority.authenticate(token)


@given(st.none() | levels, st.none() | levels, st.booleans(), st.sampled_from(["local", "openhands"]))
async def test_a_deputy_can_pass_on_no_more_than_its_main_could(ceiling, local_children, main_is_local, provider):
    deputy = CHILD.model_copy(update={"ceiling": ceiling, "main_is_local": main_is_local, "provider": provider})
    current = Settings.model_validate({"openhands": {"localChildren": local_children}})
    gateway = SimpleNamespace(
        _settings=lambda: current, missions=SimpleNamespace(holder=AsyncMock(return_value=deputy))
    )

    main = await Gateway._main_of(gateway, SimpleNamespace(child_id=deputy.id))

    assert main.is_local == (main_is_local and provider == "local")
    limits = [ceiling] if main.is_local else [ceiling, local_children]
    assert RANK.get(main.ceiling, -1) == min(RANK.get(limit, -1) for limit in limits)
    assert (main.id, main.root_id, main.deputy) == (deputy.id, deputy.root_id, deputy)
