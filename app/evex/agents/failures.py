"""Turns what a CLI said as it failed into an error that a caller can act on."""

import re
import signal

from evex.core.errors import EvexError

# The first match wins, so words come before the HTTP statuses, which are written into the text as `status 401`.
_SIGNS = (
    ("AGENT_QUOTA_EXHAUSTED", r"quota exhausted"),
    # These also speak of a quota or a usage limit.
    ("AGENT_RATE_LIMITED", r"temporarily limiting requests|model is at capacity|retry in [\d.]+m?s"),
    (
        "AGENT_QUOTA_EXHAUSTED",
        r"(?<!disk )quota exceeded|(exceeded|exhausted) your .{0,20}(quota|capacity)|insufficient_quota"
        r"|credit balance|billing_error|usage limit|hit your .{0,20}(limit|spend cap)"
        r"|out of (usage credits|credits|extra usage)|allocation has been disabled|status:? 402"
        r"|budget has been exceeded|exceededbudget",
    ),
    (
        "AGENT_CONTEXT_FULL",
        r"prompt is too long|conversation too long|context.length.exceeded|(exceeds|room in) .{0,20}context window"
        r"|input token count .{0,20}exceeds|too long for the model|reached its context window"
        r"|maximum context length",
    ),
    ("AGENT_REFUSED", r"violat\w+ our usage polic|stop reason: refusal|content (filtering|management) policy"),
    ("AGENT_ANSWER_CUT", r"output token maximum|incomplete response"),
    ("AGENT_ANSWER_EMPTY", r"returned an empty response"),
    (
        "AGENT_MODEL_UNKNOWN",
        r"model_?not_?found|not supported when using codex|access to (the |this |that )?model"
        r"|invalid model name|model identifier is invalid",
    ),
    (
        "AGENT_AUTH_FAILED",
        r"status:? 40[13]|unauthorized|unauthenticated|not logged in|(invalid|incorrect) api key"
        r"|api key (not valid|expired)|(log|sign) in again|run /login|oauth (session|token) .{0,10}(expired|revoked)",
    ),
    # A file such as rate_limit.ts does not count.
    ("AGENT_RATE_LIMITED", r"status:? 429|rate.limit(?!\w*\.\w)|too many requests"),
    ("AGENT_MODEL_UNKNOWN", r"status:? 404"),
)
_ADVICE = {
    "AGENT_QUOTA_EXHAUSTED": "has used up its quota. Use another agent, or try again when it resets",
    "AGENT_RATE_LIMITED": "is rate limited. Use another agent, or continue the session later",
    "AGENT_MODEL_UNKNOWN": "does not know the model, or may not use it. Check `model` and agents.{name}.defaultModel",
    "AGENT_AUTH_FAILED": "has no valid login. Have the user {login}, or name an API key in agents.{name}.provider",
    "AGENT_CONTEXT_FULL": "has more text than its model takes. Start a new session with a shorter prompt",
    "AGENT_REFUSED": "was refused by its provider's usage policy. Reword the task in a new session",
    "AGENT_ANSWER_CUT": "was cut off, so its output is not whole. Continue the session and ask for the rest",
    "AGENT_ANSWER_EMPTY": "got no answer from its model. Continue the session, or use another agent",
    "AGENT_FAILED": "failed. Read its stderr with get_turn_output",
}


def failure(name: str, login: str, error: str, *, stderr: str = "") -> EvexError:
    """Only the CLI's own `error` is judged. `stderr` is only shown, since it may hold any program's words."""
    code = next((code for code, sign in _SIGNS if re.search(sign, error, re.IGNORECASE)), "AGENT_FAILED")
    return EvexError(code, f"{name} {_ADVICE[code].format(name=name, login=login)}. It said: {stderr}{error}")


def killed(name: str, number: int) -> EvexError:
    return EvexError(
        "AGENT_KILLED",
        f"{name} was ended from outside by signal {number} ({signal.strsignal(number)}). "
        "Check that the machine has enough memory, then continue the session.",
    )
