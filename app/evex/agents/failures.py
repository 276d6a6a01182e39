"""Turns what a CLI said as it failed into an error that a caller can act on."""

import re
import signal

from evex.core.errors import EvexError

# The first match wins. An HTTP status is written into the text as `status 401`.
_CAUSES = (
    (
        "AGENT_QUOTA_EXHAUSTED",
        r"quota (exceeded|exhausted)|(exceeded|exhausted) your .{0,20}(quota|capacity)|insufficient_quota"
        r"|TerminalQuotaError|credit balance|billing_error|usage limit|hit your .{0,20}limit|status:? 402",
        "has used up its quota. Use another agent, or try again when it resets",
    ),
    (
        "AGENT_AUTH_FAILED",
        r"status:? 40[13]|unauthorized|unauthenticated|not logged in|(invalid|incorrect) api key|api key not valid"
        r"|(log|sign) in again|run /login",
        "has no valid login. Have the user {login}, or name an API key in agents.{name}.provider",
    ),
    (
        "AGENT_RATE_LIMITED",
        r"status:? 429|rate.limit|too many requests",
        "is rate limited. Use another agent, or continue the session later",
    ),
    (
        "AGENT_MODEL_UNKNOWN",
        r"status:? 404|model_?not_?found",
        "does not know the model. Check `model` and agents.{name}.defaultModel",
    ),
)


def failure(name: str, login: str, said: str) -> EvexError:
    for code, pattern, advice in _CAUSES:
        if re.search(pattern, said, re.IGNORECASE):
            return EvexError(code, f"{name} {advice.format(name=name, login=login)}. It said: {said}")
    return EvexError(
        "AGENT_FAILED", f"{name} failed. Read its stderr with get_turn_output, then try again. It said: {said}"
    )


def killed(name: str, number: int) -> EvexError:
    return EvexError(
        "AGENT_KILLED",
        f"{name} was ended from outside by signal {number} ({signal.strsignal(number)}). "
        "Check that the machine has enough memory, then continue the session.",
    )
