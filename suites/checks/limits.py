"""Checks where a reply ends, against the same reply left to run on."""

from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any

from llmconform.harness.reply import Reply
from llmconform.harness.sending.capabilities import has_reasoning
from llmconform.harness.wording import show
from llmconform.providers.core.jsonvalues import Json
from llmconform.suites.checks.chance import Observation, Symptom, report, reproduce
from llmconform.suites.client import Client, Prompt

Ask = Callable[..., Awaitable[Reply]]  # sends one greedy request, given its further arguments

LIMIT_TOKENS = 6  # the limit that should cut a reply
SHORTEST_TEXT = 8  # characters, for a stop string to fit inside
ABSENT_STOP = "§§"  # which no model writes
TEXT_CHANGED = "the model's text changed between requests"


def exactly(client: Client, tokens: int) -> Json:
    """Returns the parameter for a token limit with no reasoning budget added."""
    return client.capabilities.exact_limit(tokens)


def completion_tokens(reply: Reply) -> int:
    return (reply.usage and reply.usage.completion_tokens) or 0


def answer_tokens(client: Client, reply: Reply) -> int | None:
    """Returns the completion tokens without reasoning, or None if usage does not tell."""
    thinks = has_reasoning(reply) or client.capabilities.thinking_tokens
    if not reply.usage or (thinks and not reply.usage.reasoning_tokens):
        return None
    return (reply.usage.completion_tokens or 0) - (reply.usage.reasoning_tokens or 0)


async def get_answer(client: Client, prompt: Prompt, **params: Any) -> Reply:
    """Returns a finished answer or ends the case, since rules cannot judge part of a document."""
    reply = await client.chat(prompt, **params)
    if any(choice.refusal for choice in reply.choices) or reply.calls:
        client.inconclusive("the model gave no answer")
    if reply.finish_reason in ("length", "content_filter"):
        client.inconclusive("the reply was cut short")
    return reply


def middle_stop(text: str) -> str:
    """Returns a stop string that begins inside a token of `text`, and usually spans several."""
    text = text.strip()
    return text[len(text) // 2 :].lstrip()[:7].rstrip()


def partial_stop(text: str) -> str:
    """Returns a stop string that the end of `text` begins, but does not complete."""
    return text.rstrip()[-4:] + ABSENT_STOP


async def check_limit(client: Client, ask: Ask, field: str) -> None:
    """Reports a reply that finishes with `stop`, though a higher limit continues it."""

    async def observe() -> Symptom | Observation:
        short = await ask(**{field: LIMIT_TOKENS})
        if short.finish_reason != "stop":
            return Observation.HEALTHY
        long = await ask(**{field: LIMIT_TOKENS + 16})
        if long.text == short.text:
            client.inconclusive("the model stopped before the limit")
        if not long.text.startswith(short.text):
            return Observation.UNCLEAR
        message = f'expected "length" after {field}={LIMIT_TOKENS} cut the text, got "stop"'
        return Symptom("limit.reported", message, short, signature=(short.text, long.text))

    report(client, await reproduce(observe), TEXT_CHANGED)


async def check_stop(client: Client, ask: Ask, choose: Callable[[str], str | list[str]]) -> None:
    """Checks stop strings that `choose` takes from the model's own text, so that it meets them."""

    async def observe() -> Symptom | Observation:
        whole = await ask()
        if len(whole.text.strip()) < SHORTEST_TEXT:
            client.inconclusive("the reply was too short to stop in")
        cut = await ask(stop=choose(whole.text))
        if any(choice.reasoning and not choice.text for choice in cut.choices):
            client.inconclusive("the stop sequence came up in the model's reasoning")
        return _judge_stop(whole.text, cut)

    report(client, await reproduce(observe), TEXT_CHANGED)


def _judge_stop(whole: str, cut: Reply) -> Symptom | Observation:
    if any(stop in cut.text for stop in cut.asked.stops):
        return Observation.HEALTHY  # for this check, as it breaks a rule of its own
    stop = min(cut.asked.stops, key=lambda stop: len(whole.partition(stop)[0]))
    before, hit, after = whole.partition(stop)
    wanted, got = before.strip(), cut.text.strip()
    mismatch = f"expected the text to end {show(wanted[-30:])}, got {show(got[-30:])}"
    symptom = partial(Symptom, reply=cut, signature=(whole, got))
    if got == wanted:
        if hit and cut.finish_reason == "length":
            return symptom("stop.ends-text", 'expected "stop", got "length"')
        return Observation.HEALTHY
    if wanted.startswith(got):
        return symptom("stop.keeps-text", mismatch)
    leaked_its_start = (before + hit).strip().startswith(got)
    ran_on = (before + after).strip() == got
    if hit and (leaked_its_start or ran_on):
        return symptom("stop.ends-text", mismatch)
    return Observation.UNCLEAR
