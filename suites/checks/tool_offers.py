"""Checks that a tool reaches the model from an unusual place, by the tokens of its description."""

from collections.abc import Callable

from llmconform.providers.core.jsonvalues import Json
from llmconform.suites.checks.chance import COIN_REPEATS, Observation, Symptom, report, reproduce
from llmconform.suites.checks.prompt_delivery import LEAST_GAIN, tokens_added
from llmconform.suites.client import Client
from llmconform.suites.inputs.builders import tool
from llmconform.suites.inputs.prompts import FEW, HELLO, PADDING
from llmconform.suites.inputs.schemas import record

Offer = Callable[[str], Json]  # gives the parameters of `client.chat`, for a tool's description
# An agent's own tools and those of a few MCP servers. Some templates take 40 tokens for each.
MANY_TOOLS = [
    tool(f"mcp__crm__{verb}{noun}", record()) for verb in "abcdef" for noun in "klmnopqrst"
]


def _after(others: list[Json]) -> Offer:
    return lambda text: {
        "prompt": HELLO,
        "tools": [*others, tool("log", record(), description=text)],
    }


async def check_tool_shown(client: Client, words: str, offer: Offer) -> None:
    """Reports a tool whose description adds no prompt tokens, where an ordinary tool's does."""

    async def gain(offering: Offer) -> int:
        texts = ("Logs.", f"Logs.{PADDING}")
        return tokens_added(
            *[await client.chat(**offering(text), limit=FEW, optional=True) for text in texts]
        )

    async def observe() -> Symptom | Observation:
        if (added := await gain(offer)) > LEAST_GAIN:
            return Observation.HEALTHY
        evidence = client.log.replies[-1]
        if (usual := await gain(_after([]))) <= LEAST_GAIN:
            return Observation.HEALTHY  # the count says nothing about tools
        message = f"a description that adds {usual} tokens to a lone tool added {added} to {words}"
        return Symptom("prompt.tools-seen", message, evidence)

    report(client, await reproduce(observe, COIN_REPEATS))


async def check_last_tool_shown(client: Client) -> None:
    await check_tool_shown(client, f"the last of {len(MANY_TOOLS)}", _after(MANY_TOOLS[1:]))
