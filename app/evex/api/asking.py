"""Puts a question to the person at an MCP host, in either era of the protocol."""

import asyncio
import hmac
import secrets

import mcp_types as types
from itsdangerous import Signer
from mcp.server.context import ServerRequestContext
from mcp.shared.exceptions import MCPError
from mcp_types.version import is_version_at_least

from evex.core.consent import Verdict
from evex.core.model import Json

ANSWER_SEC = 240  # Codex gives up on a call after 300 s

_KEY = "approval"
_FORM: Json = {
    "type": "object",
    # False by default, so that a host which submits forms by itself approves nothing.
    "properties": {"approve": {"type": "boolean", "title": "I have read this, and approve it", "default": False}},
    "required": ["approve"],
}
_signer = Signer(secrets.token_bytes(32))  # after a restart the person is simply asked again


class InputNeeded(Exception):
    """Ends a call of the 2026 era with a question. The host repeats the call with the answer."""

    def __init__(self, result: types.InputRequiredResult) -> None:
        self.result = result


async def ask_person(
    context: ServerRequestContext[object, object], params: types.CallToolRequestParams, topic: str, message: str
) -> Verdict | None:
    offered = (context.session.client_capabilities or types.ClientCapabilities()).elicitation
    if offered is None or (offered.url and not offered.form):
        return None
    if not is_version_at_least(context.protocol_version, "2026-07-28"):
        try:
            async with asyncio.timeout(ANSWER_SEC):
                return _verdict(await context.session.elicit_form(message, _FORM, context.request_id))
        except (MCPError, TimeoutError, ValueError):
            return None
    # An answer counts only for the question that we asked, which the host cannot name by itself.
    state = _signer.sign(topic)
    if hmac.compare_digest(state, (params.request_state or "").encode()):
        return _verdict((params.input_responses or {}).get(_KEY))
    form = types.ElicitRequest(params=types.ElicitRequestFormParams(message=message, requested_schema=_FORM))
    raise InputNeeded(types.InputRequiredResult(input_requests={_KEY: form}, request_state=state.decode()))


def _verdict(answer: object) -> Verdict | None:
    """A host with nobody at it answers `cancel`, so that leaves the request pending."""
    if not isinstance(answer, types.ElicitResult):
        return None
    if answer.action == "accept" and (answer.content or {}).get("approve") is True:
        return "approve"
    return "deny" if answer.action == "decline" else None
