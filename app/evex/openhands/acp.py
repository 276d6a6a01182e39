"""OpenHands gives an ACP agent one prompt at a time, and moves its cursor on only when a prompt ends well."""

import json
from itertools import takewhile

from evex.core.messages import ORDERS
from evex.core.model import Json
from evex.openhands.client import OpenHandsClient, at
from evex.openhands.commands import program, run_python
from evex.openhands.log import envelope_of, is_acp, status_in

_IN_FLIGHT, _CURSOR = "acp_inflight_prompt_user_message_id", "acp_last_prompt_user_message_id"
_CODEX_FAILURE = program("codex_failure")


def is_between_prompts(conversation: Json) -> bool:
    """It shows `finished` for a moment before it takes the next one."""
    reached = conversation["agent_state"].get(_IN_FLIGHT) or conversation["agent_state"].get(_CURSOR)
    finished = is_acp(conversation) and conversation["execution_status"] == "finished"
    return finished and reached != conversation["last_user_message_id"]


async def hidden_failure(client: OpenHandsClient, conversation: Json, response: str) -> str | None:
    """Codex ends a turn normally when its model fails, with the cause and an empty line as its last words.

    Any answer could end so. Only Codex's own record of the session tells the two apart.
    """
    state = conversation["agent_state"]
    if not ("codex" in state.get("acp_agent_name", "").lower() and response.endswith("\n\n")):
        return None
    place = state["acp_session_id"], f"{conversation['persistence_dir']}/acp/codex"
    return json.loads(await run_python(client, _CODEX_FAILURE, *place, purpose="read Codex's session")) or None


async def forget_cut_prompts(client: OpenHandsClient, conversation: Json) -> None:
    """Keep the next run from starting with a prompt that failed or was interrupted, or with a cancel that is now void.

    The agent's own session remembers what it did, so it is enough to move the conversation's head back before them.
    """
    cursor = conversation["agent_state"].get(_CURSOR)
    prompts = await client.prompts(conversation["id"])
    pending = list(takewhile(lambda prompt: prompt["id"] != cursor, prompts))
    kinds = {prompt["id"]: envelope_of(prompt).get("kind") for prompt in pending}
    if not pending or not set(kinds.values()) <= {*ORDERS, "CANCEL_MISSION"}:
        return  # a person's message, or one from a deputy's Child, must still be read
    if newest_order := next((prompt for prompt in pending if kinds[prompt["id"]] in ORDERS), None):
        since = {"kind": "ConversationStateUpdateEvent", "timestamp__gte": newest_order["timestamp"]}
        if "running" not in map(status_in, await client.events(conversation["id"], limit=100, **since)):
            return  # the agent never saw it
    await client.request("POST", f"{at(conversation['id'])}/navigate", {"event_id": pending[-1]["parent_id"]})
