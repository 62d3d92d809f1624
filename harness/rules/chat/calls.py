"""Checks the JSON of a tool call."""

from functools import partial

from llmconform.harness.reply import Reply
from llmconform.harness.reply.chat import chat_calls, chat_choices
from llmconform.harness.results import Level
from llmconform.harness.rules.core import scopes
from llmconform.harness.rules.core.checks import SDK_TYPES, type_mismatches
from llmconform.harness.rules.core.registry import Breaches, Harm, expected, rule
from llmconform.harness.wording import show
from llmconform.providers.config.fields import Feature
from llmconform.providers.core.jsonvalues import as_dict, as_list

call_rule = partial(rule, on=scopes.chats, feature=Feature.TOOLS)


@call_rule(
    "tool.type",
    Level.MUST,
    title="A tool call's `type` is missing or wrong",
    evidence=SDK_TYPES,
    breaks="The SDK's helpers drop or reject the call, and it is refused when sent back.",
)
def call_type(reply: Reply) -> Breaches:
    """Each call has the `type` `function`, or `custom` for a custom tool."""
    yield from type_mismatches(reply, "call-type")
    for call in chat_calls(reply.reader):
        if not call.legacy and not any(fragment.raw.get("type") for fragment in call.fragments):
            head = call.fragments[0]
            yield expected(f'the tool call type "{head.kind}"', "none", head.place.at("type"))


@call_rule(
    "tool.arguments-string",
    Level.MUST,
    title="A tool call's arguments are not a string",
    harm=Harm.OUTPUT,
    evidence=SDK_TYPES,
    breaks="`json.loads(arguments)` raises TypeError.",
    on=scopes.successes,
)
def arguments_string(reply: Reply) -> Breaches:
    """`arguments` is a string that holds JSON, not an object or null."""
    yield from type_mismatches(reply, "call-arguments")


@call_rule(
    "tool.no-empty-list",
    Level.SHOULD,
    title="A reply without calls has an empty `tool_calls`",
    evidence="OpenAI's recordings; the API reference does not allow null.",
    breaks="Callers that test for the key take it for a tool turn; OpenAI refuses `[]` as history.",
    unless=["finish.reason-has-calls"],
)
def no_empty_list(reply: Reply) -> Breaches:
    """With no calls, `tool_calls` is absent: not `[]`, and outside a stream not null."""
    for choice in chat_choices(reply.reader):
        for entry in () if choice.calls else choice.entries:
            calls = entry.output.get("tool_calls", False)
            if calls == [] or (calls is None and not reply.streamed):
                place = entry.output_place("tool_calls")
                yield expected("no tool_calls key without calls", show(calls), place)


@call_rule(
    "tool.call-form",
    Level.MUST,
    title="A tool call comes in the wrong field",
    harm=Harm.OUTPUT,
    evidence="API reference: `functions`, `tools` and custom tools.",
    breaks="The caller looks for the call in the field that it asked for, and finds nothing.",
    on=scopes.chats_with_calls,
    unless=["http.known-request", "tool.offered"],
)
def call_form(reply: Reply) -> Breaches:
    """Legacy `functions` get a `function_call`; `tools` get `tool_calls` of the tool's type."""
    asked = reply.asked
    customs = [as_dict(as_dict(tool).get("custom")) for tool in as_list(asked.params.get("tools"))]
    for call in chat_calls(reply.reader):
        head = call.fragments[0]
        if call.legacy != asked.legacy_functions:
            wanted = "tool_calls for tools" if call.legacy else "function_call for functions"
            yield expected(wanted, "function_call" if call.legacy else "tool_calls", head.place)
        if not call.custom and any(call.name == tool.get("name") for tool in customs):
            wanted = f"a custom call to the custom tool {show(call.name)}"
            yield expected(wanted, "a function call", head.place.at("type"))
