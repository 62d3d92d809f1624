"""Tells a server that drops part of a prompt from a model that overlooks it.

A case puts `FACT` in the place under test. If the model misses it, the request is sent again with
padding after the fact. A server that passes that place on then counts more prompt tokens.
"""

from collections.abc import Awaitable, Callable
from typing import Any

from llmconform.harness.quoting import show
from llmconform.harness.reply import Reply
from llmconform.providers.core.jsonvalues import Json
from llmconform.suites.checks.chance import COIN_REPEATS, Observation, Symptom, report, reproduce
from llmconform.suites.client import Client
from llmconform.suites.inputs.builders import user
from llmconform.suites.inputs.prompts import CODE_WORD, FACT, FEW, HELLO, PADDING, PADDING_WORDS

LEAST_GAIN = PADDING_WORDS / 2  # tokens; less could come from back ends that count differently
COUNT_CHANGED = "prompt_tokens changed between equal requests"


def prompt_tokens(reply: Reply) -> int | None:
    """Returns the prompt's count, adding cached tokens where the server plainly left them out."""
    if not reply.usage or (counted := reply.usage.prompt_tokens) is None:
        return None
    cached = reply.usage.cached_tokens or 0
    return counted + cached if cached > counted else counted


def tokens_added(short: Reply, long: Reply) -> int:
    return (prompt_tokens(long) or 0) - (prompt_tokens(short) or 0)


def grew(short: Reply, long: Reply) -> bool:
    return tokens_added(short, long) > 0


async def counts_prompts(client: Client) -> bool:
    """Returns whether `prompt_tokens` follows a plain user message, and so is evidence at all."""
    short = await client.chat([user(HELLO)], limit=FEW)
    return grew(short, await client.chat([user(HELLO + PADDING)], limit=FEW))


async def find_uncounted(
    client: Client, messages: list[Json], **params: Any
) -> Symptom | Observation:
    """Returns a symptom if padding the `FACT` in `messages` keeps adding too few prompt tokens."""

    async def observe() -> Symptom | Observation:
        short = await client.chat(messages, limit=FEW, **params)
        long = await client.chat(_padded(messages), limit=FEW, **params)
        if tokens_added(short, long) > LEAST_GAIN:
            return Observation.HEALTHY
        before, after = prompt_tokens(short), prompt_tokens(long)
        if not after:
            client.inconclusive("the reply had no usage to tell the model from its server")
        message = f"{PADDING_WORDS} more words took prompt_tokens from {before} to {after}"
        return Symptom("prompt.complete", message, long)

    return await reproduce(observe, COIN_REPEATS)


def _padded(value: Any) -> Any:
    """Returns a copy of a JSON value, with `PADDING` after `FACT` wherever that is."""
    if isinstance(value, dict):
        return {key: _padded(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_padded(item) for item in value]
    return value.replace(FACT, FACT + PADDING) if isinstance(value, str) else value


async def check_recall(client: Client, messages: list[Json], **params: Any) -> None:
    """Checks that the `FACT` in `messages` reaches the model."""
    reply = await client.chat(messages, limit=12, **params)
    recalled = CODE_WORD in reply.text.lower()
    if not recalled:
        found = await find_uncounted(client, messages, **params | {"stream": False})
        if isinstance(found, Symptom) and not await counts_prompts(client):
            client.inconclusive("the model missed the fact, and prompt_tokens cannot say why")
        if report(client, found):
            return
    check_follows(client, recalled, show(CODE_WORD), reply)


async def check_carried(client: Client, ask: Callable[[str], Awaitable[Reply]], rule: str) -> None:
    """Checks that a fact reaches the model from where `ask` puts it in a Responses request."""
    reply = await ask(FACT)
    recalled = CODE_WORD in reply.text.lower()
    if not recalled:
        long = await ask(FACT + PADDING)
        if reply.usage and not grew(reply, long) and await counts_prompts(client):
            message = f"input_tokens stayed at {prompt_tokens(long)} when that text grew"
            client.check(False, rule, message, long)
            return
    check_follows(client, recalled, show(CODE_WORD), reply)


def check_follows(client: Client, holds: bool, wanted: str, reply: Reply) -> None:
    """Scores the model, never its server."""
    got = show(reply.calls[0].arguments if reply.calls else reply.text)
    client.check(holds, "model.follows-prompt", f"expected {wanted}, got {got}", reply)
