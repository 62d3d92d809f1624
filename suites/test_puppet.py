"""What the puppet writes is what the client gets. No call is forced."""

import pytest
from hypothesis import strategies as st

from llmconform.harness.puppet.family import Call, Turn
from llmconform.harness.puppet.markers import MARKER
from llmconform.harness.rules.puppet.note import note_of
from llmconform.providers.core.jsonvalues import Json
from llmconform.suites.checks.generated import FRAGMENTS, KEYS, search
from llmconform.suites.client import OMIT, Client
from llmconform.suites.client.case_log import unless_ended
from llmconform.suites.inputs.builders import tool
from llmconform.suites.inputs.prompts import TIME, after_time_call
from llmconform.suites.inputs.values import TEXTS, WORDS, as_text, schema_of
from llmconform.suites.puppet.script import Script
from llmconform.suites.puppet.steps import (
    NOW,
    PARAMETERS,
    THOUGHT,
    arrived_whole,
    family_of,
    play,
    player_of,
    save,
    say,
    thinking_params,
    unwritable,
)
from llmconform.suites.puppet.values import ARGUMENTS

tools = pytest.mark.feature("tools")
reasoning = pytest.mark.feature("reasoning")

LEAD_IN = "Let me check."
PASSAGES = {kind: as_text(values, WORDS[0]) for kind, values in TEXTS.items()} | {
    "lines": "Hello there.\n\n  Indented, and 1 < 2.",
}
LOOKALIKES = {
    "json-with-name": '{"name": "Ada", "born": 1815}',
    "json": '{"a": [1, 2]}',
    "json-in-text": 'It is {"name": "Ada"} and {a} here.',
    "fenced-json": 'Like this:\n```json\n{"name": "Ada", "born": 1815}\n```',
    "list": "[1, 2] is a list.",
    "link": "[The notes](notes.txt) say so.",
    "code": "Run save(text) or to=save, as in call:save.",
}
SHAPES = {
    "one": Turn(calls=[save()]),
    "two-arguments": Turn(calls=[save(line=7)]),
    "no-arguments": Turn(calls=[Call("now", {})]),
    "after-text": Turn(LEAD_IN, [save()]),
    "after-lines": Turn("One.\n\nTwo:", [save()]),
    "two": Turn(calls=[save(), save("stone")]),
    "same-twice": Turn(calls=[save(), save()]),
    "three-tools": Turn(calls=[Call("now", {}), save(line=7), Call("now", {})]),
    "two-after-text": Turn(LEAD_IN, [save(), save("stone")]),
}
NAMES = {
    "dashes": "save-note",
    "mcp": "mcp__notes__save",
    "digit-first": "3d",
    "prefix": "now_save",
}
THINKERS = {
    "text": Turn("Hello there.", reasoning=THOUGHT),
    "call": Turn(calls=[save()], reasoning=THOUGHT),
    "text-and-call": Turn(LEAD_IN, [save()], THOUGHT),
    "two-calls": Turn("", [save(), save("stone")], THOUGHT),
    "lines": Turn("Hello there.", reasoning="One.\n\n  Two: 1 < 2, 森 é."),
    "like-a-marker": Turn("Hello there.", reasoning="The sign is <"),
    "json": Turn("Hello there.", reasoning='Maybe {"name": "save"} or [1]?'),
}


def parallel(turn: Turn) -> Json:
    return {"parallel_tool_calls": True} if len(turn.calls) > 1 else {}


# Text


@pytest.mark.quick("lines")
@pytest.mark.parametrize("kind", PASSAGES)
async def test_text(client: Client, stream: bool, kind: str) -> None:
    """Text arrives as it was written, with tools on offer."""
    await say(client, kind, Turn(PASSAGES[kind]), stream=stream)


async def test_text_without_tools(client: Client, stream: bool) -> None:
    """With no tools on offer, text that looks like JSON is text."""
    turn = Turn(LOOKALIKES["json-with-name"])
    await say(client, "json without tools", turn, tools=OMIT, stream=stream)


@pytest.mark.quick("json-with-name")
@pytest.mark.parametrize("kind", LOOKALIKES)
async def test_lookalike(client: Client, stream: bool, kind: str) -> None:
    """Text that only looks like a call is text."""
    await say(client, kind, Turn(LOOKALIKES[kind]), stream=stream)


