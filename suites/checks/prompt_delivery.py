"""Tells a server that drops part of a prompt from a model that overlooks it."""

from collections.abc import Callable
from typing import Any

from llmconform.harness.quoting import show
from llmconform.harness.reply import Reply
from llmconform.providers.jsonvalues import Json
from llmconform.suites.client import Client
from llmconform.suites.inputs.builders import user
from llmconform.suites.inputs.prompts import CODE_WORD, FACT, FEW, HELLO, PADDING

Conversation = Callable[[str], list[Json]]  # puts the given text in the place under test


def prompt_tokens(reply: Reply) -> int | None:
    return reply.usage.prompt_tokens if reply.usage else None


def grew(short: Reply, long: Reply) -> bool:
    return (prompt_tokens(long) or 0) > (prompt_tokens(short) or 0)


async def counts_prompts(client: Client) -> bool:
    """Whether `prompt_tokens` follows a plain user message, and so is evidence of anything."""
    short = await client.chat([user(HELLO)], limit=FEW)
    return grew(short, await client.chat([user(HELLO + PADDING)], limit=FEW))


async def check_recall(client: Client, conversation: Conversation, **params: Any) -> None:
    """Hides a fact in a conversation. If the model misses it, token counts say who is at fault."""
    reply = await client.chat(conversation(FACT), limit=12, **params)
    recalled = CODE_WORD in reply.text.lower()
    if not recalled:
        plain: Json = params | {"stream": False}
        short = await client.chat(conversation(FACT), limit=FEW, **plain)
        long = await client.chat(conversation(FACT + PADDING), limit=FEW, **plain)
        if not grew(short, long) and await counts_prompts(client):
            message = f"prompt_tokens stayed at {prompt_tokens(long)} when the message grew"
            client.check(False, "prompt.complete", message, long)
            return
    check_follows(client, recalled, show(CODE_WORD), reply)


def check_follows(client: Client, holds: bool, wanted: str, reply: Reply) -> None:
    """Scores the model, never its server."""
    came = show(reply.calls[0].arguments if reply.calls else reply.text)
    client.check(holds, "model.follows-prompt", f"expected {wanted}, got {came}", reply)
