"""Checks what each tool call holds. A stream is judged after reassembly."""

from collections.abc import Iterator
from contextlib import suppress
from functools import partial

from llmconform.harness.json_schema import UncheckableError, schema_problems
from llmconform.harness.reply import Reply
from llmconform.harness.reply.output import Call
from llmconform.harness.results import Level
from llmconform.harness.rules.core import scopes
from llmconform.harness.rules.core.checks import SDK_TYPES, type_mismatches
from llmconform.harness.rules.core.registry import Breach, Breaches, Harm, expected, shared_rule
from llmconform.harness.rules.core.suppressors import DAMAGED_ARGUMENTS
from llmconform.harness.rules.output.structured import (
    constrained_arguments,
    finished_calls,
    schema_breaches,
)
from llmconform.harness.wording import json_problem, show, stops_short
from llmconform.providers.config.fields import Feature
from llmconform.providers.core.jsonvalues import as_dict, as_str, parse_json

tool_rule = partial(shared_rule, on=scopes.chats_with_calls, feature=Feature.TOOLS)


def _unparsed(reply: Reply, *, strict: bool) -> Iterator[Call]:
    for call in finished_calls(reply):
        is_strict = reply.asked.tools.get(call.name, {}).get("strict") is True
        if is_strict == strict and not call.custom and not isinstance(call.parsed, dict):
            yield call


def _not_an_object(call: Call, before_name: str = "") -> Breach:
    problem = json_problem(call.arguments)
    got = f"arguments that are not JSON: {problem}" if problem else show(call.arguments)
    fault = "cut short" if stops_short(call.arguments) else "no object"
    if not call.arguments:
        got, fault = 'an empty string, where a call with no arguments has "{}"', "empty"
    wanted = f"a JSON object as the arguments of {before_name}{show(call.name)}"
    return expected(wanted, got, call.arguments_place, fault)


@tool_rule(
    "tool.id",
    Level.MUST,
    title="A tool call has no id",
    harm=Harm.OUTPUT,
    evidence=SDK_TYPES,
    breaks="The caller cannot say which call a result answers, so the next request is refused.",
    on=scopes.chats,
)
def call_id(reply: Reply) -> Breaches:
    """Each call has an `id`: a string that is not empty."""
    yield from type_mismatches(reply, "call-id")
    for call in reply.all_calls:
        if not call.id and not call.legacy:
            got = "an empty string" if call.blank_id else "none"
            yield expected(
                "an id for the tool call", got, call.id_place, "empty" if call.blank_id else None
            )


@tool_rule(
    "tool.id-unique",
    Level.SHOULD,
    title="Two tool calls share an id",
    harm=Harm.OUTPUT,
    evidence="OpenAI's recordings.",
    breaks="Results are matched by id, so one call gets the other's result.",
)
def id_unique(reply: Reply) -> Breaches:
    """The calls of one message have different ids."""
    for choice in reply.choices:
        seen: dict[str, Call] = {}
        for call in choice.calls:
            if call.id and (first := seen.setdefault(call.id, call)) is not call:
                wanted, got = "a new id for each tool call", f"{show(call.id)} again"
                if (first.name, first.arguments) == (call.name, call.arguments):
                    wanted = "each tool call once"
                    got = f"the call to {show(call.name)} twice, with the same id and arguments"
                yield expected(wanted, got, call.id_place)


@tool_rule(
    "tool.name",
    Level.MUST,
    title="A tool call has no name",
    harm=Harm.OUTPUT,
    evidence=SDK_TYPES,
    breaks="The caller cannot tell which tool to run.",
    on=scopes.chats,
    unless=["schema.calls"],
)
def name(reply: Reply) -> Breaches:
    """Each call has a name."""
    yield from type_mismatches(reply, "call-name")
    for call in finished_calls(reply):
        if not call.name:
            yield expected("the tool's name", "none", call.name_place)


@tool_rule(
    "tool.name-offered",
    Level.MODEL,
    title="The model calls a tool that was not offered",
    evidence="OpenAI's recordings; the API reference does not promise it.",
    breaks="The caller has no such tool to run.",
    unless=[
        "http.known-request",
        "tool.offered",
        "tool.choice-named",
        "tool.choice-allowed",
        "tool-stream.name-once",
    ],
)
def name_offered(reply: Reply) -> Breaches:
    """Each call names one of the offered tools."""
    for call in finished_calls(reply):
        if call.name and call.name not in reply.asked.tools:
            wanted = f"one of the tools {show(list(reply.asked.tools))}"
            yield expected(wanted, show(call.name), call.name_place)


