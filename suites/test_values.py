"""Values survive the trip: what the model said is what the client gets, and the other way round."""

import pytest

from llmconform.harness.reply import Reply
from llmconform.providers.core.jsonvalues import Json
from llmconform.suites.checks.limits import completion_tokens
from llmconform.suites.checks.stream_vs_plain import check_agreement
from llmconform.suites.checks.values import additions, inbound
from llmconform.suites.checks.values.damage import rule_for
from llmconform.suites.checks.values.outbound import (
    RoundTrip,
    check_second_call,
    check_values,
    first_round_trip,
)
from llmconform.suites.checks.values.routes import (
    UNNEEDED_TOOL,
    CallArguments,
    Recalled,
    Structured,
    Text,
    ValueRoute,
    tokens_to_copy,
)
from llmconform.suites.client import Client
from llmconform.suites.inputs.builders import assistant, system, to_json, tool_call, tool_turn, user
from llmconform.suites.inputs.prompts import ASK_TIME, PADDING, WEATHER, time_call
from llmconform.suites.inputs.values import (
    COMMONEST_ARGUMENTS,
    COMMONEST_TEXT,
    DOCUMENTS,
    FILE,
    TEXTS,
    WORDS,
    as_text,
)

TIMEOUT_MARGIN = 3  # times the file's estimated duration, since later tokens are slower

tools = pytest.mark.feature("tools")
each_document = pytest.mark.parametrize("kind", DOCUMENTS)
each_text = pytest.mark.parametrize("kind", TEXTS)

# From the model


@tools
@pytest.mark.quick
async def test_commonest_arguments(client: Client) -> None:
    """Indentation, a string of digits and an object survive as streamed arguments."""
    await check_values(client, CallArguments(stream=True), "commonest", COMMONEST_ARGUMENTS)


@tools
@pytest.mark.quick
async def test_commonest_text(client: Client) -> None:
    """A blank line survives in a stream while tools are on offer."""
    await check_values(client, Text(stream=True, with_tools=True), "commonest", COMMONEST_TEXT)


@tools
@each_document
async def test_arguments(client: Client, stream: bool, kind: str) -> None:
    """Values survive as the arguments of a call that nothing forces."""
    await check_values(client, CallArguments(stream), kind, DOCUMENTS[kind])


@each_document
@pytest.mark.feature("tools", "strict-tools")
async def test_strict_arguments(client: Client, stream: bool, kind: str) -> None:
    """Values survive as strict arguments."""
    route = CallArguments(stream, pinned=True, strict=True)
    await check_values(client, route, kind, DOCUMENTS[kind])


@pytest.mark.feature("tools", "parallel-tools")
async def test_second_call(client: Client, stream: bool) -> None:
    """The second call of a turn has its own arguments."""
    await check_second_call(client, stream)


@each_document
@pytest.mark.feature("structured")
async def test_structured(client: Client, stream: bool, kind: str) -> None:
    """Values survive under a schema, which is strict only where no stream is asked for."""
    route = Structured(stream, pinned=True, strict=not stream)
    await check_values(client, route, kind, DOCUMENTS[kind])


@each_text
async def test_text(client: Client, stream: bool, kind: str) -> None:
    """Values survive as plain text."""
    await check_values(client, Text(stream), kind, TEXTS[kind])


@tools
@each_text
async def test_text_with_tools(client: Client, stream: bool, kind: str) -> None:
    """Values survive as text that a tool parser reads first."""
    await check_values(client, Text(stream, with_tools=True), kind, TEXTS[kind])


@tools
async def test_lines_with_tools(client: Client) -> None:
    """With tools on offer, a list is streamed as it comes plain, whatever the model puts in it."""

    async def ask(prompt: str, stream: bool) -> Reply:
        return await client.chat(prompt, limit=24, tools=[UNNEEDED_TOOL], stream=stream)

    prompts = [f'List three words, each on a line. Begin with "1. {w}\n\n2."' for w in WORDS[:3]]
    await check_agreement(client, ask, prompts)
    if not any("\n" in reply.text.strip() for reply in client.log.replies):
        client.inconclusive("the model wrote no line break")


@pytest.mark.parametrize(
    "route",
    [pytest.param(CallArguments, id="arguments", marks=tools), pytest.param(Text, id="text")],
)
async def test_file(client: Client, stream: bool, route: type[ValueRoute]) -> None:
    """A file of four thousand characters survives."""
    opening = {"file": FILE["file"][:150].strip()}
    _, trip = await first_round_trip(client, route(stream), opening)
    if not trip.intact:  # which spares a weak model, and whoever waits for it
        client.inconclusive("even the first lines did not arrive")
    if _seconds_for_file(trip) > client.config.timeout / TIMEOUT_MARGIN:
        client.inconclusive("at this speed the file needs a longer --request-timeout")
    await check_values(client, route(stream), "file", FILE)


