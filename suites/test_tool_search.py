"""A tool search that the client runs, with which Codex loads its tools when they are needed."""

import pytest

from llmconform.harness.reply import Reply
from llmconform.suites.checks.prompt_delivery import grew, prompt_tokens
from llmconform.suites.checks.tool_calls import get_call, shows_tool
from llmconform.suites.checks.tool_search import (
    DEFERRED,
    SEARCH,
    past_search,
    require_tool_search,
    search_output,
)
from llmconform.suites.client import Client
from llmconform.suites.inputs.builders import native_turn, user
from llmconform.suites.inputs.prompts import FEW, PADDING

pytestmark = [pytest.mark.dialects("responses"), pytest.mark.feature("tools", "tool-search")]

ASK_SEARCH = 'Call tool_search with "moon".'
ASK_MOON = "Call moon_phase for today."


async def test_offered(client: Client, stream: bool) -> None:
    """A client's `tool_search` is accepted beside a deferred tool, and is shown to the model."""
    await require_tool_search(client, stream=stream)
    if not stream and await shows_tool(client, lambda text: SEARCH | {"description": text}) is None:
        client.inconclusive("input_tokens does not follow tool definitions")


async def test_round_trip(client: Client, stream: bool) -> None:
    """The model's search is a `tool_search_call`, which is accepted back with its output."""
    await require_tool_search(client, stream=stream)
    first = await get_call(client, ASK_SEARCH, SEARCH, stream=stream)
    calls = [item for item in first.reader.native_turn() if item.get("type") == "tool_search_call"]
    if len(calls) != len(first.calls) or not all(call.id for call in first.calls):
        client.inconclusive("no search was fit to send back")
    outputs = native_turn("assistant", *(search_output(call.id, DEFERRED) for call in first.calls))
    history = [user(ASK_SEARCH), first.as_history(), outputs]
    await client.chat(history, limit=16, tools=[SEARCH], optional=False, stream=stream)


@pytest.mark.parametrize("form", ["alone", "in-namespace"])
async def test_found_tool(client: Client, form: str) -> None:
    """A tool that only a `tool_search_output` declares is shown to the model."""
    await require_tool_search(client)

    async def after_finding(description: str) -> Reply:
        found = DEFERRED | {"description": description}
        if form == "in-namespace":
            found = {"type": "namespace", "name": "sky", "description": "Sky.", "tools": [found]}
        return await client.chat([user(ASK_MOON), past_search(found)], limit=FEW, tools=[SEARCH])

    short, long = await after_finding("Moon."), await after_finding("Moon." + PADDING)
    if grew(short, long):
        return
    if not await shows_tool(client, lambda text: SEARCH | {"description": text}):
        client.inconclusive("input_tokens does not follow the search's own definition either")
    message = f"input_tokens stayed at {prompt_tokens(long)} when a found tool's description grew"
    client.check(False, "prompt.tools-seen", message, long)
