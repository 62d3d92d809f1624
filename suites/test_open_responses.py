"""Requests in the forms that the suite of Open Responses sends over HTTP, held to its types too.

The areas `compaction` and `websocket` have the rest of what it tests.
"""

from contextlib import AbstractContextManager

import pytest

from llmconform.harness.reply import Reply
from llmconform.providers.core.jsonvalues import Json
from llmconform.suites.checks.open_responses import WOULD_FAIL, held_to_open_responses
from llmconform.suites.checks.prompt_delivery import check_carried, check_seen
from llmconform.suites.checks.streams import after_events
from llmconform.suites.checks.tool_calls import require_call
from llmconform.suites.client import OMIT, Client
from llmconform.suites.inputs.builders import native_turn, with_fields
from llmconform.suites.inputs.prompts import (
    ABOUT_COLOUR,
    ASK_TIME,
    CALL_TOKENS,
    FEW,
    HELLO,
    QUESTION,
    TIME,
    repeat,
)

pytestmark = pytest.mark.dialects("responses")

CONVERSATIONS = {
    "system": [("system", "Speak like a sailor."), ("user", HELLO)],
    "turns": [("user", "I am Ada."), ("assistant", "Hello, Ada."), ("user", "Who am I?")],
}


def message(role: str, content: str | list[Json], **fields: str) -> Json:
    return native_turn(role, {"type": "message", "role": role, "content": content, **fields})


def like_suite(client: Client, what: str) -> AbstractContextManager[None]:
    return held_to_open_responses(client, "open-responses.requests", what)


async def test_schema(client: Client, stream: bool) -> None:
    """A response to a request that sets almost nothing has every setting, with its default."""
    prompt = [message("user", repeat("Good morning."))]
    with like_suite(client, "a typed message"):
        await client.chat(prompt, temperature=OMIT, stream=stream or OMIT)
        if stream:  # which can be left, if the model never stops
            await client.chat(prompt, limit=None, stream=True, until=after_events(64))


@pytest.mark.parametrize("kind", CONVERSATIONS)
async def test_messages(client: Client, kind: str) -> None:
    """A system message and earlier turns are served as typed items that hold a string."""
    with like_suite(client, f"{kind} messages"):
        await client.chat([message(*turn) for turn in CONVERSATIONS[kind]], limit=FEW)


@pytest.mark.feature("phase")
@pytest.mark.parametrize("phase", ["commentary", "final_answer"])
async def test_phase(client: Client, phase: str) -> None:
    """An earlier message reaches the model, whichever its `phase`."""

    async def ask(fact: str) -> Reply:
        said = message("assistant", fact, phase=phase)
        history = [message("user", "Choose a code word."), said, message("user", QUESTION)]
        return await client.chat(history, limit=12)

    with like_suite(client, "a message's phase"):
        await check_carried(client, ask, "prompt.complete")


@pytest.mark.feature("phase")
async def test_phases_first(client: Client) -> None:
    """A conversation may open with commentary and an answer, as after its start was cut off."""
    said = {"commentary": "I will look.", "final_answer": "It is noon."}
    history = [message("assistant", text, phase=phase) for phase, text in said.items()]
    with like_suite(client, "two assistant messages before the user's"):
        await client.chat([*history, message("user", "Again.")], limit=FEW, optional=True)


@pytest.mark.feature("tools")
async def test_tool(client: Client) -> None:
    """A function that does not say whether it is strict is called, and comes back in `tools`."""
    body = client.chat_body([message("user", ASK_TIME)], limit=CALL_TOKENS, tools=[TIME])
    keys = ("name", "description", "parameters")
    bare = {"type": "function"} | {key: TIME["function"][key] for key in keys}
    with like_suite(client, "a function tool"):
        reply = await client.send(with_fields(client.capabilities.request(body), tools=[bare]))
    note = f"{WOULD_FAIL}, which sends a tool with no reasoning effort"
    client.check(not client.capabilities.tool_effort, "open-responses.requests", note)
    require_call(client, reply)


@pytest.mark.feature("images")
async def test_image(client: Client) -> None:
    """An image needs no `detail`."""

    def showing(images: list[Json]) -> list[Json]:
        parts = [{"type": "input_image", "image_url": one["image_url"]["url"]} for one in images]
        return [message("user", [{"type": "input_text", "text": ABOUT_COLOUR[0]["text"]}, *parts])]

    with like_suite(client, "an image"):
        await check_seen(client, showing, "red")
