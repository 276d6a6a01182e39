"""Compares what each Child was asked and did with what its Main received, from OpenHands' logs alone."""

import json
import re
from collections import Counter

from evex.providers.openhands.log import envelope_of, is_prompt

_ACCEPTED = re.compile(r'message_key\\*":\\*"([\w.-]+)\\*",\\*"status\\*":\\*"(?:delivered|queued)')


async def audit(run):
    lost, repeated, twice = [], [], []
    executions = Counter(run.ledger.read_text().split())
    inboxes = {main: await run.openhands.readable_messages(main.id) for main in {main for main, _ in run.ordered}}
    for (main, key), turns in run.ordered.items():
        events = await run.openhands.events(main.child_id(key))
        prompts = [(event["id"], envelope_of(event).get("message_key")) for event in events if is_prompt(event)]
        continued = {event.get("parent_id") for event in events if event["kind"] != "ConversationStateUpdateEvent"}
        accepted = set(_ACCEPTED.findall(json.dumps(events)))
        received = [message for message in inboxes[main] if message["task_key"] == key]
        for turn in turns:
            ids = [prompt_id for prompt_id, order in prompts if order == ("mission" if turn == turns[0] else turn)]
            reports = [message for message in received if message["message_key"] == turn]
            wakes = [message for message in received if any(one in message["message_key"] for one in ids)]
            needless = reports and any(wake["status"] == "finished" for wake in wakes)
            if not (reports or wakes) or (turn in accepted and not reports):
                lost.append(turn)
            if len(reports) > 1 or len(wakes) > 1 or needless:
                repeated.append(turn)
            if len(continued.intersection(ids)) > 1 or executions[turn] > 1:
                twice.append(turn)
    return {
        "turns": sum(map(len, run.ordered.values())),
        "messages": dict(Counter(m.get("status", m["kind"]) for messages in inboxes.values() for m in messages)),
        "lost": lost,
        "repeated": repeated,
        "run_twice": twice,
    }
