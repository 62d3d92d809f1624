"""Checks that the fragments of streamed tool calls can be put together as clients do it."""

from collections.abc import Iterator
from functools import partial

from llmconform.harness.reply import Reply
from llmconform.harness.reply.chat import ChatCall, chat_calls, chat_choices
from llmconform.harness.results import Level
from llmconform.harness.rules.core import scopes
from llmconform.harness.rules.core.checks import SDK_TYPES, type_mismatches
from llmconform.harness.rules.core.registry import Breaches, Harm, expected, rule
from llmconform.harness.wording import show
from llmconform.providers.config.fields import Feature
from llmconform.providers.core.jsonvalues import as_int

JOINS_STRINGS = "The SDK's accumulator joins strings."

fragment_rule = partial(rule, on=scopes.parseable_streams_with_calls, feature=Feature.TOOLS)


def _modern_calls(reply: Reply) -> Iterator[ChatCall]:
    return (call for call in chat_calls(reply.reader) if not call.legacy)


@fragment_rule(
    "tool-stream.index",
    Level.MUST,
    title="Streamed tool calls have a missing or wrong index",
    harm=Harm.OUTPUT,
    evidence=f"{SDK_TYPES} Its accumulator keeps calls in a list.",
    breaks="The SDK raises TypeError or IndexError, or merges two calls into one.",
    on=scopes.chat_streams,
)
def index(reply: Reply) -> Breaches:
    """Every fragment has its call's `index`, and calls are numbered from 0 as they open."""
    yield from type_mismatches(reply, "call-index")
    for choice in chat_choices(reply.reader) if reply.parseable else ():
        for number, call in enumerate(choice.chat_calls):
            for fragment in () if call.legacy else call.fragments:
                if (given := fragment.raw.get("index")) != number:
                    wanted = f"the index {number} for tool call {number + 1} of the message"
                    fault = "misnumbered" if isinstance(given, int) else None
                    yield expected(wanted, show(given), fragment.place.at("index"), fault)


@fragment_rule(
    "tool-stream.head-complete",
    Level.SHOULD,
    title="A streamed tool call begins without its id, type or whole name",
    evidence="OpenAI's recorded streams. The Python SDK tolerates late parts.",
    breaks="Clients that announce a call on its first fragment raise, or drop it.",
    unless=["tool.id", "tool.type", "tool.name", "tool-stream.index", "tool-stream.name-once"],
)
def head_complete(reply: Reply) -> Breaches:
    """A call's first fragment has its id, its type and its whole name."""
    for call in _modern_calls(reply):
        head = call.fragments[0]
        for key in ("id", "type"):
            if not head.raw.get(key):
                yield expected(f"the {key} in a call's first fragment", "none", head.place.at(key))
        if head.name != call.name:
            wanted = f"the whole name {show(call.name)} in a call's first fragment"
            yield expected(wanted, show(head.name), head.inner_place("name"))


@fragment_rule(
    "tool-stream.id-once",
    Level.MUST,
    title="A streamed tool call repeats its id",
    harm=Harm.OUTPUT,
    evidence=JOINS_STRINGS,
    breaks="The id becomes `call_1call_1`, which matches no call when the result is sent back.",
)
def id_once(reply: Reply) -> Breaches:
    """A call's id is sent once."""
    for call in _modern_calls(reply):
        with_id = [fragment for fragment in call.fragments if fragment.raw.get("id")]
        if len(with_id) > 1:
            got = f"{show(with_id[1].raw['id'])} in a later fragment too"
            yield expected("the tool call's id once", got, with_id[1].place.at("id"))


@fragment_rule(
    "tool-stream.name-once",
    Level.MUST,
    title="A streamed tool call repeats its name",
    harm=Harm.OUTPUT,
    evidence=JOINS_STRINGS,
    breaks="The name becomes `lookuplookup`, and the caller has no such tool.",
)
def name_once(reply: Reply) -> Breaches:
    """A call's name is not repeated."""
    for call in chat_calls(reply.reader):
        named = [fragment for fragment in call.fragments if fragment.name]
        if len(named) > 1 and named[1].name == named[0].name:
            got = f"{show(named[0].name)} repeated in {len(named)} fragments"
            yield expected("the function name once", got, named[1].inner_place("name"))


@fragment_rule(
    "tool-stream.type-kept",
    Level.MUST,
    title="A streamed tool call's `type` turns to null",
    evidence="The SDK's accumulator overwrites `type` with whatever comes last.",
    breaks="The SDK raises AssertionError.",
    unless=["tool.type"],
)
def type_kept(reply: Reply) -> Breaches:
    """A later fragment leaves `type` out or repeats it, and does not set it to null."""
    for call in _modern_calls(reply):
        for fragment in call.fragments[1:] if call.fragments[0].raw.get("type") else ():
            if fragment.raw.get("type", "absent") is None:
                yield expected("type to be left out or repeated", "null", fragment.place.at("type"))


@fragment_rule(
    "tool-stream.function-each",
    Level.MUST,
    title="A fragment of a tool call has no `function`",
    evidence="The SDK's stream helper asserts it.",
    breaks="The SDK raises AssertionError.",
    unless=["schema.calls"],
)
def function_each(reply: Reply) -> Breaches:
    """Every fragment of a function call has a `function` object."""
    for call in _modern_calls(reply):
        for fragment in () if call.custom else call.fragments:
            if fragment.raw.get("function") is None:
                place = fragment.place.at("function")
                yield expected("a function object in each fragment", show(fragment.raw), place)


@fragment_rule(
    "tool-stream.no-interleave",
    Level.SHOULD,
    title="The fragments of two tool calls are interleaved",
    evidence="OpenAI's recorded streams.",
    breaks="Clients take a call for complete when the next begins, and run it on half its input.",
    on=scopes.chat_streams,
    unless=["tool-stream.index"],
)
def no_interleave(reply: Reply) -> Breaches:
    """One call's fragments end before the next call's begin."""
    for choice in chat_choices(reply.reader):
        latest = 0
        for fragment in choice.fragments:
            number = as_int(fragment.raw.get("index")) or 0
            if number < latest:
                got = f"more of the call at index {number}"
                yield expected(f"index {latest} or later", got, fragment.place.at("index"))
            latest = number
