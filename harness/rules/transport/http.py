"""Checks that a request was served, and in the form that it asked for."""

import re

from llmconform.harness.reply import Reply
from llmconform.harness.reply.body import read_stream
from llmconform.harness.results import BY_CASE, Level, Place
from llmconform.harness.rules.core import scopes
from llmconform.harness.rules.core.registry import Breach, Breaches, Harm, expected, shared_rule
from llmconform.harness.wording import json_problem, show
from llmconform.providers.core.exchange import Expect, Read
from llmconform.providers.core.jsonvalues import as_str

# What differs between two errors with one cause: quoted values, numbers and ids.
VALUES = re.compile(r"""(?<!\w)(["'`]).*?\1|\S*\d\S*""")
# An error in these words alone says nothing about its cause.
GENERIC_WORDS = frozenset(
    [
        "a",
        "about",
        "again",
        "an",
        "bad",
        "error",
        "exception",
        "failed",
        "failure",
        "gateway",
        "had",
        "has",
        "http",
        "internal",
        "invalid",
        "later",
        "none",
        "occurred",
        "please",
        "process",
        "processing",
        "request",
        "server",
        "service",
        "something",
        "sorry",
        "that",
        "the",
        "to",
        "try",
        "unavailable",
        "unexpected",
        "unknown",
        "upstream",
        "was",
        "went",
        "while",
        "wrong",
        "your",
    ]
)
NAME_WORDS = 10  # of an error's message, which name its fault


def failure_name(reply: Reply) -> str:
    """Returns the words by which a failure is told from others, if its error has any."""
    message = as_str(reply.error_object.get("message")) or reply.error or ""
    words = re.findall(r"[^\W\d]+", VALUES.sub(" ", message[:400]).lower())[:NAME_WORDS]
    return BY_CASE if GENERIC_WORDS.issuperset(words) else " ".join(words)


@shared_rule(
    "http.request-served",
    Level.MUST,
    title="Some valid requests fail",
    harm=Harm.OUTPUT,
    evidence="The sender knew the request to be valid.",
    breaks="The caller gets an exception or half an answer.",
    on=scopes.every,
)
def request_served(reply: Reply) -> Breaches:
    """A valid request gets a complete answer: no error status, in-band error, cut or silence."""
    if reply.exchange.expect is Expect.SERVED and reply.problem:
        event = reply.error_event
        place = Place(event.number if event else None)
        yield expected("an answer", reply.problem, place, failure_name(reply))


@shared_rule(
    "http.stream-honoured",
    Level.MUST,
    title="The `stream` setting is ignored",
    evidence="API reference: `stream`.",
    breaks="A streaming client reads no events, and a plain one cannot parse the body.",
    on=scopes.successes,
    unless=["http.known-request", "http.no-error-in-200"],
)
def stream_honoured(reply: Reply) -> Breaches:
    """A successful reply is an event stream exactly when the request set `stream: true`."""
    if reply.streamed and not reply.request.streamed:
        yield expected("one JSON body, since stream was not true", "an event stream")
    if reply.request.streamed and not reply.streamed and reply.exchange.failure is None:
        got = "one plain JSON body" if reply.json is not None else f"the body {quoted_body(reply)}"
        yield expected("an event stream for stream=true", got)


@shared_rule(
    "http.json-body",
    Level.MUST,
    title="A reply is not a JSON object",
    evidence="API reference: every response.",
    breaks="The client's JSON parser raises.",
    on=scopes.plain_successes,
    unless=["http.stream-honoured", "http.utf8"],
)
def json_body(reply: Reply) -> Breaches:
    """A successful reply that is not streamed is one JSON object."""
    if not isinstance(reply.json, dict):
        problem = json_problem(reply.body.decode(errors="replace"))
        got = f"a body that is not JSON: {problem}" if problem else quoted_body(reply)
        yield expected("a JSON object", got)


@shared_rule(
    "http.json-content-type",
    Level.MUST,
    title="A JSON reply has the wrong content type",
    evidence="API reference: the media type of every response.",
    breaks="OpenAI's Node SDK returns the body as a string.",
    on=scopes.plain_successes,
    unless=["http.stream-honoured", "http.json-body"],
)
def json_content_type(reply: Reply) -> Breaches:
    """A successful reply that is not streamed is labelled `application/json`."""
    yield from mislabelled(reply, "application/json")


@shared_rule(
    "http.no-error-in-200",
    Level.MUST,
    title="An error is sent with a successful status",
    evidence="API reference: an error has a 4xx or 5xx status.",
    breaks="The SDK raises nothing and retries nothing; the caller crashes on `choices`.",
    on=scopes.plain_successes,
)
def no_error_in_200(reply: Reply) -> Breaches:
    """An error that is known before the reply begins is not sent with a successful status."""
    if reply.error is not None:
        got = f"HTTP {reply.status} with the error {show(reply.error)}"
        yield expected("a 4xx or 5xx status for an error body", got, Place(path="error"))


@shared_rule(
    "http.utf8",
    Level.MUST,
    title="A reply is not valid UTF-8",
    evidence="RFC 8259 and the WHATWG standard allow no other encoding.",
    breaks="The SDK raises UnicodeDecodeError.",
    on=scopes.successes,
)
def utf8(reply: Reply) -> Breaches:
    """The body is valid UTF-8."""
    try:
        reply.body.decode()
    except UnicodeDecodeError as error:
        if error.reason == "unexpected end of data" and not reply.whole:
            return  # the bytes stopped within a character
        before = read_stream([Read(None, reply.body[: error.start])]).events
        got = f"the bytes {reply.body[error.start : error.start + 4].hex(' ')}"
        place = Place(len(before) + 1 if reply.streamed else None)
        yield expected("valid UTF-8", f"{got} at offset {error.start}", place)


@shared_rule(
    "http.known-request",
    Level.INFO,
    title="A request could not be checked",
    evidence="The rules cover chat completions, completions, embeddings and models.",
    breaks="Nothing, but the reply was not checked against its request.",
    on=lambda reply: reply.successful,
)
def known_request(reply: Reply) -> Breaches:
    """The request is to an API that the rules cover, and its body was recorded."""
    request = reply.request
    if reply.endpoint is None:
        yield Breach(f"no rule covers {show(f'{request.method} {request.path}')}")
    elif request.method != "GET" and not isinstance(request.body, dict):
        yield Breach("the request has no JSON object as its body, to compare the reply with")


def mislabelled(reply: Reply, wanted: str) -> Breaches:
    """Checks the content type. A recording may have lost its headers, so it need not have one."""
    known = reply.media_type is not None or reply.exchange.started is not None
    if known and reply.media_type != wanted:
        yield expected(f"content-type {wanted}", show(reply.media_type or None))


def quoted_body(reply: Reply) -> str:
    return show(reply.body[:400].decode(errors="replace"))