@pytest.mark.quick
async def test_start_of_marker(client: Client, stream: bool) -> None:
    """The first characters of a marker are not held back for good, at the end or in the middle."""
    family = family_of(client)
    markers = [*family.call_tags[:1], *MARKER.findall(family.opener)[:1]]
    starts = {"<", "[", "{", *(marker[:length] for marker in markers for length in (2, -1))}
    for start in sorted(starts):
        for text in (f"The sign is {start}", f"The sign {start} is here."):
            await unless_ended(say(client, "the start of a marker", Turn(text), stream=stream))


# Calls


@tools
@pytest.mark.quick("one")
@pytest.mark.parametrize("shape", SHAPES)
async def test_call(client: Client, stream: bool, shape: str) -> None:
    """Each call arrives, in its order, and apart from the text."""
    await say(client, shape, SHAPES[shape], stream=stream, **parallel(SHAPES[shape]))


@tools
async def test_parallel_by_default(client: Client, stream: bool) -> None:
    """Two calls arrive without `parallel_tool_calls`, whose default allows them."""
    if arrived_whole(await say(client, "two", SHAPES["two"], parallel_tool_calls=True)):
        await say(client, "two by default", SHAPES["two"], stream=stream)


@tools
async def test_call_as_in_history(client: Client, stream: bool) -> None:
    """A call arrives in the form that the model is shown its earlier ones in, too."""
    family, turn = family_of(client), SHAPES["one"]
    if not family.has_calls or (answer := family.as_in_history(turn)) == family.answer(turn):
        raise unwritable("the model writes its calls as the template does")
    await play(client, Script(turn, "a call as in history", answer, lenient=True), stream=stream)


@tools
async def test_text_after_call(client: Client, stream: bool) -> None:
    """Text after a call arrives too, in a format that marks where the call ends."""
    family, turn = family_of(client), Turn("That is all.", [save()])
    call = family.answer(SHAPES["one"]).removesuffix(family.call_end) if family.has_calls else ""
    if not (family.call_tags and call.rstrip().endswith(">")):
        raise unwritable("in this format, a call ends the turn")
    answer = f"{call}\n{turn.text}{family.text_end}"
    await play(client, Script(turn, "text after a call", answer, lenient=True), stream=stream)


@tools
@pytest.mark.parametrize("kind", NAMES)
async def test_name(client: Client, stream: bool, kind: str) -> None:
    """A tool's name arrives whole, whatever the API allows in it."""
    turn, offered = (
        Turn(calls=[save()._replace(name=NAMES[kind])]),
        tool(NAMES[kind], PARAMETERS, description="Saves."),
    )
    await say(client, f"a name, {kind}", turn, tools=[NOW, offered], stream=stream)


@tools
async def test_after_result(client: Client, stream: bool) -> None:
    """Text and calls arrive after a tool's result, where the prompt ends in another way."""
    for turn in (Turn("It is 14:05."), Turn(calls=[Call("get_time", {"timezone": "Lima"})])):
        await say(
            client, "after a result", turn, prompt=after_time_call(), tools=[TIME], stream=stream
        )


@tools
@pytest.mark.quick("white-space-code")
@pytest.mark.parametrize("name", ARGUMENTS)
async def test_value(client: Client, stream: bool, name: str) -> None:
    """An argument arrives with the value and the type that were written."""
    arguments, parameters = ARGUMENTS[name]
    offered = tool("save", parameters, description="Saves a note.")
    await say(client, name, Turn(calls=[Call("save", arguments)]), tools=[offered], stream=stream)


@tools
async def test_markers_in_value(client: Client, stream: bool) -> None:
    """The family's own markup is part of a value that holds it, unless it could end that value."""
    family, hidden = family_of(client), player_of(client).puppet.vocabulary.control_tokens
    tags = [
        tag
        for tag in [*family.call_tags, *MARKER.findall(family.closer)]
        if tag not in hidden and tag[-1] != "="
    ]
    turns = [Turn(calls=[save(f"a {tag} b")]) for tag in dict.fromkeys(tags)]
    about = "a marker in a value"
    if not any([await unless_ended(say(client, about, one, stream=stream)) for one in turns]):
        raise unwritable("no marker of this format can stand in a value")


