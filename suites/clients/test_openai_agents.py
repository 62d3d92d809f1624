"""Requests of the OpenAI Agents SDK's shape: `Runner.run` is plain, and `run_streamed` is not."""

import pytest

from llmconform.providers.core.exchange import Request
from llmconform.providers.core.jsonvalues import Json
from llmconform.suites.checks.limits import get_answer
from llmconform.suites.client import OMIT, Client
from llmconform.suites.clients.agent import Agent
from llmconform.suites.clients.sizes import send_long_reply
from llmconform.suites.inputs.builders import tool, with_fields
from llmconform.suites.inputs.schemas import STRING, json_schema, one_of, record

pytestmark = [pytest.mark.asyncio, pytest.mark.dialects("responses")]


def strict_tool(name: str, argument: str, description: str) -> Json:
    """Returns a tool as `@function_tool` writes it."""
    schema = record(**{argument: STRING | {"title": argument.title()}}) | {"title": f"{name}_args"}
    return tool(name, schema, description=description, strict=True)


TOOLS = [
    strict_tool("read_file", "path", "Gives the text of a file."),
    strict_tool("run_shell", "command", "Runs a shell command."),
]


def adapt(request: Request) -> Request:
    """Moves the system message to `instructions`."""
    first, *rest = request.body["input"]
    return with_fields(request, instructions=first["content"], input=rest)


@pytest.fixture
def agent(client: Client, stream: bool) -> Agent:
    return Agent(client, {"temperature": OMIT, "include": [], "stream": stream}, adapt, tools=TOOLS)


async def test_first_turn(agent: Agent) -> None:
    """A turn with strict tools is answered."""
    await agent.say_hello()


async def test_instructions(agent: Agent) -> None:
    """The agent's `instructions` reach the model."""
    await agent.check_instructions()


async def test_task(agent: Agent) -> None:
    """A call is made, and is accepted back with its result and any reasoning."""
    await agent.do_task()


async def test_two_calls(agent: Agent) -> None:
    """The calls of one turn are answered together."""
    await agent.call_twice()


async def test_output_type(client: Client, stream: bool) -> None:
    """An agent with an `output_type` gets JSON of that type."""
    schema = json_schema(record(tide=one_of("high", "low")))
    await get_answer(client, "How is the tide?", response_format=schema, stream=stream)


@pytest.mark.parametrize("stream", [True], ids=["stream"])
async def test_long_reply(agent: Agent) -> None:
    """A reply of over a thousand tokens is not cut."""
    await send_long_reply(agent)


from llmconform.suites.clients.sessions import *  # noqa: E402, F403  (last, to run last)