@tool_rule(
    "tool.arguments-encoded-once",
    Level.MUST,
    title="A tool call's arguments are encoded twice",
    harm=Harm.OUTPUT,
    evidence="API reference: `arguments`.",
    breaks="`json.loads(arguments)` gives a string where the caller needs an object.",
)
def arguments_encoded_once(reply: Reply) -> Breaches:
    """The arguments are not serialised a second time."""
    for call in reply.all_calls:
        if not call.custom and isinstance(parse_json(as_str(call.parsed)), dict):
            got = f"arguments encoded twice: {show(call.parsed)} within a JSON string"
            yield expected("a JSON object", got, call.arguments_place)


@tool_rule(
    "tool.strict-arguments",
    Level.MUST,
    title="A strict tool gets arguments that break its schema",
    harm=Harm.OUTPUT,
    evidence="API reference: `strict`.",
    breaks="The SDK's `parse` raises; callers that trust `strict` run the tool on bad input.",
    unless=DAMAGED_ARGUMENTS,
    shows_ignored=[Feature.STRICT_TOOLS],
)
def strict_arguments(reply: Reply) -> Breaches:
    """With `strict: true`, finished arguments are JSON that satisfies the tool's schema."""
    for call in _unparsed(reply, strict=True):
        yield _not_an_object(call, "the strict tool ")
    yield from schema_breaches(constrained_arguments(reply), strict=True)


@tool_rule(
    "tool.arguments-not-empty",
    Level.SHOULD,
    title="A tool call's arguments are empty or null",
    harm=Harm.OUTPUT,
    evidence="OpenAI's recordings: a tool without parameters gets `{}`.",
    breaks="`json.loads(arguments)` raises, or gives None.",
    unless=DAMAGED_ARGUMENTS,
)
def arguments_not_empty(reply: Reply) -> Breaches:
    """A finished call with no arguments has `{}`, not an empty string or `null`."""
    for call in _unparsed(reply, strict=False):
        if call.arguments.strip() in ("", "null"):
            yield _not_an_object(call)


@tool_rule(
    "tool.arguments-complete",
    Level.SHOULD,
    title="A tool call's arguments stop short",
    harm=Harm.OUTPUT,
    model_can_break=True,
    evidence="OpenAI's recordings. A model could stop there by itself, so this does not gate.",
    breaks="`json.loads(arguments)` raises, and nothing tells the caller that the call was cut.",
    unless=DAMAGED_ARGUMENTS,
)
def arguments_complete(reply: Reply) -> Breaches:
    """Finished arguments do not stop short, as when a server loses their last fragment."""
    for call in _unparsed(reply, strict=False):
        if stops_short(call.arguments):
            yield _not_an_object(call)


@tool_rule(
    "tool.arguments-json",
    Level.MODEL,
    title="The model's arguments are not a JSON object",
    evidence="Without `strict`, the API reference warns that they may not be.",
    breaks="`json.loads(arguments)` raises, and the caller has to ask again.",
    unless=[*DAMAGED_ARGUMENTS, "tool.arguments-not-empty", "tool.arguments-complete"],
)
def arguments_json(reply: Reply) -> Breaches:
    """Without `strict`, finished arguments are still a JSON object."""
    for call in _unparsed(reply, strict=False):
        yield _not_an_object(call)


@tool_rule(
    "tool.loose-arguments",
    Level.MODEL,
    title="The model's arguments do not fit the tool's schema",
    evidence="Without `strict`, the API reference warns that they may not.",
    breaks="The tool is run on input that it does not expect.",
)
def loose_arguments(reply: Reply) -> Breaches:
    """Without `strict`, arguments still satisfy the tool's schema."""
    return schema_breaches(constrained_arguments(reply), strict=False)


@tool_rule(
    "tool.custom-input",
    Level.MUST,
    title="A custom tool's input breaks its regular expression",
    evidence="API reference: the `format` of a custom tool. Lark grammars are not checked.",
    breaks="The tool is run on input that its grammar rules out.",
    unless=["tool.call-form"],
)
def custom_input(reply: Reply) -> Breaches:
    """The finished input of a custom tool matches the tool's regular expression."""
    for call in finished_calls(reply):
        tool = reply.asked.tools.get(call.name, {})
        grammar = as_dict(as_dict(tool.get("format")).get("grammar"))
        pattern = as_str(grammar.get("definition")) if grammar.get("syntax") == "regex" else ""
        with suppress(UncheckableError):
            if pattern and schema_problems({"pattern": f"^(?:{pattern})$"}, call.arguments):
                wanted = f"input that matches {show(pattern)}"
                yield expected(wanted, show(call.arguments), call.arguments_place)