# Reasoning


@reasoning
@pytest.mark.quick("text")
@pytest.mark.parametrize("shape", THINKERS)
async def test_reasoning(client: Client, stream: bool, shape: str) -> None:
    """Reasoning arrives apart from the text and the calls that follow it."""
    params = await thinking_params(client, thinks=True) | parallel(THINKERS[shape])
    await say(client, f"reasoning, {shape}", THINKERS[shape], stream=stream, **params)


@reasoning
@pytest.mark.parametrize("shape", ["text", "call"])
async def test_reasoning_off(client: Client, stream: bool, shape: str) -> None:
    """After a prompt that has closed the reasoning, nothing is taken for reasoning."""
    turn, params = THINKERS[shape]._replace(reasoning=""), await thinking_params(client, False)
    await say(client, f"reasoning off, {shape}", turn, stream=stream, **params)


# Cuts


async def whole_call(client: Client, stream: bool) -> tuple[Script, str]:
    """Returns a script with a call, and its text. Ends the case unless it arrives when uncut."""
    script = Script(Turn(calls=[save("river stone", line=125)]), "a cut call")
    trial = client.trial()
    reply = await unless_ended(play(trial, script, stream=stream))
    if not (reply and arrived_whole(reply)):
        await play(client, Script(script.turn, "two-arguments"), stream=stream)
        client.inconclusive("the call does not arrive whole even when nothing cuts it")
    return script, note_of(reply)["script"]


@tools
async def test_limit_in_call(client: Client, stream: bool) -> None:
    """Wherever the token limit cuts a call, the client is told so."""
    script, text = await whole_call(client, stream)
    length = len(player_of(client).puppet.vocabulary.encode(text))
    for limit in range(client.capabilities.exact_limit(1)[client.capabilities.limit_field], length):
        await unless_ended(
            play(client, Script(script.turn, script.about, limit=limit), stream=stream)
        )


@tools
@pytest.mark.feature("stop")
async def test_stop_in_call(client: Client, stream: bool) -> None:
    """Wherever a stop string cuts a call, no tool is run on a part of its arguments."""
    script, text = await whole_call(client, stream)
    vocabulary = player_of(client).puppet.vocabulary
    pieces = [vocabulary.decode([token]) for token in vocabulary.encode(text)[:-1]]
    for place, piece in enumerate(pieces):
        start = len("".join(pieces[:place]))
        # The shortest stop string that begins here, and nowhere before.
        ends = range(start + len(piece), len("".join(pieces)) + 1)
        stop = next((text[start:end] for end in ends if text.index(text[start:end]) == start), "")
        if stop.strip() and not any(token in stop for token in vocabulary.control_tokens):
            await unless_ended(play(client, script, stop=[stop], stream=stream))


# Drawn scripts

passages = st.lists(st.sampled_from(FRAGMENTS), min_size=1, max_size=3).map(" ".join)
values = st.recursive(
    passages | st.sampled_from([0, -7, 0.5, True]),
    lambda inner: (
        st.lists(inner, max_size=1) | st.dictionaries(st.sampled_from(KEYS), inner, max_size=2)
    ),
    max_leaves=3,
)
drawn_scripts = st.fixed_dictionaries(
    {
        "text": st.just("") | passages,
        "arguments": st.dictionaries(st.sampled_from(KEYS), values, max_size=2),
        "calls": st.sampled_from([1, 2, 0]),
        "stream": st.booleans(),
    }
)


@tools
async def test_drawn(client: Client, pytestconfig: pytest.Config) -> None:
    """Any mix of text, calls and values arrives. One that does not is shrunk to the smallest."""

    async def ask(trial: Client, example: Json) -> None:
        arguments = dict(sorted(example["arguments"].items()))  # as some templates write them
        calls = [Call("save", arguments)] * example["calls"]
        turn = Turn(example["text"] or ("" if calls else "Hello."), calls)
        offered = tool("save", schema_of(arguments, pinned=False), description="Saves a note.")
        params = {"tools": [offered], "stream": example["stream"]} | parallel(turn)
        await say(trial, "a drawn script", turn, **params)

    await search(client, drawn_scripts, ask, 2 * pytestconfig.getoption("examples"))
