"""What the client sends is what the puppet sees, as far as the family's template shows it."""

import pytest

from llmconform.harness.puppet.family import Turn
from llmconform.providers.core.jsonvalues import Json
from llmconform.suites.checks.tool_calls import call_and_result, reasoning_field
from llmconform.suites.client import Client
from llmconform.suites.inputs.builders import (
    assistant,
    system,
    text_parts,
    tool,
    tool_call,
    tool_turn,
    user,
)
from llmconform.suites.inputs.schemas import INTEGER, NULL, STRING, array, one_of
from llmconform.suites.puppet.prompts import check_prompt, fact
from llmconform.suites.puppet.steps import GO, SAVE, save, say, thinking_params

tools = pytest.mark.feature("tools")

ASKED = user("Where is the ferry?")
QUESTION = fact("the user's question", ASKED["content"])
AWKWARD = "größe <b> & 森 'a'"
CALL_IDS = ("a1B2c3D4e", "f5G6h7I8j")  # of nine characters, as Mistral's templates demand


def in_tool(name: str, text: str, *, essential: bool = True) -> Json:
    return fact(name, text, essential=essential, in_turn=False)


def offer(**properties: Json) -> list[Json]:
    parameters = {"type": "object", "properties": properties, "required": [*properties][:1]}
    return [tool("find_boat", parameters, description="Finds a boat by its flag.")]


# Messages


@pytest.mark.quick
async def test_roles(client: Client) -> None:
    """The system's, the user's and the assistant's messages stand in their places."""
    texts = {
        "the system message": "Keep the lamp bright.",
        "an earlier question": "Who is the keeper?",
        "an earlier answer": "An old gull.",
    }
    first, second, third = texts.values()
    facts = [*map(fact, texts, texts.values()), QUESTION]
    await check_prompt(client, [system(first), user(second), assistant(third), ASKED], facts)


async def test_developer(client: Client) -> None:
    """A developer's message is shown, as a system message is."""
    told = fact("the developer's message", "Keep the lamp bright.", essential=False)
    messages = [{"role": "developer", "content": told["text"]}, ASKED]
    await check_prompt(client, messages, [told, QUESTION], optional=True)


@pytest.mark.parametrize("role", ["system", "user", "assistant"])
async def test_parts(client: Client, role: str) -> None:
    """Each text part of a message is shown."""
    facts = [
        fact(f"the {nth} part of a message", f"The {nth} wave.") for nth in ("first", "second")
    ]
    in_parts = {"role": role, "content": text_parts(*(one["text"] for one in facts))}
    around = {
        "system": [in_parts, ASKED],
        "user": [in_parts],
        "assistant": [user(GO), in_parts, ASKED],
    }
    await check_prompt(client, around[role], facts)


async def test_characters(client: Client) -> None:
    """Line breaks, markup and other scripts are shown as they were sent."""
    text = f"a\n\n    b\t{AWKWARD} {{{{ x }}}} C:\\new"
    await check_prompt(client, [user(text)], [fact("a message's characters", text)])


# Tools


@tools
@pytest.mark.quick
async def test_tools(client: Client) -> None:
    """A tool's name, description and parameters are shown, beside the system message."""
    flag = one_of("crimson", "azure") | {"description": "The colour of the flag."}
    facts = [
        fact("the system message beside tools", "Keep the lamp bright."),
        in_tool("a tool's name", "find_boat"),
        in_tool("a tool's description", "Finds a boat by its flag."),
        in_tool("a parameter's name", "pennant"),
        in_tool("a parameter's description", flag["description"]),
        in_tool("the values of an enum", "azure"),
        in_tool("a second tool", SAVE["function"]["description"]),
    ]
    messages = [system(facts[0]["text"]), ASKED]
    await check_prompt(client, messages, [*facts, QUESTION], tools=[*offer(pennant=flag), SAVE])


@tools
async def test_nested_schema(client: Client) -> None:
    """The properties within objects, arrays, unions and definitions are shown."""

    def holding(name: str) -> Json:
        return {"type": "object", "properties": {name: STRING}}

    offered = offer(
        a=holding("mooring"),
        b=array(holding("rigging")),
        c={"anyOf": [holding("ballast"), NULL]},
        d={"$ref": "#/$defs/Part"},
    )
    offered[0]["function"]["parameters"]["$defs"] = {"Part": holding("rudder")}
    places = {"an object": "mooring", "an array": "rigging", "anyOf": "ballast", "$defs": "rudder"}
    facts = [in_tool(f"a property in {place}", name) for place, name in places.items()]
    await check_prompt(client, [ASKED], facts, tools=offered)


