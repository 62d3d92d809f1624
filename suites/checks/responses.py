"""Tells a server that drops part of a Responses request from a model that overlooks it."""

from collections.abc import Awaitable, Callable

from llmconform.harness.quoting import show
from llmconform.harness.reply import Reply
from llmconform.providers.core.jsonvalues import Json
from llmconform.suites.checks.prompt_delivery import (
    check_follows,
    counts_prompts,
    grew,
    prompt_tokens,
)
from llmconform.suites.client import Client
from llmconform.suites.inputs.builders import record, tool
from llmconform.suites.inputs.prompts import (
    CODE_WORD,
    FACT,
    FEW,
    HELLO,
    PADDING,
)


async def check_carried(client: Client, ask: Callable[[str], Awaitable[Reply]], rule: str) -> None:
    """`ask` puts a fact in the place under test. Token counts say who is at fault for a miss."""
    reply = await ask(FACT)
    recalled = CODE_WORD in reply.text.lower()
    if not recalled:
        long = await ask(FACT + PADDING)
        if reply.usage and not grew(reply, long) and await counts_prompts(client):
            message = f"input_tokens stayed at {prompt_tokens(long)} when that text grew"
            client.check(False, rule, message, long)
            return
    check_follows(client, recalled, show(CODE_WORD), reply)


async def shows_tool(client: Client, described: Callable[[str], Json]) -> bool | None:
    """Checks a kind of tool, which `described` makes from a description. None if it cannot tell."""

    async def counts_description(made: Callable[[str], Json]) -> bool:
        texts = ("Logs.", "Logs." + PADDING)
        return grew(*[await client.chat(HELLO, limit=FEW, tools=[made(text)]) for text in texts])

    if await counts_description(described):
        return True
    evidence = client.log.replies[-1]
    if not await counts_description(lambda text: tool("log", record(), description=text)):
        return None
    message = "a longer description added no tokens, as it does in a function tool"
    client.check(False, "prompt.tools-seen", message, evidence)
    return False
