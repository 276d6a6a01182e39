"""Asks several agents for their opinions, each in a fresh read-only turn that sees none of the others."""

import asyncio
import json
import sqlite3
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import replace
from pathlib import Path

from evex.core.approvals import Ask, sha256
from evex.core.errors import EvexError
from evex.core.inputs import Inputs
from evex.core.model import Json, read_stored
from evex.core.recommendations import Question, Recommendation, Target, rank, read_recommendations
from evex.core.sizes import fitting_items, to_json, well_formed
from evex.sessions import Sessions, TurnRequest
from evex.sessions.places import checked_cwd
from evex.sessions.remote import Remote
from evex.sessions.remote.plans import Plan
from evex.settings import CurrentSettings
from evex.system.database import Connection, Database
from evex.system.events import Events
from evex.system.tasks import Background
from evex.workboards.prompts import cut, recommendation_prompt

NEWS_KEY = "collected"
_MAX_REPLY_CHARS = 2_000_000
_LIST_BYTES = 22_000  # so that the whole result is one event


class Recommendations:
    def __init__(
        self, settings: CurrentSettings, sessions: Sessions, remote: Remote, database: Database, events: Events
    ) -> None:
        self._settings = settings
        self._sessions = sessions
        self._remote = remote
        self._database = database
        self._events = events
        self._tasks = Background()
        self._collecting: dict[str, asyncio.Task[None]] = {}

    @property
    def busy(self) -> bool:
        return bool(self._collecting)

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        try:
            for row in await self._rows("result IS NULL"):
                self._start(row)
            yield
        finally:
            await self._tasks.close()

    async def pending(self, project: str) -> set[str]:
        return {row["id"] for row in await self._rows("result IS NULL AND project = ?", project)}

    async def collect(
        self, collection_id: str, question: Question, *, project: str, cwd: Path, wait_sec: float, ask: Ask
    ) -> Json:
        """The collection, if it is complete within `wait_sec`. Otherwise it goes on, and ends as news."""
        for target in question.targets:
            self._check(question, target)
        real = await asyncio.to_thread(checked_cwd, self._settings(), cwd)
        await self._sessions.checked_inputs(question)
        asked = question.model_dump(include=Question.model_fields.keys() - Inputs.model_fields.keys())
        request = to_json({**asked, **question.given_inputs, "cwd": str(real)})

        def add(db: Connection) -> None:
            db.execute(
                "INSERT OR IGNORE INTO recommendations VALUES (?, ?, ?, NULL)", (collection_id, project, request)
            )
            row = db.execute("SELECT * FROM recommendations WHERE id = ?", (collection_id,)).fetchone()
            if row["request"] != request:
                raise EvexError("IDEMPOTENCY_KEY_REUSED", "That key started another collection. Use a new key.")
            if row["result"] is None:
                self._database.after_commit(lambda: self._start(row))

        if question.brief:  # the turn starts here, where there is a person to ask, and is found again by its key
            turn = replace(_request(collection_id, project, question, question.targets[0]), cwd=real)
            await self._remote.start(turn, question.targets[0], ask, also=add)
        await self._database.write(add)
        if task := self._collecting.get(collection_id):
            await asyncio.wait([task], timeout=wait_sec)
        (row,) = await self._rows("id = ?", collection_id)
        running = {"collection_id": collection_id, "status": "running", "next": "Call wait."}
        return json.loads(row["result"]) if row["result"] else running

    async def plan(self, question: Question, *, project: str, cwd: Path) -> Plan:
        """What a question on a brief would send."""
        self._check(question, target := question.targets[0])
        return await self._remote.planner.message(replace(_request("", project, question, target), cwd=cwd), target)

    def _check(self, question: Question, target: Target) -> None:
        self._sessions.agents.get(target.agent, remote=bool(question.brief))
        if question.brief and not self._sessions.agents.is_remote(target.agent):
            raise EvexError(
                "RECOMMENDATION_BRIEF_LOCAL_ISOLATION_REQUIRED",
                f"{target.agent} can read local files, so a brief would not be all it sees. Use the scope workspace.",
            )

    def _start(self, row: sqlite3.Row) -> None:
        if row["id"] not in self._collecting:
            task = self._collecting[row["id"]] = self._tasks.start(self._collect(row))
            task.add_done_callback(lambda _: self._collecting.pop(row["id"]))

    async def _collect(self, row: sqlite3.Row) -> None:
        question = read_stored(Question, row["request"])
        slots = asyncio.Semaphore(question.max_parallel)

        async def ask(target: Target) -> tuple[Json, list[Recommendation]]:
            async with slots:
                return await self._ask(row, question, target)

        answers = await asyncio.gather(*map(ask, question.targets))
        ranked = rank({run["agent"]: entries for run, entries in answers})
        shown = fitting_items(map(_shortened, ranked), _LIST_BYTES)
        whole = all(run["status"] == "completed" for run, _ in answers)
        result = {
            "collection_id": row["id"],
            "status": "completed" if whole else "partial" if ranked else "failed",
            "recommendations": shown,
            "omitted": len(ranked) - len(shown),
            "runs": [run for run, _ in answers],
            **({"brief_sha256": sha256(question.brief.strip())} if question.brief else {}),
        }

        def finish(db: Connection) -> None:
            db.execute("UPDATE recommendations SET result = ? WHERE id = ?", (well_formed(to_json(result)), row["id"]))
            about = {"project": row["project"], "subject": row["id"]}
            self._events.append(db, **about, kind="RECOMMENDATIONS", data=result, key=NEWS_KEY)

        await self._database.write(finish)

    async def _ask(self, row: sqlite3.Row, question: Question, target: Target) -> tuple[Json, list[Recommendation]]:
        request = _request(row["id"], row["project"], question, target)
        run: Json = {"agent": target.agent, "status": "agent-error"}
        try:
            outcome = await self._sessions.run(request, max_reply_chars=_MAX_REPLY_CHARS, stops_with_caller=False)
            run["session_id"] = outcome.turn.session_id
            if outcome.failure:
                raise outcome.failure
            run["status"] = "invalid-output"
            entries, faults = await asyncio.to_thread(read_recommendations, outcome.reply)
        except EvexError as error:
            return {**run, "detail": cut(error.message, 1000)}, []
        run["status"] = "completed" if not faults else "partial-output" if entries else "invalid-output"
        dropped = {"invalid": len(faults), "detail": cut("; ".join(faults), 1000)} if faults else {}
        return {**run, "recommendations": len(entries), **dropped}, entries

    async def _rows(self, where: str, *values: str) -> list[sqlite3.Row]:
        query = f"SELECT * FROM recommendations WHERE {where}"
        return await self._database.read(lambda db: db.execute(query, values).fetchall())


def _request(collection_id: str, project: str, question: Question, target: Target) -> TurnRequest:
    return TurnRequest(
        prompt=recommendation_prompt(question.objective, question.brief),
        project=project,
        agent=target.agent,
        model=target.model,
        cwd=Path(question.cwd or ""),
        sandbox="read-only",
        owner=collection_id,
        key=target.agent,
        timeout_sec=question.timeout_sec,
        inputs=question.inputs,
        extras=False,
    )


def _shortened(entry: Json) -> Json:
    """The whole of each reply stays in its session."""
    texts = {name: cut(entry[name], 1500) for name in ("rationale", "proposed_change")}
    lists = {name: [cut(line, 300) for line in entry[name]] for name in ("evidence", "acceptance_tests")}
    return {**entry, **texts, **lists}
