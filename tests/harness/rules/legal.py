"""Replies that look wrong, and that a careless version of some rule would flag."""

from dataclasses import replace

from llmconform.providers.core.exchange import Request
from tests.harness.rules import build as b
from tests.harness.rules import faulty_tools as t
from tests.harness.rules.faulty_content import answering, spending
from tests.harness.rules.faulty_framing import invalid, valid

AUDIO = {"id": "audio_1", "data": "AAAA", "transcript": "Hi"}
ECHOED = {
    "tokens": ["a", "b"],
    "token_logprobs": [None, -1],
    "top_logprobs": [None, {"b": -1, "c": -2}],
}
MODERATION = {"type": "error", "code": "busy", "message": "Try again."}
SORTED_KEYS = {"properties": {"answer": {}, "why": {}}, "required": ["why", "answer"]}

LEGAL = {
    "cr-line-ends": b.edit(b.stream(), "\n", "\r"),
    "no-space-after-data": b.edit(b.stream(), "data: ", "data:"),
    "payload-over-several-lines": b.edit(b.stream(), ', "object"', ',\ndata: "object"'),
    "comment-after-done": b.stream(end=b.DONE + ": bye"),
    "line-separator-in-text": b.edit(b.stream(), "sea", "s\u2028e\x85a"),
    "whitespace-before-json": b.edit(b.chat(), '{"id"', '\n \n{"id"'),
    "recording-without-a-label": replace(b.chat(), headers={}),
    "we-hung-up": valid(
        b.cut(b.stream(n=2, stream_options={"include_usage": True}), 300, "hung-up")
    ),
    "we-hung-up-within-a-line": b.cut(b.stream(b.OPEN, end="event"), -2, "hung-up"),
    "clean-refusal": invalid(b.respond(b.ask(stream=True), b.error(), 400)),
    "endpoint-not-there": b.respond(Request("/embeddings", {}), "Not Found", 404, "text/plain"),
    "feature-not-built": b.respond(b.ask(), b.error(), 501),
    "null-fields-in-deltas": b.stream(
        b.OPEN, b.chunk(content="Hi", role=None, tool_calls=None), b.STOP
    ),
    "one-token-repeated": b.saying("hello there ", "hello there ", "hello there "),
    "a-ruled-line": b.saying("-", "--", "----"),
    "continuous-usage": b.counted(
        b.OPEN, b.SAY | {"usage": b.usage()}, b.STOP, b.usage_chunk(), continuous_usage_stats=True
    ),
    "moderation-after-usage": b.counted(
        b.OPEN,
        b.SAY,
        b.STOP,
        b.usage_chunk(),
        b.usage_chunk(usage=None, moderation={"input": MODERATION, "output": MODERATION}),
    ),
    "audio-stream": b.stream(
        b.OPEN,
        b.chunk(role="assistant", audio=AUDIO),
        b.chunk(b.ABSENT, audio={"expires_at": 1_790_000_000}),
        modalities=["text", "audio"],
    ),
    "sentence-ends-at-the-limit": b.chat(max_tokens=9),
    "context-window-ran-out": spending(b.usage(9, 4087), b.choice(finish="length"), max_tokens=50),
    "reasoning-spent-the-limit": b.chat(b.choice("", "length"), max_tokens=9),
    "filtered-prompt": spending(b.usage(0, 0), b.choice(None, "content_filter")),
    "stop-at-the-start": b.chat(b.choice(""), stop=["The", ""]),
    "character-cut-by-the-limit": b.chat(b.choice("Ahoy \ufffd", "length")),
    "markup-that-was-asked-about": b.chat(
        b.choice("It is <think> or \ufffd."),
        messages=[{"role": "user", "content": "<think>\ufffd?"}],
    ),
    "json-cut-by-the-limit": b.chat(b.choice('{"har', "length"), response_format=b.bound_to()),
    "json-cut-by-a-stop": b.chat(b.choice('{"a": 1'), response_format=b.bound_to(), stop="}"),
    "stop-on-the-last-token": b.chat(
        b.choice('{"a": 1'), response_format=b.bound_to(), stop="}", max_tokens=9
    ),
    "dictation-ends-at-the-limit": b.chat(b.choice("How is the sea"), max_tokens=9),
    "invalid-request-accepted": invalid(b.chat(tools=[b.tool()], tool_choice=t.named("absent"))),
    "call-under-a-response-format": b.calling(response_format=b.bound_to()),
    "keys-sorted-by-the-recorder": answering('{"why": 1, "answer": 2}', SORTED_KEYS),
    "call-cut-by-the-limit": b.calling(
        b.call("ti", ""), finish="length", tool_choice=t.named("tide")
    ),
    "call-cut-before-it-parsed": b.chat(
        b.choice('{"name": "ti', "length"), tools=[b.tool()], tool_choice="required"
    ),
    "call-cut-in-its-lead-in": b.chat(
        b.choice("Let me look", "length"), tools=[b.tool()], tool_choice="required"
    ),
    "refusal-of-a-required-call": b.chat(
        b.choice(None, refusal="No."), tools=[b.tool()], tool_choice="required"
    ),
    "named-call-finishes-with-tool-calls": b.calling(tool_choice=t.named("tide")),
    "named-function-finishes-with-stop": t.legacy_call(
        "stop", functions=t.FUNCTIONS, function_call={"name": "tide"}
    ),
    "streamed-legacy-call": b.stream(
        b.chunk(role="assistant", function_call={"name": "tide", "arguments": ""}),
        b.chunk(function_call={"arguments": b.ARGUMENTS}),
        b.chunk("function_call", function_call=None),
        functions=t.FUNCTIONS,
    ),
    "custom-call": b.calling(t.custom_call("12"), tools=t.CUSTOM),
    "streamed-custom-call": b.fragments(
        {"index": 0, **t.custom_call("")}, {"index": 0, "custom": {"input": "12"}}, tools=t.CUSTOM
    ),
    "empty-strings-in-later-fragments": b.fragments(
        b.head(), b.more(id="", type="function", function={"name": "", "arguments": b.ARGUMENTS})
    ),
    "two-calls-in-one-chunk": b.stream(
        b.OPEN,
        b.chunk("tool_calls", tool_calls=[b.head(0, b.ARGUMENTS), b.head(1, b.ARGUMENTS, id="b")]),
        tools=[b.tool()],
    ),
    "logprob-rounded-above-zero": b.scored(b.token(logprob=3e-5)),
    "bias-beats-the-likeliest": b.scored(
        b.token(logprob=-9, top=[-0.1]), top_logprobs=1, temperature=0, logit_bias={"1": 100}
    ),
    "echo-holds-the-stop": b.legacy(
        "a.b", prompt="a.", echo=True, stop=".", logprobs=1, scores=ECHOED
    ),
    "best-of-is-billed": b.legacy(" shone", max_tokens=3, best_of=3),
    "legacy-with-no-output": b.legacy("", counts=b.usage(0, completion_tokens=b.ABSENT)),
    "prompt-as-tokens": b.legacy(" shone", prompt=[1, 2, 3]),
    "same-text-twice": b.embedded([0.6, 0.8], [0.6, 0.8], input=["Tide", "tide"]),
    "model-with-a-slash": b.respond(Request("/models/a%2Fb", method="GET"), b.model("a/b")),
}
