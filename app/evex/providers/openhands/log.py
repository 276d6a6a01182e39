"""Reads what OpenHands says of a conversation. Lists of events are newest first."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import takewhile

from evex.core.backend import Counts
from evex.core.messages import read_message
from evex.core.model import Json

CUT_OFF = "The OpenHands server restarted while this turn was running. resume_mission continues it."


def is_acp(conversation: Json) -> bool:
    return bool(conversation["agent"]["kind"] == "ACPAgent")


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
    return bool(event["kind"] == "MessageEvent" and event["source"] == "user")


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

    @property
    def prompt_kind(self) -> str | None:
        return envelope_of(self.prompt).get("kind") if self.prompt else None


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


def _response_in(event: Json) -> str | None:
    if event["kind"] == "MessageEvent" and event["source"] == "agent":
        return text_of(event)
    if event["kind"] == "ActionEvent" and event["tool_name"] == "finish":
        return (event.get("action") or {}).get("message")
    return None
