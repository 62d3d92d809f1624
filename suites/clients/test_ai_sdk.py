"""Requests of the Vercel AI SDK's shape: `streamText` streams, and `generateText` does not."""

import pytest

from llmconform.providers.core.exchange import Endpoint, Request
from llmconform.providers.core.jsonvalues import Json
from llmconform.suites.client import Client
from llmconform.suites.clients.agent import FILE_TOOLS, Agent, one_system_message
from llmconform.suites.clients.sizes import send_long_reply
from llmconform.suites.inputs.builders import system, text_parts, user, with_fields, with_usage
from llmconform.suites.inputs.prompts import HELLO

pytestmark = pytest.mark.asyncio


def by_reference(request: Request) -> Request:
    """Refers to earlier messages and reasoning by id, as it does in Responses."""

    def adapted(item: Json) -> Json:
        if item.get("type") in ("message", "reasoning") and item.get("id"):
            return {"type": "item_reference", "id": item["id"]}
        return {key: value for key, value in item.items() if key not in ("id", "status")}

    if request.endpoint is not Endpoint.RESPONSES:
        return request
    return with_fields(request, input=list(map(adapted, request.body["input"])))


@pytest.fixture
def agent(client: Client, stream: bool) -> Agent:
    in_messages = client.capabilities.dialect == "messages"

    def instructions(more: str) -> list[Json]:
        [message] = one_system_message(more)
        return [system(text_parts(message["content"])) if in_messages else message]

    eager = {"eager_input_streaming": True} if in_messages and stream else {}
    tools = [tool | {"function": tool["function"] | eager} for tool in FILE_TOOLS]
    params: Json = {"tool_choice": "auto", **with_usage(stream)}
    return Agent(client, params, by_reference, instructions, 4096 if in_messages else None, tools)


async def test_first_turn(agent: Agent) -> None:
    """A turn with tools is answered."""
    await agent.say_hello()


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


@pytest.mark.parametrize("stream", [True], ids=["stream"])
async def test_long_reply(agent: Agent) -> None:
    """A reply of over a thousand tokens is not cut."""
    await send_long_reply(agent)


from llmconform.suites.clients.sessions import *  # noqa: E402, F403  (last, to run last)
