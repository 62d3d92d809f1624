"""Requests of Claude Code's shape. Its own prompts are not copied."""

import json
from dataclasses import replace

import pytest

from llmconform.providers.core.exchange import Request
from llmconform.providers.core.jsonvalues import Json
from llmconform.suites.client import OMIT, Client
from llmconform.suites.clients.agent import Agent
from llmconform.suites.clients.sizes import send_long_reply, send_result_in_parts
from llmconform.suites.inputs.agent_fields import CLEAR_THINKING, with_tool_reference
from llmconform.suites.inputs.builders import cached, system, text_parts, user, with_cache_marks
from llmconform.suites.inputs.prompts import HELLO
from llmconform.suites.inputs.schemas import STRING, json_schema, record

pytestmark = [pytest.mark.asyncio, pytest.mark.dialects("messages")]

PROMPT_TOKENS = 16_000  # its own instructions and tools, before the user has said anything
SESSION = json.dumps({"device_id": "0" * 64, "account_uuid": "", "session_id": "0" * 32})
THINKING: Json = {
    "thinking": {"type": "adaptive"},
    "output_config": {"effort": "medium"},
    "context_management": CLEAR_THINKING,
}


def knows_model(client: Client) -> bool:
    """Returns whether Claude Code adapts to the model. It takes any other for the newest."""
    return "claude" in client.model.lower()


@pytest.fixture
def agent(client: Client) -> Agent:
    def instructions(more: str) -> list[Json]:
        blocks = text_parts("Session: a conformance check.", f"{more}Keep your answers short.")
        return [system([blocks[0], cached("You help with a project's files."), blocks[1]])]

    def adapt(request: Request) -> Request:
        return replace(with_cache_marks(request), path=f"{request.path}?beta=true")

    params: Json = {"stream": True, "temperature": OMIT, "user": SESSION}
    params |= {} if knows_model(client) else THINKING
    return Agent(client, params, adapt, instructions, limit=32_000, prompt_size=PROMPT_TOKENS)


async def test_first_turn(agent: Agent) -> None:
    """Adaptive thinking, cache marks, context management and a limit of 32,000 are accepted."""
    await agent.say_hello()


async def test_task(agent: Agent) -> None:
    """A call is streamed, and its result is accepted and reaches the model."""
    await agent.do_task()


async def test_two_calls(agent: Agent) -> None:
    """The calls of one turn are answered in one message."""
    await agent.call_twice()


async def test_system_in_messages(agent: Agent) -> None:
    """A reminder with the role `system` is accepted after the user's message."""
    messages = [user(HELLO), system(text_parts("The user is in a hurry."))]
    await agent.turn(messages, optional=knows_model(agent.client))


async def test_title(agent: Agent) -> None:
    """A side request, with no tools and a JSON schema, gets its JSON."""
    off = dict.fromkeys(THINKING, OMIT)
    title = json_schema(record(title=STRING))
    prompt = [user("Give a title of three words to a session about tides.")]
    await agent.turn(prompt, tools=[], response_format=title, **off)


async def test_long_prompt(agent: Agent) -> None:
    """A prompt as long as its own is read whole."""
    await agent.send_long_prompt()


async def test_long_reply(agent: Agent) -> None:
    """A reply of over a thousand tokens is not cut."""
    await send_long_reply(agent)


async def test_result_in_parts(agent: Agent) -> None:
    """A result in several parts, as an MCP tool gives, is accepted and reaches the model."""
    await send_result_in_parts(agent)


async def test_tool_search(agent: Agent) -> None:
    """A `tool_reference`, with which its tool search loads a deferred tool, is accepted."""
    search = with_tool_reference("Logs.")
    await agent.turn(search["prompt"], tools=[*agent.tools, *search["tools"]], brief=True)


from llmconform.suites.clients.sessions import *  # noqa: E402, F403  (last, to run last)
