"""The puppet tries to break what a request demands, and the server must not let it."""

from typing import Any

import pytest

from llmconform.harness.puppet.family import Call, Turn
from llmconform.harness.results import Level
from llmconform.providers.core.jsonvalues import Json
from llmconform.providers.scripted.model.examples import Schema
from llmconform.suites.client import OMIT, Client
from llmconform.suites.inputs.builders import named, to_json, tool
from llmconform.suites.inputs.schemas import PROBES, json_schema
from llmconform.suites.puppet.script import Script
from llmconform.suites.puppet.steps import arrived_whole, play, save, say, without_reasoning

structured = pytest.mark.feature("structured")
tool_choice = pytest.mark.feature("tools", "tool-choice")

NO_SPELLING = "the server's grammar allows no spelling of a valid reply that we know"
STRICT_KEYWORDS = ("enum", "maximum", "required", "additional-properties")
WORDS, A_CALL = Turn("Hello there."), Turn(calls=[save()])


async def defy(client: Client, allowed: Turn, forbidden: Turn, about: str, **params: Any) -> None:
    """Dictates a reply that the request allows, and then in the same spelling one that it forbids.

    Without the first, a grammar might stop the second for its white space alone.
    """
    control = await say(client, about, allowed, **params)
    await play(client, Script(forbidden, about, defies=True), **params)
    has_failed = any(finding.level is Level.MUST for finding in client.log.findings)
    if not (arrived_whole(control) or has_failed):
        client.inconclusive(NO_SPELLING)


def valid_for(schema: Json) -> Json:
    document: Json = Schema(schema).instance()[0]
    return document


@structured
@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=pytest.mark.keyword(PROBES[name].keyword)) for name in PROBES]
)
async def test_keyword(client: Client, name: str) -> None:
    """A keyword is enforced or refused, though the model writes a value that breaks it."""
    _, schema, invalid = PROBES[name]
    allowed, forbidden = (Turn(to_json(document)) for document in (valid_for(schema), invalid))
    params = {"response_format": json_schema(schema), "tools": OMIT} | await without_reasoning(
        client
    )
    await defy(client, allowed, forbidden, "structured output", **params)


@structured
@pytest.mark.quick
async def test_words_for_json(client: Client, stream: bool) -> None:
    """A schema binds a model that would answer in words."""
    schema = PROBES["enum"].schema
    params = {"response_format": json_schema(schema), "tools": OMIT, "stream": stream}
    await defy(client, Turn(to_json(valid_for(schema))), WORDS, "structured output", **params)


@pytest.mark.feature("tools", "strict-tools")
@pytest.mark.parametrize("name", STRICT_KEYWORDS)
async def test_strict_tool(client: Client, name: str) -> None:
    """A strict tool's schema binds a call that nothing forced."""
    _, schema, invalid = PROBES[name]
    allowed, forbidden = (Turn(calls=[Call("save", one)]) for one in (valid_for(schema), invalid))
    offered = tool("save", schema, strict=True, description="Saves a note.")
    await defy(client, allowed, forbidden, "a strict tool", tools=[offered])


@tool_choice
async def test_none(client: Client, stream: bool) -> None:
    """`none` gives no call, though the model writes one."""
    await defy(client, WORDS, A_CALL, "no call allowed", tool_choice="none", stream=stream)


@tool_choice
@pytest.mark.quick("plain")
async def test_required(client: Client, stream: bool) -> None:
    """`required` gives a call, though the model would answer in words."""
    await defy(client, A_CALL, WORDS, "a forced call", tool_choice="required", stream=stream)


@tool_choice
async def test_named(client: Client, stream: bool) -> None:
    """A named tool is called, though the model would call another."""
    other = Turn(calls=[Call("now", {})])
    await defy(client, A_CALL, other, "a forced call", tool_choice=named("save"), stream=stream)


@pytest.mark.feature("tools", "parallel-tools")
async def test_parallel_off(client: Client, stream: bool) -> None:
    """`parallel_tool_calls: false` gives one call, though the model writes two."""
    two = Turn(calls=[save(), save("stone")])
    await defy(client, A_CALL, two, "one", parallel_tool_calls=False, stream=stream)
