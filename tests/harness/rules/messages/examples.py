"""Exchanges of the Messages API that break one rule and no other, and odd ones that break none."""

from tests.harness.rules.build import ABSENT, ARGUMENTS, TEXT, edit
from tests.harness.rules.messages.build import (
    STOP,
    TOOLS,
    call_stream,
    called,
    calling,
    closed,
    counted,
    delta,
    ending,
    events,
    message,
    opened,
    plain,
    refused,
    said,
    start,
    stream,
    text,
    thinking,
    usage,
    use,
)

THOUGHT = [opened(thinking("", signature=ABSENT)), delta("thinking_delta", thinking="Waves.")]
SIGNED = delta("signature_delta", signature="c2ln")
RESULT = {"type": "tool_result", "tool_use_id": "toolu_1", "content": "High."}
AFTER_CALL = [
    {"role": "user", "content": "The tide?"},
    {"role": "assistant", "content": [use()]},
    {"role": "user", "content": [RESULT]},
]
SEARCH = {"type": "server_tool_use", "id": "srvtoolu_1", "name": "web_search", "input": {}}
LAST_EVENT = 'data: {"type": "message_stop"}\n\n'

FAULTY = {
    "messages.event-name": [
        edit(stream(*said()), "event: message_stop\n", ""),
        edit(stream(*said()), "event: content_block_delta", "event: delta"),
    ],
    "messages.no-done": [edit(stream(*said()), LAST_EVENT, f"{LAST_EVENT}data: [DONE]\n\n")],
    "messages.start": [events(*said(), ending(), STOP), stream(start(), *said())],
    "messages.start-empty": [
        events(start(text("The")), *said(), ending(), STOP),
        events(start(stop_reason="end_turn"), *said(), ending(), STOP),
    ],
    "messages.stop": [
        events(start(), *said(), ending()),
        events(start(), *said()[:2]),
        events(start(), *said(), ending(), STOP, STOP),
        events(start(), *said(), STOP, ending()),
    ],
    "messages.blocks-before-delta": [events(start(), *said()[:2], ending(), closed(), STOP)],
    "messages.block-index": [stream(*said(1)), stream(*said(), *said())],
    "messages.block-open": [
        stream(*said()[1:]),
        stream(*said(), closed()),
        stream(*said(), closed(1)),
        stream(*said(), delta("text_delta", text=" Very.")),
    ],
    "messages.block-closed": [stream(*said()[:2]), call_stream(*called(ARGUMENTS)[:-1])],
    "messages.no-overlap": [call_stream(*said()[:2], *called(ARGUMENTS, index=1), closed())],
    "messages.delta-fits-block": [
        stream(*said()[:2], delta("thinking_delta", thinking="Hm."), closed()),
        call_stream(*called(ARGUMENTS)[:-1], delta("text_delta", text="Done."), closed()),
    ],
    "messages.signature-last": [stream(*THOUGHT, SIGNED, SIGNED, closed(), *said(1))],
    "messages.input-by-delta": [call_stream(*called(input={"harbour": "Oban"}))],
    "messages.input-sent": [call_stream(*called())],
    "messages.input-json": [call_stream(*called(ARGUMENTS[:-1])), call_stream(*called("[1]"))],
    "messages.type-and-role": [plain(message(text(), role="model"))],
    "messages.envelope": [plain(message(text(), id=ABSENT))],
    "messages.content": [
        plain(message(content=TEXT)),
        plain(message(content=None)),
        plain({"choices": []}),
        stream(opened({"type": "text"}), *said()[1:]),
    ],
    "messages.call-input": [calling(use(input=ARGUMENTS)), calling(use(input=None))],
    "messages.signature": [plain(message(thinking(signature=None), text()))],
    "messages.events": [edit(stream(*said()), '"index": 0, "delta"', '"delta"')],
    "messages.stop-reason": [plain(message(text(), stop_reason="stop"))],
    "messages.usage": [
        plain(message(text(), usage=ABSENT)),
        plain(message(text(), usage={"prompt_tokens": 20, "completion_tokens": 9})),
        events(start(usage=ABSENT), *said(), ending(), STOP),
        counted({"tokens": 20}),
    ],
    "messages.other": [plain(message(text(), usage=usage(service_tier=7)))],
    "messages.ids-not-empty": [plain(message(text(), model=""))],
    "messages.stop-reason-given": [
        plain(message(text(), stop_reason=None)),
        events(start(), *said(), STOP),
        stream(*said(), ending("max_tokens")),
    ],
    "messages.stop-sequence-named": [
        plain(message(text(), stop_reason="stop_sequence"), stop_sequences=["!"]),
        plain(message(text(), stop_sequence="!"), stop_sequences=["!"]),
    ],
    "messages.text-not-empty": [calling(text(""), use())],
    "messages.call-id-characters": [calling(use(id="functions.tide:0"))],
    "messages.call-id-new": [calling(use(), use()), calling(use(), messages=AFTER_CALL)],
    "messages.cache-apart": [
        plain(message(text(), usage=usage(cache_creation_input_tokens=20))),
        plain(message(text(), usage=usage(input_tokens=900, cache_read_input_tokens=900))),
    ],
    "messages.counts-not-negative": [
        plain(message(text(), usage=usage(input_tokens=-4, cache_read_input_tokens=24)))
    ],
    "messages.start-counts-prompt": [
        events(start(usage=usage(input_tokens=0)), *said(), ending(), STOP)
    ],
    "messages.count-positive": [counted({"input_tokens": 0})],
    "messages.error-envelope": [refused(type=ABSENT), refused(kind=None)],
    "messages.error-type": [refused(401), refused(kind="BadRequestError")],
}

