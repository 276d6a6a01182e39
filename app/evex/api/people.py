"""What only a person can do, in the dashboard or at a terminal. No host lists these, and no model can call them."""

from dataclasses import dataclass
from functools import partial
from typing import Annotated, Any, Literal

from pydantic import Field

from evex.api import versions
from evex.api.snapshot import LocalWork, SnapshotCache
from evex.core.consent import Verdict
from evex.core.errors import EvexError
from evex.core.messages import Key
from evex.core.missions import Child
from evex.core.model import Json, Model
from evex.core.operations import Call, NoArguments, Operation, Person
from evex.missions.service import Missions

_BY = "a person, in the dashboard"

_on_a_page = partial(Operation[Any], audience=("person",))
_at_a_terminal = partial(Operation[Any], audience=("operator",))


class _Subject(Model):
    id: Key


class _Drawn(_Subject):
    version: Key


class _Answer(_Drawn):
    text: Annotated[str, Field(max_length=10_000)] = ""
    option: Annotated[str, Field(max_length=1)] = ""


class _Move(_Drawn):
    move: Literal["pause", "resume", "cancel"]


class _Gate(_Subject):
    item_key: Key  # a gate is decided once, so it has one version
    decision: Literal["approved", "rejected"]


class _Verdict(_Subject):
    version: Key | None = None  # a terminal shows the request and asks in one step
    verdict: Verdict


@dataclass(frozen=True)
class ChildActions:
    missions: Missions
    snapshots: SnapshotCache

    def table(self) -> list[Operation[Any]]:
        return [
            _on_a_page(name="resume_child", arguments=_Answer, handler=self._resume),
            _on_a_page(name="cancel_child", arguments=_Drawn, handler=self._cancel),
        ]

    async def _resume(self, call: Call, answer: _Answer) -> Json:
        child = await self.missions.overview.child(answer.id)
        asked = await self.missions.questions.of(child.id)
        if asked and asked.answered_by and asked.message_id == answer.version:
            raise asked.refusal()
        await self._require_as_drawn(child, answer)
        facts = {"from": _BY, "answer": answer.option, "text": answer.text}
        context = {name: value for name, value in facts.items() if value}
        # Of two clicks that arrive together, the key lets one through.
        await self.missions.resume_for_person(child, f"dashboard:{answer.version}", context)
        return {}

    async def _cancel(self, call: Call, drawn: _Drawn) -> Json:
        child = await self.missions.overview.child(drawn.id)
        await self._require_as_drawn(child, drawn)
        await self.missions.cancel_for_person(child)
        return {}

    async def _require_as_drawn(self, child: Child, drawn: _Drawn) -> None:
        rows = (await self.snapshots.current()).children
        _require_current(drawn.version, next((versions.of_child(row) for row in rows if row["id"] == child.id), ""))


@dataclass(frozen=True)
class LocalActions:
    local: LocalWork

    def table(self) -> list[Operation[Any]]:
        return [
            _on_a_page(name="cancel_session", arguments=_Drawn, handler=self._cancel_session),
            _on_a_page(name="move_board", arguments=_Move, handler=self._move_board),
            _on_a_page(name="decide_gate", arguments=_Gate, handler=self._decide_gate),
            Operation(
                name="decide_approval", audience=("person", "operator"), arguments=_Verdict, handler=self._decide
            ),
            _at_a_terminal(name="open_approvals", arguments=NoArguments, handler=self._open_approvals),
            _at_a_terminal(name="show_approval", arguments=_Subject, handler=self._show_approval),
            _at_a_terminal(name="show_ledger", arguments=NoArguments, handler=self._show_ledger),
            _at_a_terminal(name="repair_ledger", arguments=NoArguments, handler=self._repair_ledger),
        ]

    async def _cancel_session(self, call: Call, drawn: _Drawn) -> Json:
        session = await self.local.turns.session_of(None, drawn.id)
        _require_current(drawn.version, versions.of_session(session))
        await self.local.turns.cancel(session.id)
        return {}

    async def _move_board(self, call: Call, move: _Move) -> Json:
        _require_current(move.version, versions.of_board(await self.local.boards.get(move.id)))
        await self.local.boards.move(move.id, move.move, f"By {_BY}.")
        return {}

    async def _decide_gate(self, call: Call, gate: _Gate) -> Json:
        await self.local.boards.decide_gate(gate.id, gate.item_key, gate.decision, by=_BY, reason=None)
        return {}

    async def _decide(self, call: Call, said: _Verdict) -> Json:
        approvals, on_a_page = self.local.approvals, isinstance(call.caller, Person)
        if on_a_page:
            _require_current(said.version, versions.of_approval(await approvals.show(said.id)))
        return await approvals.decide(said.id, said.verdict, by="dashboard" if on_a_page else "terminal")

    async def _open_approvals(self, call: Call, asked: NoArguments) -> Json:
        return {"approvals": await self.local.approvals.open()}

    async def _show_approval(self, call: Call, asked: _Subject) -> Json:
        return await self.local.approvals.show(asked.id)

    async def _show_ledger(self, call: Call, asked: NoArguments) -> Json:
        return await self.local.approvals.ledger()

    async def _repair_ledger(self, call: Call, asked: NoArguments) -> Json:
        await self.local.approvals.repair_ledger(by="terminal")
        return {}


def _require_current(drawn: str | None, current: str) -> None:
    if drawn != current:
        raise EvexError("PAGE_OUTDATED", "That changed after the page showed it, so nothing was done. Look again.")
