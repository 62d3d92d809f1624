"""Tells a server that drops part of a prompt from a model that overlooks it."""

from collections.abc import Callable
from typing import Any

from llmconform.harness.quoting import show
from llmconform.harness.reply import Reply
from llmconform.providers.core.jsonvalues import Json
from llmconform.suites.checks.chance import TOSSES, Draw, Suspicion, recurring
from llmconform.suites.client import Client
from llmconform.suites.inputs.builders import user
from llmconform.suites.inputs.prompts import CODE_WORD, FACT, FEW, HELLO, PADDING

Conversation = Callable[[str], list[Json]]  # puts the given text in the place under test

PADDING_WORDS = len(PADDING.split())


def prompt_tokens(reply: Reply) -> int | None:
    """With its cached tokens, where a server has plainly left them out, against another rule."""
    if not reply.usage or (counted := reply.usage.prompt_tokens) is None:
        return None
    cached = reply.usage.cached_tokens or 0
    return counted + cached if cached > counted else counted


def grew(short: Reply, long: Reply) -> bool:
    return (prompt_tokens(long) or 0) > (prompt_tokens(short) or 0)


async def uncounted(client: Client, conversation: Conversation, **params: Any) -> Suspicion | Draw:
    """Whether `prompt_tokens` keeps still when the text in the place under test grows.

    A gateway's back ends may count differently, so the padding has to show in good part.
    """

    async def ask(prompt: list[Json]) -> Reply:
        return await client.chat(prompt, limit=FEW, **params)

    async def draw() -> Suspicion | Draw:
        short, long = await ask(conversation(FACT)), await ask(conversation(FACT + PADDING))
        before, after = prompt_tokens(short), prompt_tokens(long)
        if (after or 0) - (before or 0) > PADDING_WORDS / 2:
            return Draw.SOUND
        if not after:
            client.inconclusive("the reply had no usage to tell the model from its server")
        message = f"{PADDING_WORDS} more words took prompt_tokens from {before} to {after}"
        return Suspicion(None, "prompt.complete", message, long)

    return await recurring(draw, TOSSES)


async def counts_prompts(client: Client) -> bool:
    """Whether `prompt_tokens` follows a plain user message, and so is evidence of anything."""
    short = await client.chat([user(HELLO)], limit=FEW)
    return grew(short, await client.chat([user(HELLO + PADDING)], limit=FEW))


async def check_recall(client: Client, conversation: Conversation, **params: Any) -> None:
    """Hides a fact in a conversation. If the model misses it, token counts say who is at fault."""
    reply = await client.chat(conversation(FACT), limit=12, **params)
    recalled = CODE_WORD in reply.text.lower()
    if not recalled:
        found = await uncounted(client, conversation, **params | {"stream": False})
        if isinstance(found, Suspicion):
            if not await counts_prompts(client):
                client.inconclusive("the model missed the fact, and prompt_tokens cannot say why")
            client.check(False, found.rule, found.message, found.reply)
            return
    check_follows(client, recalled, show(CODE_WORD), reply)


def check_follows(client: Client, holds: bool, wanted: str, reply: Reply) -> None:
    """Scores the model, never its server."""
    came = show(reply.calls[0].arguments if reply.calls else reply.text)
    client.check(holds, "model.follows-prompt", f"expected {wanted}, got {came}", reply)
