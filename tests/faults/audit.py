"""Compares what each Child was asked and did with what its Main received. It believes no record of EVEX's own."""

import json
import re
from collections import Counter
from contextlib import suppress

from evex.core.messages import MISSION_KEY, Message
from evex.openhands.log import envelope_of, is_prompt
from tests.faults.work import is_last_word
from tests.rigs import until

FAULTS = ("lost", "repeated", "run_twice", "outlived_cancel")
_ACCEPTED = re.compile(r'message_key\\*":\\*"([\w.-]+)\\*",\\*"status\\*":\\*"(?:delivered|queued)')


class Audit:
    def __init__(self, work, model, openhands=None):
        self.work, self.model, self.openhands = work, model, openhands

    async def when_all_has_arrived(self, is_quiet=lambda: True):
        async def all_arrived():
            return is_quiet() and not (await self.result())["lost"]

        with suppress(AssertionError):  # the result says what is missing
            await until(all_arrived, timeout=60)
        return await self.result()

    async def result(self):
        self.found = {fault: [] for fault in FAULTS}
        self.ledger = Counter(self.work.ledger())
        self.prompts = [json.dumps(request.body) for request in self.model.requests]
        self.accepted = {key for prompt in self.prompts for key in _ACCEPTED.findall(prompt)}
        inboxes = {main: await main.received() for main in {job.main for job in self.work.writers + self.work.deputies}}
        for jobs, judge in ((self.work.writers, self.judge_writer), (self.work.deputies, self.judge_deputy)):
            for job in jobs:
                await judge(job, [message for message in inboxes[job.main] if message.get("task_key") == job.key])
        messages = Counter(m.get("status", m["kind"]) for messages in inboxes.values() for m in messages)
        canceled = sum(job.canceled is not None for job in self.work.writers)
        counts = {"turns": self.work.turns, "cancels": canceled, "deputies": len(self.work.deputies)}
        return counts | {"messages": dict(messages)} | self.found

    def note(self, turn, **faults):
        for fault in filter(faults.get, faults):
            self.found[fault].append(turn)

    async def judge_writer(self, job, received):
        events = await self.openhands.events(job.child_id) if job.agent == "openhands" else []
        prompts = [(event["id"], envelope_of(event)) for event in events if is_prompt(event)]
        continued = {event.get("parent_id") for event in events if event["kind"] != "ConversationStateUpdateEvent"}
        accepted = self.accepted | set(_ACCEPTED.findall(json.dumps(events)))
        for turn in job.turns:
            kind, key = ("MISSION", MISSION_KEY) if turn == job.turns[0] else ("RESUME_MISSION", turn)
            order = Message(kind=kind, child_id=job.child_id, task_key=job.key, message_key=key, sent_at="").id
            # A wake's key names the order that began its turn: on OpenHands, by the id of its event.
            ids = [order, *(event_id for event_id, envelope in prompts if envelope.get("message_id") == order)]
            reports = [message for message in received if message["message_key"] == turn]
            wakes = [message for message in received if any(one in message["message_key"] for one in ids)]
            needless = reports and any(wake["status"] == "finished" for wake in wakes)
            self.note(
                turn,
                lost=not (reports or wakes or turn == job.canceled) or (turn in accepted and not reports),
                repeated=len(reports) > 1 or len(wakes) > 1 or needless,
                run_twice=len(continued.intersection(ids)) > 1 or self.ledger[turn] > 1,
                outlived_cancel=self.ledger[f"{turn}:late"],
            )

    async def judge_deputy(self, job, received):
        part = f"{job.key}.part"
        envelope = json.dumps(f'RESULT\n{{"message_key":"{part}"')[1:-1]
        times_read = max(prompt.count(envelope) for prompt in self.prompts)
        # If a crash cut its turn before the agent had stored it, the next turn has it quoted in a transcript.
        is_read = any(re.search(rf'RESULT\\+n{{\\+"message_key\\+":\\+"{part}', prompt) for prompt in self.prompts)
        self.note(
            part,
            lost=part in self.accepted and not is_read,
            repeated=times_read > 1,
            run_twice=self.ledger[part] > 1,
        )
        has_reported = any(message["kind"] == "RESULT" for message in received)
        self.note(
            job.key,
            lost=not any(map(is_last_word, received)) or (job.key in self.accepted and not has_reported),
            repeated=len({message["message_id"] for message in received}) < len(received),
        )