# The rules about meaning, as this API words them.
SHARED = {
    "choice.reasoning-off": plain(message(thinking(), text()), thinking={"type": "disabled"}),
    "choice.stop-sequence": plain(message(text()), stop_sequences=["calm"]),
    "choice.token-limit": plain(message(text()), max_tokens=8),
    "finish.calls-have-reason": plain(
        message(use()), tools=TOOLS, tool_choice={"type": "tool", "name": "tide"}
    ),
    "finish.reason-has-calls": calling(text()),
    "finish.stop-has-output": plain(message()),
    "tool.id": calling(use(id="")),
    "tool.choice-required": plain(message(text()), tools=TOOLS, tool_choice={"type": "any"}),
    "structured.json": plain(
        message(text()), output_config={"format": {"type": "json_schema", "schema": {}}}
    ),
    "usage.nonzero": plain(message(text(), usage=usage(input_tokens=0))),
}

LEGAL = {
    "pings-and-unknown-events": stream({"type": "ping"}, *said(), {"type": "newer"}),
    "unknown-block": plain(message({"type": "newer", "input": 7}, text())),
    "signed-thinking": stream(*THOUGHT, SIGNED, closed(), *said(1)),
    "empty-signature": plain(message(thinking(signature=""), text())),
    "call-with-one-empty-fragment": call_stream(
        *called(""), tools=[{"name": "tide", "input_schema": {"type": "object"}}]
    ),
    "call-cut-and-left-open": stream(
        *called('{"harb')[:-1], reason="max_tokens", tools=TOOLS, max_tokens=9
    ),
    "plain-call-cut": plain(
        message(use(input={}), stop_reason="max_tokens"), tools=TOOLS, max_tokens=9
    ),
    "silence-after-a-result": plain(message(), messages=AFTER_CALL, tools=TOOLS),
    "whole-prompt-from-the-cache": plain(
        message(text(), usage=usage(input_tokens=0, cache_read_input_tokens=20))
    ),
    "half-the-prompt-from-the-cache": plain(
        message(text(), usage=usage(cache_read_input_tokens=20))
    ),
    "server-tool-past-the-limit": plain(
        message(SEARCH, text()),
        max_tokens=4,
        tools=[{"type": "web_search_20250305", "name": "web_search"}],
        tool_choice={"type": "any"},
    ),
    "paused-turn": plain(message(SEARCH, stop_reason="pause_turn")),
    "schema-not-enforced": plain(
        message(text("{"), stop_reason="schema_enforcement_failed"),
        output_config={"format": {"type": "json_schema", "schema": {}}},
    ),
    "window-reached": plain(
        message(text(), stop_reason="model_context_window_exceeded", usage=usage(input_tokens=8183))
    ),
    "refusal": plain(message(stop_reason="refusal")),
    "overloaded": refused(429, "rate_limit_error"),
}
