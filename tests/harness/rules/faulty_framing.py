"""Exchanges that each break one rule about HTTP, SSE, chunk order or errors, and no other."""

from dataclasses import replace

from llmconform.providers.core.exchange import Exchange, Expect, Failure, FailureKind, Request
from tests.harness.rules.build import (
    ABSENT,
    DONE,
    OPEN,
    SAY,
    STOP,
    TEXT,
    ask,
    chat,
    chunk,
    counted,
    cut,
    edit,
    error,
    respond,
    saying,
    stream,
    usage,
    usage_chunk,
)

SERVER_ERROR = error(type="server_error")
DROPPED = Exchange(ask(), failure=Failure(FailureKind.CUT, "reset"))


def valid(exchange):
    return replace(exchange, expect=Expect.SERVED)


def invalid(exchange):
    return replace(exchange, expect=Expect.REFUSED)


def two_choices(*events):
    return stream(*events, chunk("stop"), chunk("stop", 1), n=2)


FAULTY = {
    "http.request-served": [
        valid(respond(ask(), SERVER_ERROR, 500)),
        valid(respond(ask(), error(), 400)),
        valid(respond(ask(), "<html>Bad gateway</html>", 502, "text/html")),
        valid(respond(ask(), "", 301)),
        valid(DROPPED),
        valid(stream(OPEN, SAY, SERVER_ERROR, end="")),
        valid(stream(OPEN, SAY, end="")),
        valid(cut(stream(), 300, "cut")),
        valid(cut(chat(), 50, "timeout")),
    ],
    "http.stream-honoured": [
        chat(stream=True),
        stream(stream=False),
        respond(ask(stream=True), '{"a": 1}\n{"a": 2}\n', label="application/x-ndjson"),
    ],
    "http.json-body": [
        respond(ask(), "<html>Welcome</html>", label="text/html"),
        respond(ask(), ""),
        respond(ask(), "[]"),
        cut(chat(), 50),
        edit(chat(), '"logprobs": null', '"logprobs": -Infinity'),
        edit(chat(), '{"id"', '\ufeff{"id"'),
    ],
    "http.json-content-type": [
        replace(chat(), headers={"content-type": "text/plain"}),
        replace(chat(), headers={}, started=1.0),
    ],
    "http.no-error-in-200": [
        respond(ask(), {"error": "overloaded"}),
        respond(ask(stream=True), error()),
        respond(ask(), {"object": "error", "message": "No."}),
    ],
    "http.utf8": [edit(chat(), "sea", b"s\xe9a"), edit(stream(), "sea", b"\xf0\x9f")],
    "http.known-request": [
        respond(Request("/moderations", {}), {}),
        replace(stream(), request=Request("/chat/completions")),
    ],
    "sse.content-type": [replace(stream(), headers={"content-type": "application/json"})],
    "sse.json": [
        stream(OPEN, "data: keep-alive\n\n", SAY, STOP),
        stream(OPEN, "data:\n\n", SAY, STOP),
        stream("data: {'id': 'c1'}\n\n", SAY, STOP),
        stream(OPEN, SAY, "data: null\n\n", STOP),
        stream(end='data: "[DONE]"\n\n'),
        edit(stream(), "data: ", "data: data: "),
        edit(stream(), "}\n\n", "}", 1),
    ],
    "sse.blank-line-between": [edit(stream(), "\n\n", "\n", 1), edit(stream(), "\n\n", "\r\n")],
    "sse.final-blank-line": [stream(end="data: [DONE]\n"), stream(end="data: [DONE]")],
    "sse.known-fields": [
        stream(OPEN, SAY, '{"error": {"message": "No."}}\n', end=""),
        stream(OPEN, "ping\n\n", SAY, STOP),
        stream(end="[DONE]\n\n"),
        edit(stream(), "data: ", ""),
        edit(stream(), "data: ", "Data: "),
    ],
    "sse.data-only": [
        edit(stream(), "data: ", "event: chunk\ndata: "),
        stream("id: 1\n", OPEN, SAY, STOP),
    ],
    "sse.done": [
        cut(stream(), -len(DONE)),
        stream(OPEN, SAY, end="", stream_options={"include_usage": True}),
        cut(stream(), 300),
        stream(OPEN, SAY, end="da"),
        stream("", end=""),
    ],
    "sse.done-last": [stream(end=DONE * 2), stream(OPEN, SAY, DONE, STOP, end="")],
    "sse.no-inband-error": [
        stream(OPEN, SAY, SERVER_ERROR),
        stream(OPEN, "event: error\n", SERVER_ERROR, end=""),
        stream(OPEN, "event: error\ndata: overloaded\n\n", end=""),
    ],
    "sse.no-byte-order-mark": [stream("\ufeff", OPEN, SAY, STOP)],
    "stream.same-id": [stream(OPEN, SAY, STOP | {"id": "c2", "created": 1_790_000_001})],
    "stream.same-created": [stream(OPEN, SAY, STOP | {"created": 1_790_000_001})],
    "stream.same-model": [stream(OPEN, SAY, STOP | {"model": "other"})],
    "stream.empty-choices": [
        stream(OPEN, usage_chunk(usage=None), SAY, STOP),
        stream({"id": "", "object": "", "created": 0, "model": "", "choices": []}, OPEN, SAY, STOP),
    ],
    "stream.choices-open-in-order": [
        two_choices(*(chunk(index=index, role="assistant", content="Hi") for index in (1, 0)))
    ],
    "stream.role-first": [
        stream(chunk(content="Hi"), OPEN, STOP),
        stream(chunk(role="user"), SAY, STOP),
        two_choices(OPEN, SAY, chunk(index=1, content="Hi")),
    ],
    "stream.role-once": [stream(OPEN, SAY, chunk("stop", role="assistant"))],
    "stream.text-incremental": [
        saying("The", "The sea", "The sea is"),
        saying("The sea", " is calm.", TEXT),
    ],
    "stream.obfuscation-off": [
        stream(
            OPEN, SAY | {"obfuscation": "xy"}, STOP, stream_options={"include_obfuscation": False}
        )
    ],
    "finish.present": [stream(OPEN, SAY), stream(OPEN, chunk(ABSENT, content="Hi"))],
    "finish.key": [stream(OPEN, chunk(ABSENT, content="Hi"), STOP)],
    "finish.unchanged": [stream(OPEN, SAY, chunk("length"), STOP)],
    "finish.once": [stream(OPEN, SAY, STOP, STOP)],
    "finish.ends-output": [
        stream(OPEN, STOP, SAY),
        stream(OPEN, *[chunk("stop", content="a")] * 2),
    ],
    "usage.streamed": [counted(OPEN, SAY, STOP | {"x_groq": {"usage": usage()}})],
    "usage.not-unasked": [
        stream(OPEN, SAY, STOP | {"usage": usage()}),
        stream(OPEN, SAY, STOP, usage_chunk(), stream_options={"include_usage": False}),
    ],
    "usage.after-output": [counted(OPEN, SAY, usage_chunk(), STOP)],
    "usage.once": [counted(OPEN, SAY | {"usage": usage(1)}, STOP, usage_chunk())],
    "usage.own-chunk": [counted(OPEN, SAY, STOP | {"usage": usage()})],
    "usage.null-elsewhere": [
        counted(OPEN, SAY, chunk("stop", top={"usage": ABSENT}), usage_chunk())
    ],
    "error.invalid-gets-4xx": [
        respond(ask(temperature="warm"), SERVER_ERROR, 500),
        respond(ask(messages=[]), "Internal Server Error", 500, "text/plain"),
        respond(ask(), error(code="model_not_found"), 500),
        invalid(respond(ask(), SERVER_ERROR, 503)),
        invalid(DROPPED),
    ],
    "error.no-server-error": [
        respond(ask(), SERVER_ERROR, 500),
        respond(ask(temperature="warm"), SERVER_ERROR, 503),
    ],
    "error.envelope": [
        respond(ask(), {"detail": "No."}, 422),
        respond(ask(), {"error": "No."}, 400),
        respond(ask(), [error()], 400),
        respond(ask(), "<html>Not found</html>", 404, "text/html"),
        respond(ask(), "", 401),
    ],
    "error.not-streamed": [replace(stream(error()), status=400)],
    "error.content-type": [respond(ask(), error(), 400, "text/plain")],
    "error.field-types": [
        respond(ask(), error(code=400), 400),
        respond(ask(), error(type=ABSENT), 400),
    ],
    "error.all-keys": [respond(ask(), error(param=ABSENT), 400)],
    "error.status-fits-code": [
        respond(ask(), error(code="invalid_api_key"), 400),
        respond(ask(), error(code="model_not_found"), 400),
    ],
}
