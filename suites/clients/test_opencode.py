"""Requests of opencode's shape. Its own prompts are not copied."""

import pytest

from llmconform.providers.core.jsonvalues import Json
from llmconform.suites.client import Client
from llmconform.suites.clients.agent import Agent
from llmconform.suites.clients.sizes import send_long_reply
from llmconform.suites.inputs.builders import with_cache_marks, with_usage

pytestmark = [pytest.mark.asyncio, pytest.mark.dialects("chat", "messages")]

PROMPT_TOKENS = 7_000  # its own instructions and tools, before the user has said anything


@pytest.fixture
def agent(client: Client) -> Agent:
    params: Json = {"tool_choice": "auto", **with_usage(True)}
    return Agent(client, params, with_cache_marks, limit=32_000, prompt_size=PROMPT_TOKENS)


async def test_first_turn(agent: Agent) -> None:
    """A streamed turn with tools and a limit of 32,000 is answered."""
    await agent.say_hello()


async def test_task(agent: Agent) -> None:
    """A call is streamed, and its result is accepted and reaches the model."""
    await agent.do_task()


async def test_two_calls(agent: Agent) -> None:
    """The calls of one turn are answered together."""
    await agent.call_twice()


async def test_long_prompt(agent: Agent) -> None:
    """A prompt as long as its own is read whole."""
    await agent.send_long_prompt()


async def test_long_reply(agent: Agent) -> None:
    """A reply of over a thousand tokens is not cut."""
    await send_long_reply(agent)


from llmconform.suites.clients.sessions import *  # noqa: E402, F403  (last, to run last)