def _seconds_for_file(sample: RoundTrip) -> float:
    tokens = completion_tokens(sample.reply) or tokens_to_copy(to_json(sample.sent))
    return (sample.reply.exchange.reads[-1].at or 0) / tokens * tokens_to_copy(FILE["file"])


# To the model

ASK_FOR_NOTE = "What does the note say? Answer with nothing but its very characters."


def in_system_message(text: str) -> list[Json]:
    return [system(f"The note says “{text}”."), user(ASK_FOR_NOTE)]


def in_assistant_turn(text: str) -> list[Json]:
    return [user("Write a note."), assistant(f"The note says “{text}”."), user(ASK_FOR_NOTE)]


def in_tool_result(text: str) -> list[Json]:
    return [user(ASK_FOR_NOTE), *tool_turn([tool_call("a1B2c3D4e", "read_note", {})], text)]


def in_past_arguments(text: str) -> list[Json]:
    return [user(ASK_TIME), *tool_turn([time_call("a1B2c3D4e", text)], "14:05")]


def beside_past_call(text: str) -> list[Json]:
    return [user(ASK_TIME), *tool_turn([time_call("a1B2c3D4e")], "14:05", text)]


HISTORY = {
    "system": ("a system message", in_system_message),
    "assistant": ("an earlier answer", in_assistant_turn),
    "result": ("a tool result", in_tool_result),
}
PLACES = ["system", "assistant", pytest.param("result", marks=tools)]


@pytest.mark.parametrize("kind", ["white-space", "delimiters", "unicode"])
async def test_user_message(client: Client, kind: str) -> None:
    """Values in a user message reach the model."""
    await inbound.check_user_message(client, kind, TEXTS[kind])


@each_text
@pytest.mark.parametrize("place", PLACES)
async def test_history(client: Client, place: str, kind: str) -> None:
    """Values reach the model from earlier in the conversation."""
    if (place, kind) == ("assistant", "delimiters"):  # templates take a past thought out of a turn
        values = {name: text for name, text in TEXTS[kind].items() if name != "thought"}
    else:
        values = TEXTS[kind]
    name, conversation = HISTORY[place]
    route = Recalled(False, with_tools=place == "result", place=name, conversation=conversation)
    params: Json = {"tools": [WEATHER]} if route.with_tools else {}
    await inbound.check_recalled(client, route, kind, values)
    if not client.log.findings:
        text, rule = inbound.payload(values), rule_for(kind)
        await inbound.check_counted(client, name, conversation, text, rule, **params)


@tools
async def test_long_result(client: Client) -> None:
    """A tool result of twelve thousand characters reaches the model whole."""
    text, place = "\n".join([as_text(FILE, WORDS[0])] * 3), "a tool result"
    await inbound.check_counted(client, place, in_tool_result, text, "value.whole", tools=[WEATHER])


@tools
@each_text
async def test_past_arguments(client: Client, kind: str) -> None:
    """The arguments of an earlier call reach the model."""
    text, rule, place = inbound.payload(TEXTS[kind]), rule_for(kind), "an earlier call"
    await inbound.check_counted(client, place, in_past_arguments, text, rule, tools=[WEATHER])


@tools
async def test_text_beside_past_call(client: Client) -> None:
    """What the model said before an earlier call reaches it."""
    place, rule = "the text beside an earlier call", "prompt.turn-whole"
    await inbound.check_counted(client, place, beside_past_call, PADDING, rule, tools=[WEATHER])


# What a gateway adds


async def test_nothing_added(client: Client, stream: bool) -> None:
    """A reply holds no text that the model did not write."""
    await additions.check_nothing_added(client, stream)


@pytest.mark.parametrize(
    "stream",
    [False, pytest.param(True, marks=pytest.mark.feature("stream-usage"))],
    ids=["plain", "stream"],
)
async def test_bill(client: Client, stream: bool) -> None:
    """Usage counts what was sent and said, and no more."""
    await additions.check_prompt_bill(client, stream)
    await additions.check_reply_bill(client, stream)


@pytest.mark.dialects("chat", "responses")
async def test_no_limit(client: Client) -> None:
    """Without a token limit, a reply runs until the model or its context ends."""
    await additions.check_no_hidden_limit(client)
