"""Requests of the Vercel AI SDK's shape: `streamText` streams, and `generateText` does not."""

from dataclasses import replace

import pytest

from llmconform.providers.core.exchange import Endpoint, Request
from llmconform.providers.core.jsonvalues import Json
from llmconform.suites.client import Client
from llmconform.suites.clients.agent import FILE_TOOLS, Agent
from llmconform.suites.inputs.builders import system, text_parts, user, with_usage
from llmconform.suites.inputs.prompts import HELLO

pytestmark = pytest.mark.asyncio


def by_reference(request: Request) -> Request:
    """In Responses it trusts the server to have stored its messages and reasoning."""

    def dressed(item: Json) -> Json:
        if item.get("type") in ("message", "reasoning") and item.get("id"):
            return {"type": "item_reference", "id": item["id"]}
        return {key: value for key, value in item.items() if key not in ("id", "status")}

    if request.endpoint is not Endpoint.RESPONSES:
        return request
    items = list(map(dressed, request.body["input"]))
    return replace(request, body=request.body | {"input": items})


@pytest.fixture
def agent(client: Client, stream: bool) -> Agent:
    in_messages = client.capabilities.dialect == "messages"

    def instructions(more: str) -> list[Json]:
        text = f"You help with a project's files. {more}Keep your answers short."
        return [system(text_parts(text) if in_messages else text)]

    eager = {"eager_input_streaming": True} if in_messages and stream else {}
    tools = [tool | {"function": tool["function"] | eager} for tool in FILE_TOOLS]
    params: Json = {"tool_choice": "auto", **with_usage(stream)}
    return Agent(client, instructions, params, 4096 if in_messages else None, tools, by_reference)


async def test_first_turn(agent: Agent) -> None:
    """A turn with tools is answered."""
    await agent.greet()


async def test_task(agent: Agent) -> None:
    """A call is made, and its result is accepted and reaches the model."""
    await agent.do_task()


async def test_two_calls(agent: Agent) -> None:
    """The calls of one turn are answered together."""
    await agent.call_twice()


@pytest.mark.dialects("responses")
async def test_next_turn(agent: Agent) -> None:
    """An earlier answer is accepted as an `item_reference`."""
    first = await agent.turn([user(HELLO)])
    await agent.turn([user(HELLO), first.as_history(), user("Again.")])
