"""Builds correct exchanges, so that a test states only the one thing that is wrong."""

import base64
import json
import struct
from dataclasses import replace

from llmconform.harness.reply import Reply
from llmconform.harness.rules import judge
from llmconform.providers.core.exchange import Exchange, Failure, FailureKind, Read, Request

ABSENT = object()
TEXT = "The sea is calm."
ARGUMENTS = '{"harbour":"Oban"}'
SCHEMA = {
    "type": "object",
    "properties": {"harbour": {"type": "string"}},
    "required": ["harbour"],
    "additionalProperties": False,
}
DONE = "data: [DONE]\n\n"


def broken(exchange):
    return [finding.rule for finding in judge(Reply(exchange), sdk=False)]


def fields(defaults, changes):
    return {key: value for key, value in (defaults | changes).items() if value is not ABSENT}


def respond(request, body, status=200, label="application/json"):
    text = body if isinstance(body, str | bytes) else json.dumps(body)
    data = text if isinstance(text, bytes) else text.encode()
    return Exchange(request, status, {"content-type": label}, [Read(None, data)])


def edit(exchange, old, new, count=-1):
    old, new = (part if isinstance(part, bytes) else part.encode() for part in (old, new))
    assert old in exchange.body
    return replace(exchange, reads=[Read(None, exchange.body.replace(old, new, count))])


def cut(exchange, length, kind=None):
    failure = kind and Failure(FailureKind(kind), "it stopped")
    return replace(exchange, reads=[Read(None, exchange.body[:length])], failure=failure)


def ask(**params):
    body = {"model": "m", "messages": [{"role": "user", "content": "How is the sea?"}]}
    return Request("/chat/completions", body | params)


def usage(completion=9, prompt=20, **changes):
    counts = {"prompt_tokens": prompt, "completion_tokens": completion}
    return fields(counts | {"total_tokens": prompt + completion}, changes)


def envelope(kind, **changes):
    return fields({"id": "c1", "object": kind, "created": 1_790_000_000, "model": "m"}, changes)


# Chat, not streamed


def choice(content=TEXT, finish="stop", index=0, logprobs=None, **message):
    message = fields({"role": "assistant", "content": content}, message)
    return {"index": index, "message": message, "logprobs": logprobs, "finish_reason": finish}


def chat(*choices, top=None, **params):
    """Builds a plain reply. `top` changes its top-level fields, and `params` go in the request."""
    body = envelope("chat.completion", choices=list(choices or [choice()]), usage=usage())
    return respond(ask(**params), fields(body, top or {}))


def tool(name="tide", parameters=SCHEMA, **more):
    return {"type": "function", "function": {"name": name, "parameters": parameters, **more}}


def call(name="tide", arguments=ARGUMENTS, **changes):
    function = fields({}, {"name": name, "arguments": arguments})
    return fields({"id": "call_1", "type": "function", "function": function}, changes)


def calling(*calls, finish="tool_calls", **params):
    made = choice(None, finish, tool_calls=list(calls or [call()]))
    return chat(made, **{"tools": [tool(), tool("ferry")]} | params)


def bound_to(schema=SCHEMA, strict=True):
    return {"type": "json_schema", "json_schema": {"name": "s", "schema": schema, "strict": strict}}


def token(text=TEXT, logprob=-0.1, top=()):
    alternatives = [{"token": "t", "logprob": value, "bytes": None} for value in top]
    entry = {"token": text, "logprob": logprob, "bytes": list(text.encode())}
    return entry | {"top_logprobs": alternatives}


def scored(*tokens, **params):
    return chat(choice(logprobs={"content": list(tokens)}), **{"logprobs": True} | params)


# Chat, streamed


def chunk(finish=None, index=0, top=None, **delta):
    made = fields({}, {"index": index, "delta": delta, "finish_reason": finish})
    return fields(envelope("chat.completion.chunk", choices=[made], usage=None), top or {})


def usage_chunk(**changes):
    return envelope("chat.completion.chunk", **{"choices": [], "usage": usage()} | changes)


OPEN = chunk(role="assistant", content="")
SAY = chunk(content=TEXT)
STOP = chunk("stop")


def stream(*events, end=DONE, **params):
    """Builds a stream. An event is a payload, or a string to send as it is."""
    lines = (
        event if isinstance(event, str) else f"data: {json.dumps(event)}\n\n"
        for event in events or (OPEN, SAY, STOP)
    )
    request = ask(**{"stream": True} | params)
    return respond(request, "".join(lines) + end, label="text/event-stream")


def saying(*texts, finish="stop", **params):
    return stream(OPEN, *(chunk(content=text) for text in texts), chunk(finish), **params)


def counted(*events, **options):
    return stream(*events, stream_options={"include_usage": True, **options})


def head(index=0, arguments="", **changes):
    return fields({}, {"index": index}) | call(arguments=arguments, **changes)


def more(arguments=ARGUMENTS, index=0, **changes):
    return fields({"index": index, "function": {"arguments": arguments}}, changes)


def fragments(*pieces, **params):
    deltas = (chunk(tool_calls=[piece]) for piece in pieces)
    return stream(OPEN, *deltas, chunk("tool_calls"), **{"tools": [tool(), tool("ferry")]} | params)


# The other endpoints


def legacy(*texts, finish="stop", scores=None, counts=None, **params):
    choices = [
        {"index": index, "text": text, "finish_reason": finish, "logprobs": scores}
        for index, text in enumerate(texts)
    ]
    request = Request("/completions", {"model": "m", "prompt": "The harbour light"} | params)
    return respond(request, envelope("text_completion", choices=choices, usage=counts or usage()))


def packed(*numbers, packing="f"):
    return base64.b64encode(struct.pack(f"<{len(numbers)}{packing}", *numbers)).decode()


def embedded(*vectors, **params):
    data = [{"object": "embedding", "index": n, "embedding": v} for n, v in enumerate(vectors)]
    inputs = [f"text {number}" for number in range(len(vectors))]
    counts = {"prompt_tokens": 4, "total_tokens": 4}
    body = {"object": "list", "data": data, "model": "m", "usage": counts}
    return respond(Request("/embeddings", {"model": "m", "input": inputs} | params), body)


def model(name="m", **changes):
    return fields({"id": name, "object": "model", "created": 0, "owned_by": "us"}, changes)


def listed(*models):
    return respond(Request("/models", method="GET"), {"object": "list", "data": list(models)})


def error(**changes):
    defaults = {"message": "No.", "type": "invalid_request_error", "param": None, "code": None}
    return {"error": fields(defaults, changes)}
