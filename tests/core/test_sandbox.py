from typing import get_args

import pytest
from hypothesis import given
from hypothesis import strategies as st

from evex.core.errors import EvexError
from evex.core.sandbox import Sandbox, choose_sandbox, lowest

RANK = {"read-only": 0, "workspace-write": 1, "full-access": 2}
levels = st.sampled_from(get_args(Sandbox))


@given(st.none() | levels, levels, st.lists(levels, min_size=1, max_size=4))
def test_a_turn_gets_what_it_asks_for_or_nothing_and_never_more_than_any_ceiling(requested, default, ceilings):
    most = min(RANK[ceiling] for ceiling in ceilings)
    if requested and RANK[requested] > most:
        with pytest.raises(EvexError, match="SANDBOX_AUTHORITY_DENIED"):
            choose_sandbox(requested, default=default, ceiling=lowest(*ceilings))
    else:
        chosen = choose_sandbox(requested, default=default, ceiling=lowest(*ceilings))
        assert RANK[chosen] == (RANK[requested] if requested else min(RANK[default], most))
