"""Requests of opencode's shape. The words are ours."""

import pytest

from llmconform.suites.client import Client
from llmconform.suites.clients.agent import Agent
from llmconform.suites.inputs.blocks import with_cache_marks
from llmconform.suites.inputs.builders import system, with_usage

pytestmark = [pytest.mark.asyncio, pytest.mark.dialects("chat", "messages")]

PROMPT_TOKENS = 7_000  # its own instructions and tools, before the user has said anything


@pytest.fixture
def agent(client: Client) -> Agent:
    return Agent(
        client,
        lambda more: [system(f"You help with a project's files. {more}Keep your answers short.")],
        params={"tool_choice": "auto", **with_usage(True)},
        limit=32_000,
        dress=with_cache_marks,
    )


async def test_first_turn(agent: Agent) -> None:
    """A streamed turn with tools and a limit of 32,000 is answered."""
    await agent.greet()


async def test_task(agent: Agent) -> None:
    """A call is streamed, and its result is accepted and reaches the model."""
    await agent.do_task()


async def test_two_calls(agent: Agent) -> None:
    """The calls of one turn are answered together."""
    await agent.call_twice()


async def test_long_prompt(agent: Agent) -> None:
    """A prompt as long as its own is read whole."""
    await agent.send_long_prompt(PROMPT_TOKENS)
