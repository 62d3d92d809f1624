"""Requests of the Vercel AI SDK's shape: `streamText` streams, and `generateText` does not."""

import pytest

from llmconform.providers.jsonvalues import Json
from llmconform.suites.client import Client
from llmconform.suites.clients.agent import FILE_TOOLS, Agent
from llmconform.suites.inputs.builders import system, text_parts, with_usage

pytestmark = [pytest.mark.asyncio, pytest.mark.dialects("chat", "messages")]


@pytest.fixture
def agent(client: Client, stream: bool) -> Agent:
    in_messages = client.habits.dialect == "messages"

    def instructions(more: str) -> list[Json]:
        text = f"You help with a project's files. {more}Keep your answers short."
        return [system(text_parts(text) if in_messages else text)]

    eager = {"eager_input_streaming": True} if in_messages and stream else {}
    tools = [tool | {"function": tool["function"] | eager} for tool in FILE_TOOLS]
    params: Json = {"tool_choice": "auto", **with_usage(stream)}
    return Agent(client, instructions, params, limit=4096 if in_messages else None, tools=tools)


async def test_first_turn(agent: Agent) -> None:
    """A turn with tools is answered."""
    await agent.greet()


async def test_task(agent: Agent) -> None:
    """A call is made, and its result is accepted and reaches the model."""
    await agent.do_task()


async def test_two_calls(agent: Agent) -> None:
    """The calls of one turn are answered together."""
    await agent.call_twice()
