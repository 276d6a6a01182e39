"""What the real CLIs make of their providers' errors, and the code that each gets."""

import asyncio

import pytest

from evex.agents.failures import failure
from evex.demo.script import cut_off, fail, reply, script

PER_MINUTE = "You exceeded your current quota, please check your plan and billing details. Please retry in 0.1s."
ANSWERS = {
    "claude": [
        ("AGENT_CONTEXT_FULL", fail(400, message="prompt is too long: 250000 tokens > 200000 maximum")),
        ("AGENT_MODEL_UNKNOWN", fail(403, message="Your organization does not have access to this model.")),
        ("AGENT_MODEL_UNKNOWN", fail(404)),
        ("AGENT_QUOTA_EXHAUSTED", fail(400, message="You're out of extra usage.")),
        ("AGENT_AUTH_FAILED", fail(403)),
        ("AGENT_QUOTA_EXHAUSTED", fail(400, message="Budget has been exceeded! Current cost: 10.2, Max budget: 10.0")),
    ],
    "codex": [
        ("AGENT_CONTEXT_FULL", fail(400, code="context_length_exceeded")),
        (
            "AGENT_MODEL_UNKNOWN",
            fail(400, message="This model is not supported when using Codex with a ChatGPT account."),
        ),
        ("AGENT_CONTEXT_FULL", fail(400, message="This model's maximum context length is 32768 tokens.")),
        ("AGENT_QUOTA_EXHAUSTED", fail(429, type="usage_limit_reached", plan_type="plus")),
        (
            "AGENT_REFUSED",
            fail(400, code="invalid_prompt", message="Flagged as potentially violating our usage policy."),
        ),
    ],
    "gemini": [
        ("AGENT_CONTEXT_FULL", fail(400, message="The input token count (2000000) exceeds the maximum allowed.")),
        ("AGENT_RATE_LIMITED", fail(429, message=PER_MINUTE)),
        ("AGENT_QUOTA_EXHAUSTED", fail(429, quota=True, message=PER_MINUTE)),
    ],
}


@pytest.mark.real
@pytest.mark.anyio
@pytest.mark.parametrize("agent", ANSWERS)
async def test_a_providers_error_gets_its_own_code(bridge, agent):
    turns = [bridge("delegate_task", agent=agent, prompt=script(step), wait_sec=120) for _, step in ANSWERS[agent]]
    errors = [result["error"] for result in await asyncio.gather(*turns)]
    assert [error["code"] for error in errors] == [code for code, _ in ANSWERS[agent]], errors


@pytest.mark.real
@pytest.mark.anyio
@pytest.mark.parametrize(
    ("agent", "reason", "code"),
    [
        ("claude", "max_tokens", "AGENT_ANSWER_CUT"),
        ("claude", "model_context_window_exceeded", "AGENT_CONTEXT_FULL"),
        ("claude", "refusal", "AGENT_REFUSED"),
        ("codex", "max_output_tokens", "AGENT_ANSWER_CUT"),
        *(("gemini", reason, "AGENT_ANSWER_CUT") for reason in ("MAX_TOKENS", "SAFETY", "RECITATION")),
    ],
)
async def test_an_answer_that_was_cut_off_is_no_success(bridge, agent, reason, code):
    result = await bridge("delegate_task", agent=agent, prompt=script(cut_off("The first half", reason)), wait_sec=120)
    assert (result["status"], result["error"]["code"]) == ("failed", code)
    assert agent != "gemini" or result["output"] == "The first half"


@pytest.mark.real
@pytest.mark.anyio
@pytest.mark.parametrize("agent", ANSWERS)
async def test_an_empty_answer_says_so(bridge, agent):
    result = await bridge(
        "delegate_task", agent=agent, prompt=script(reply(" \n" if agent == "codex" else "")), wait_sec=120
    )
    assert (
        result["error"]["code"] == "AGENT_ANSWER_EMPTY" if agent == "gemini" else "without a word" in result["warning"]
    )


@pytest.mark.parametrize(
    ("said", "code"),
    [
        ("Server is temporarily limiting requests (not your usage limit) (status 429)", "AGENT_RATE_LIMITED"),
        ("You're out of usage credits (status 429)", "AGENT_QUOTA_EXHAUSTED"),
        ("Your usage allocation has been disabled by your admin (status 429)", "AGENT_QUOTA_EXHAUSTED"),
        ("OAuth session expired and could not be refreshed", "AGENT_AUTH_FAILED"),
        ("Your workspace is out of credits.", "AGENT_QUOTA_EXHAUSTED"),
        ("You hit your spend cap set in your workspace.", "AGENT_QUOTA_EXHAUSTED"),
        ("Selected model is at capacity. Please try a different model.", "AGENT_RATE_LIMITED"),
        ("Codex ran out of room in the model's context window.", "AGENT_CONTEXT_FULL"),
        ("This request appears to violate our Usage Policy", "AGENT_REFUSED"),
        ("API Error: 400 Output blocked by content filtering policy (status 400)", "AGENT_REFUSED"),
        (
            "The response was filtered due to the prompt triggering Azure OpenAI's content management policy.",
            "AGENT_REFUSED",
        ),
        ("API Error: 400 The provided model identifier is invalid. (status 400)", "AGENT_MODEL_UNKNOWN"),
        ("Invalid model name passed in model=gpt-9. Call `/v1/models`", "AGENT_MODEL_UNKNOWN"),
        ("[API Error: API key expired. Please renew the API key.]", "AGENT_AUTH_FAILED"),
        ("Disk quota exceeded (os error 122)", "AGENT_FAILED"),
        ("ENOENT: no such file or directory, open 'src/rate_limit.ts'", "AGENT_FAILED"),
    ],
)
def test_the_words_of_logins_that_tests_cannot_have(said, code):
    assert failure("agent", "log in", said).code == code


def test_stderr_is_shown_and_not_judged():
    error = failure("agent", "log in", "", stderr="hook: unauthorized, rate limit")
    assert (error.code, error.message.endswith("hook: unauthorized, rate limit")) == ("AGENT_FAILED", True)