@tools
async def test_schema_keywords(client: Client) -> None:
    """A parameter's bounds, pattern and default are shown, and its description's characters."""
    offered = offer(
        a=INTEGER | {"minimum": 4711},
        b=STRING | {"pattern": "^[xyz]+$", "default": "harbour", "description": AWKWARD},
    )
    keywords = {"minimum": "4711", "pattern": "^[xyz]+$", "default": "harbour"}
    facts = [in_tool(f"the keyword {k}", text, essential=False) for k, text in keywords.items()]
    facts += [in_tool("a description's characters", AWKWARD, essential=False)]
    await check_prompt(client, [ASKED], facts, tools=offered)


# Earlier calls


@tools
@pytest.mark.quick
async def test_call_and_result(client: Client) -> None:
    """An earlier call is shown with its arguments, and then its result."""
    call = tool_call(CALL_IDS[0], "save", {"text": "near the pier", "line": 2**53 + 1})
    facts = [
        QUESTION,
        fact("an earlier call's argument", "near the pier", in_turn=False),
        fact("a long number in an earlier call", str(2**53 + 1), in_turn=False),
        fact("an earlier call's arguments as an object", '"near the pier"', in_turn=False),
        fact("a tool's result", "Saved at dawn."),
    ]
    await check_prompt(client, [ASKED, *tool_turn([call], "Saved at dawn.")], facts, tools=[SAVE])


@tools
async def test_awkward_call(client: Client) -> None:
    """The characters of an earlier call and of its result are shown as the template writes them."""
    call, result = tool_call(CALL_IDS[0], "save", {"text": AWKWARD}), '{"é": "<i>",  "n": 1.10}'
    facts = [
        fact("the characters of an earlier call", AWKWARD, essential=False),
        fact("a result that is JSON", result, essential=False),
    ]
    await check_prompt(client, [ASKED, *tool_turn([call], result)], facts, tools=[SAVE])


@tools
async def test_text_beside_call(client: Client) -> None:
    """The text beside an earlier call is shown."""
    said = fact("the text beside an earlier call", "Let me note the tide.")
    history = tool_turn([tool_call(CALL_IDS[0], "save", {"text": "a"})], "Saved.", said["text"])
    await check_prompt(client, [ASKED, *history], [said], tools=[SAVE])


@tools
async def test_several_calls(client: Client) -> None:
    """Both calls of one turn are shown, and both results in their order."""
    texts = ("north cliff", "slow tide")
    calls = [
        tool_call(id, "save", {"text": text}) for id, text in zip(CALL_IDS, texts, strict=True)
    ]
    turn, first, second = tool_turn(calls, "Saved at dawn.")
    second["content"] = "Saved at night."
    names = ("the first call", "the second call", "the first result", "the second result")
    facts = list(map(fact, names, [*texts, first["content"], second["content"]]))
    await check_prompt(client, [ASKED, turn, first, second], facts, tools=[SAVE])


@tools
async def test_result_in_parts(client: Client) -> None:
    """Each text part of a result is shown."""
    facts = [fact(f"the {nth} part of a result", f"The {nth} wave.") for nth in ("first", "second")]
    parts = text_parts(*(one["text"] for one in facts))
    history = tool_turn([tool_call(CALL_IDS[0], "save", {"text": "a"})], parts)
    await check_prompt(client, [ASKED, *history], facts, tools=[SAVE])


@pytest.mark.feature("tools", "reasoning")
async def test_reasoning(client: Client) -> None:
    """Reasoning that is sent back beside its call, in the form that it came in, is shown."""
    params: Json = await thinking_params(client, thinks=True) | {"tools": [SAVE]}
    thought = fact("the reasoning beside an earlier call", "The fog is cold.", essential=False)
    reply = await say(client, "reasoning, call", Turn("", [save()], thought["text"]), **params)
    turn, *results = call_and_result(client, reply, "Saved.")
    if reply.dialect.name == "chat":
        turn[reasoning_field(reply)] = thought["text"]
    shown = [ASKED, turn | {"reasoning_content": thought["text"]}, *results]
    await check_prompt(client, [ASKED, turn, *results], [thought], shown=shown, **params)


@pytest.mark.feature("reasoning")
async def test_earlier_reasoning(client: Client) -> None:
    """The reasoning of an earlier answer is shown as reasoning or left out, but not as its text."""
    params, thought = await thinking_params(client, thinks=True), "The fog is cold."
    answer = fact("an answer that followed reasoning", "An old gull.")
    reply = await say(client, "reasoning, text", Turn(answer["text"], [], thought), **params)
    turn = reply.as_history()
    if reply.dialect.name == "chat":
        turn[reasoning_field(reply)] = thought
    shown = [user(GO), turn | {"reasoning_content": thought}, ASKED]
    await check_prompt(client, [user(GO), turn, ASKED], [answer, QUESTION], shown=shown, **params)
