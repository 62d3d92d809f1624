"""What users of the official `openai` package get: its helpers are run on the captured bytes."""

from typing import Literal

import pytest
from pydantic import BaseModel

from llmconform.providers.core.jsonvalues import Json
from llmconform.suites.checks.limits import get_answer
from llmconform.suites.checks.sdk import check_sdk
from llmconform.suites.checks.tool_calls import get_call
from llmconform.suites.client import Client
from llmconform.suites.inputs.builders import with_usage
from llmconform.suites.inputs.prompts import ASK_TIME, HELLO, SENTENCE, TIME, repeat
from llmconform.suites.inputs.schemas import json_schema

pytestmark = pytest.mark.dialects("chat")


class Boat(BaseModel):
    hull: Literal["wood", "steel"]
    afloat: bool


class Harbour(BaseModel):
    flagship: Boat
    tide: Literal["high", "low"] | None


def as_tool(model: type[BaseModel]) -> Json:
    from openai import pydantic_function_tool  # slow, and every run collects this file

    return dict(pydantic_function_tool(model, name=f"log_{model.__name__.lower()}"))


@pytest.mark.quick("stream")
async def test_text(client: Client, stream: bool) -> None:
    """The helpers return the text, under the role `assistant`."""
    check_sdk(client, await client.chat(repeat(SENTENCE), stream=stream))


@pytest.mark.feature("n", "stream-usage")
async def test_several_choices(client: Client) -> None:
    """`stream()` sorts interleaved choices, and copes with the usage chunk."""
    check_sdk(client, await client.chat(HELLO, limit=8, n=2, temperature=1, **with_usage(True)))


@pytest.mark.feature("tools")
async def test_tool_call(client: Client, stream: bool) -> None:
    """The helpers return a call that can be run and sent back."""
    check_sdk(client, await get_call(client, ASK_TIME, TIME, stream=stream))


@pytest.mark.feature("tools", "strict-tools")
async def test_pydantic_tool(client: Client, stream: bool) -> None:
    """A tool made from a Pydantic model gets arguments that parse into it."""
    tool = as_tool(Boat)
    reply = await get_call(client, "Call log_boat for a boat of wood.", tool, stream=stream)
    check_sdk(client, reply, tools=[tool])


@pytest.mark.feature("structured")
async def test_pydantic_format(client: Client, stream: bool) -> None:
    """A Pydantic model as `response_format` gets a reply that parses into it."""
    schema = as_tool(Harbour)["function"]["parameters"]
    params: Json = {"response_format": json_schema(schema), "stream": stream}
    reply = await get_answer(client, "Describe a harbour.", limit=64, **params)
    check_sdk(client, reply, response_format=Harbour)
