"""How a turn learns what came before it: from the agent's own record of the session, or from a transcript."""

import asyncio
from collections.abc import Callable
from dataclasses import dataclass, field

from evex.core.backend import Counts
from evex.turns.records import Continuity, Draft, Turn
from evex.turns.store import TurnStore
from evex.turns.transcript import Exchange, transcript

_LOOK_BACK_TURNS = 200
_LOOK_BACK_TRANSCRIPTS = 20  # stop reading once this many transcripts' worth of text is in hand


@dataclass(frozen=True, kw_only=True)
class History:
    continuity: Continuity
    transcript: str = ""
    behind: bool = False  # there are turns that the agent has not seen, whether or not they fit the transcript
    native_id: str | None = None
    totals: Counts = field(default_factory=dict)


async def history_for(
    store: TurnStore, turn: Turn | Draft, *, max_chars: int, may_resume: bool, size: Callable[[str], int] = len
) -> History:
    """`size` measures the transcript against `max_chars`."""
    if turn.index == 0:
        return History(continuity="new")
    earlier = await store.turns(turn.session_id, start=turn.index - _LOOK_BACK_TURNS, stop=turn.index)
    own = [other for other in earlier if other.agent == turn.agent and other.native_id]
    # A resumed CLI can inherit the access that it had, so it resumes only under the same terms.
    if not (may_resume and own and (own[-1].sandbox, own[-1].model) == (turn.sandbox, turn.model)):
        whole = await _transcript(store, earlier, 0, max_chars, size)
        return History(continuity="context-replay", transcript=whole, behind=True)
    last = own[-1]
    # A turn that was cut short may have stopped before the agent saved it.
    first_unseen = last.index + (last.status in ("completed", "waiting"))
    totals = [other.totals for other in own if other.native_id == last.native_id and other.totals]
    return History(
        continuity="native-resume",
        transcript=await _transcript(store, earlier, first_unseen, max_chars, size),
        behind=first_unseen < turn.index,
        native_id=last.native_id,
        totals=totals[-1] if totals else {},
    )


async def _transcript(
    store: TurnStore, earlier: list[Turn], first: int, max_chars: int, size: Callable[[str], int]
) -> str:
    exchanges: list[Exchange] = []
    room = _LOOK_BACK_TRANSCRIPTS * max_chars
    for turn in reversed(earlier):
        if turn.index < first or room < 0:
            break
        prompt = await store.text(turn, "prompt", max_chars=max_chars + 1)
        response = await store.text(turn, "output", max_chars=max_chars + 1)
        exchanges.append(
            Exchange(turn=turn.index, agent=turn.agent, status=turn.status, prompt=prompt, response=response)
        )
        room -= len(prompt) + len(response)
    if not exchanges:
        return ""
    objective = None
    if first == 0:
        objective = await store.text(await store.turn(earlier[0].session_id, 0), "prompt", max_chars=max_chars + 1)
    omitted = exchanges[-1].turn - first
    return await asyncio.to_thread(
        transcript, exchanges[::-1], objective=objective, omitted=omitted, max_chars=max_chars, size=size
    )
