"""Reads what OpenHands says of a conversation. Lists of events are newest first."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import takewhile

from evex.core.backend import Counts
from evex.core.messages import ORDERS, read_message
from evex.core.model import Json

CUT_OFF = "The OpenHands server restarted while this turn was running. resume_mission continues it."
TIME_OUT_KEY = "evex-time-out:"  # starts the key of the cancel that a time limit sends


def is_acp(conversation: Json) -> bool:
    return bool(conversation["agent"]["kind"] == "ACPAgent")


def is_in_step(conversation: Json) -> bool:
    """A native agent's step holds the conversation's lock while a tool runs, and puts off saving until it ends."""
    return conversation["execution_status"] == "running" and not is_acp(conversation)


def usage_of(conversation: Json) -> Counts:
    models = conversation["stats"]["usage_to_metrics"].values()
    tokens = [model["accumulated_token_usage"] for model in models if model.get("accumulated_token_usage")]
    usage = {
        "input_tokens": sum(counted["prompt_tokens"] for counted in tokens),
        "output_tokens": sum(counted["completion_tokens"] for counted in tokens),
        "cost_usd": sum(model["accumulated_cost"] for model in models),
    }
    return {name: amount for name, amount in usage.items() if amount}  # it reports an unknown price as zero


def text_of(event: Json) -> str:
    return "".join(part.get("text", "") for part in event["llm_message"]["content"])


def envelope_of(event: Json) -> Json:
    return read_message(text_of(event))


def is_prompt(event: Json) -> bool:
    return bool(event.get("kind") == "MessageEvent" and event["source"] == "user")


def is_order(event: Json) -> bool:
    return is_prompt(event) and envelope_of(event).get("kind") in ORDERS


def is_cancel(event: Json) -> bool:
    return is_prompt(event) and envelope_of(event).get("kind") == "CANCEL_MISSION"


def is_time_out(event: Json) -> bool:
    return is_cancel(event) and envelope_of(event)["message_key"].startswith(TIME_OUT_KEY)


def time_out_in(events: Sequence[Json]) -> str | None:
    """The error, if a time limit has stopped the turn and no other has been asked for."""
    since_last_run = takewhile(lambda event: status_in(event) != "running" and not is_order(event), events)
    return next((envelope_of(event)["reason"] for event in since_last_run if is_time_out(event)), None)


def status_in(event: Json) -> str | None:
    changes_status = event.get("kind") == "ConversationStateUpdateEvent" and event["key"] == "execution_status"
    return event["value"] if changes_status else None


@dataclass(frozen=True, kw_only=True)
class Tail:
    """What has happened since the last prompt. OpenHands' own "final response" may be that of an earlier turn."""

    prompt: Json | None  # None if the turn is longer than the events given
    status: str | None
    response: str
    error: str | None

    @property
    def is_unread(self) -> bool:
        return self.prompt is not None and self.status is None and self.error is None

    def follows(self, is_of_kind: Callable[[Json], bool]) -> bool:
        return self.prompt is not None and is_of_kind(self.prompt)


def tail_of(events: Sequence[Json]) -> Tail:
    since = list(takewhile(lambda event: not is_prompt(event), events))
    last_run = list(takewhile(lambda event: status_in(event) != "running", since))
    errors = (f"{event['code']}: {event['detail']}" for event in last_run if event["kind"] == "ConversationErrorEvent")
    return Tail(
        prompt=events[len(since)] if len(since) < len(events) else None,
        status=next(filter(None, map(status_in, since)), None),
        response=next(filter(None, map(_response_in, since)), ""),
        error=next(errors, None),
    )


def without_later_prompts(events: list[Json], last_prompt_id: str) -> list[Json]:
    """Leave out prompts that the conversation does not know of: they have only just come, or a crash cut them off."""
    later = list(takewhile(lambda event: event["id"] != last_prompt_id, events))
    return [event for event in later if not is_prompt(event)] + events[len(later) :]


def survives(prompt_and_later: Sequence[Json], conversation: Json) -> bool | None:
    """Whether a prompt is on the branch that the agent reads, even after a crash. None if that is still open.

    OpenHands logs an event at once, but saves the head of the branch only between steps. A crash inside one leaves the
    prompt in the log, where a search finds it, and off the branch. Unlike elsewhere, these events are oldest first.
    """
    prompt, *later = prompt_and_later
    branch = {prompt["id"]}
    for event in later:
        if event["kind"] != "ConversationStateUpdateEvent":
            if event.get("parent_id") not in branch:
                return False
            if event["kind"] == "ActionEvent":  # a restart picks the branch up from there
                return True
            branch.add(event["id"])
    return None if is_in_step(conversation) else conversation["leaf_event_id"] in branch


def _response_in(event: Json) -> str | None:
    if event["kind"] == "MessageEvent" and event["source"] == "agent":
        return text_of(event)
    if event["kind"] == "ActionEvent" and event["tool_name"] == "finish":
        return (event.get("action") or {}).get("message")
    return None
