"""Exchanges that each break one rule about tool calls, and no other."""

import json

from tests.harness.rules.build import (
    ABSENT,
    ARGUMENTS,
    OPEN,
    SAY,
    SCHEMA,
    TEXT,
    bound_to,
    call,
    calling,
    chat,
    choice,
    chunk,
    fragments,
    head,
    more,
    stream,
    tool,
)

STRICT = [tool(strict=True)]
FUNCTIONS = [{"name": "tide", "parameters": SCHEMA}]
LEGACY_CALL = {"name": "tide", "arguments": ARGUMENTS}
DIGITS = {"type": "grammar", "grammar": {"syntax": "regex", "definition": r"\d+"}}
CUSTOM = [{"type": "custom", "custom": {"name": "tide", "format": DIGITS}}]


def named(name):
    return {"type": "function", "function": {"name": name}}


def allowed(mode, *names):
    listing = {"mode": mode, "tools": [named(name) for name in names]}
    return {"type": "allowed_tools", "allowed_tools": listing}


def custom_call(text):
    return {"id": "call_1", "type": "custom", "custom": {"name": "tide", "input": text}}


def legacy_call(finish="function_call", **params):
    return chat(choice(None, finish, function_call=LEGACY_CALL), **params)


FAULTY = {
    "schema.calls": [
        chat(choice(None, "tool_calls", tool_calls=call()), tools=[tool()]),
        calling({"id": "call_1", "type": "function", **LEGACY_CALL}),
        calling("tide"),
    ],
    "schema.content-key": [
        chat(choice(ABSENT, "tool_calls", tool_calls=[call()]), tools=[tool()]),
    ],
    "finish.calls-have-reason": [
        calling(finish="stop", tool_choice="required"),
        calling(finish="function_call"),
        legacy_call("stop", functions=FUNCTIONS),
    ],
    "finish.reason-has-calls": [
        chat(choice(None, "tool_calls", tool_calls=[]), tools=[tool()], tool_choice="required"),
        stream(OPEN, SAY, chunk("tool_calls")),
    ],
    "finish.length-when-cut": [
        calling(call(arguments='{"harbour":'), max_tokens=9),
        calling(call(arguments='{"harbour": tr'), finish="stop", tools=STRICT, max_tokens=9),
        calling(call(arguments=""), tools=STRICT, max_tokens=9),
        chat(choice('{"harbour":"Ob'), response_format=bound_to(), max_tokens=9),
    ],
    "tool.call-parsed": [
        chat(choice("<function=tide>{}</function>"), tools=[tool()]),
        chat(choice('{"name": "tide", "parameters": {}}'), tools=[tool()], tool_choice="required"),
    ],
    "text.no-call-markup": [
        chat(choice('[TOOL_CALLS][{"name": "tide"}]'), tools=[tool()]),
        chat(choice("<function=tide>{</function>"), tools=[tool()]),
        chat(choice('```json\n[{"name": "tide", "arguments": {}}]\n```'), tools=[tool()]),
    ],
    "tool.id": [calling(call(id=ABSENT)), calling(call(id=7)), fragments(head(id=ABSENT), more())],
    "tool.id-unique": [calling(call(), call()), fragments(head(), more(), head(1), more(index=1))],
    "tool.type": [calling(call(type=None)), fragments(head(), more(type=""))],
    "tool.name": [calling(call("")), calling(call(None)), fragments(head(name=ABSENT), more())],
    "tool.name-offered": [calling(call("weather"))],
    "tool.arguments-string": [
        calling(call(arguments=None), tools=STRICT),
        calling(call(arguments=ABSENT)),
        fragments(head(arguments={"harbour": "Oban"}), tools=STRICT),
    ],
    "tool.arguments-encoded-once": [calling(call(arguments=json.dumps(ARGUMENTS)), tools=STRICT)],
    "tool.strict-arguments": [
        calling(call(arguments="{}"), tools=STRICT),
        calling(call(arguments="[]"), tools=STRICT),
        calling(call(arguments="{"), call(id="call_2"), finish="length", tools=STRICT),
    ],
    "tool.arguments-not-empty": [calling(call(arguments="null")), fragments(head())],
    "tool.arguments-complete": [fragments(head(), more(ARGUMENTS[:-1]))],
    "tool.arguments-json": [calling(call(arguments="{'harbour': 'Oban'}"))],
    "tool.loose-arguments": [calling(call(arguments="{}"))],
    "tool.custom-input": [calling(custom_call("12 feet"), tools=CUSTOM)],
    "tool.no-empty-list": [
        chat(choice(tool_calls=None)),
        stream(OPEN, chunk("stop", content="Hi", tool_calls=[])),
    ],
    "tool.offered": [calling(tools=None)],
    "tool.call-form": [
        calling(tools=None, functions=FUNCTIONS),
        legacy_call(tools=[tool()]),
        calling(call(arguments='{"input": "1"}'), tools=CUSTOM),
    ],
    "tool.choice-none": [
        fragments(head(), more(), tool_choice="none"),
        legacy_call(functions=FUNCTIONS, function_call="none"),
    ],
    "tool.choice-required": [
        stream(tools=[tool()], tool_choice="required"),
        chat(choice(""), tools=[tool()], tool_choice="required"),
        chat(
            choice(f"{TEXT} {TEXT}", "length"),
            tools=[tool()],
            tool_choice="required",
        ),
        chat(tools=[tool()], tool_choice=allowed("required", "tide")),
    ],
    "tool.choice-named": [
        chat(tools=[tool()], tool_choice=named("tide")),
        calling(call(), call("ferry", id="call_2"), tool_choice=named("tide")),
        chat(functions=FUNCTIONS, function_call={"name": "tide"}),
        chat(tools=CUSTOM, tool_choice={"type": "custom", "custom": {"name": "tide"}}),
    ],
    "tool.choice-allowed": [calling(tool_choice=allowed("auto", "ferry"))],
    "tool.parallel-off": [
        fragments(head(0, ARGUMENTS), head(1, ARGUMENTS, id="call_2"), parallel_tool_calls=False)
    ],
    "tool-stream.index": [
        fragments(head(0, ARGUMENTS), head(0, ARGUMENTS, id="call_2"), tools=STRICT),
        fragments(head(), more(), head(name="ferry", id="call_2"), more()),
        fragments(head(ABSENT, ARGUMENTS), head(ABSENT, ARGUMENTS, id="call_2")),
        fragments(head(), more(ARGUMENTS[:5], 1), more(ARGUMENTS[5:], 2)),
        fragments(head(0, ARGUMENTS), head(2, ARGUMENTS, id="call_2")),
        fragments(head(-1), more(index=-1)),
        fragments(head(10**18), more(index=10**18)),
        fragments(head("0"), more(index="0")),
    ],
    "tool-stream.head-complete": [
        fragments(head(id=ABSENT), more(id="call_1")),
        fragments(head(name="ti"), more(function={"name": "de", "arguments": ARGUMENTS})),
    ],
    "tool-stream.id-once": [fragments(head(), more(id="call_1")), fragments(head(), more(id="b"))],
    "tool-stream.name-once": [fragments(head(), more(), more(function={"name": "tide"}))],
    "tool-stream.type-kept": [fragments(head(), more(type=None))],
    "tool-stream.function-each": [fragments(head(), more(), more(function=ABSENT))],
    "tool-stream.arguments-incremental": [
        fragments(head(), more('{"har'), more('{"harbour":'), more(), tools=STRICT),
        fragments(head(), more(ARGUMENTS[:5]), more(ARGUMENTS[5:]), more()),
        fragments(head(0, "{}"), more(ARGUMENTS[:5]), more(ARGUMENTS[5:])),
        fragments(head(), more(), more("{}")),
    ],
    "tool-stream.no-interleave": [fragments(head(), head(1, id="call_2"), more(), more(index=1))],
}
