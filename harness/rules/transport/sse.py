"""Checks the framing of server-sent events, from the content type to the last line."""

import codecs
from functools import partial

from llmconform.harness.reply import Reply
from llmconform.harness.results import Level, Place
from llmconform.harness.rules.core import scopes
from llmconform.harness.rules.core.registry import STREAMING, Breaches, expected, shared_rule
from llmconform.harness.rules.core.suppressors import MALFORMED_END
from llmconform.harness.rules.transport.http import mislabelled
from llmconform.harness.wording import json_problem, show
from llmconform.providers.http.sse import Line

sse_rule = partial(shared_rule, on=scopes.streams, feature=STREAMING)


@sse_rule(
    "sse.content-type",
    Level.MUST,
    title="A stream has the wrong content type",
    evidence="The WHATWG standard, and the API reference.",
    breaks="EventSource clients refuse the stream, and proxies buffer it.",
    unless=["http.stream-honoured"],
)
def content_type(reply: Reply) -> Breaches:
    """A stream is labelled `text/event-stream`."""
    yield from mislabelled(reply, "text/event-stream")


@sse_rule(
    "sse.json",
    Level.MUST,
    title="A streamed event is not JSON",
    evidence="API reference; the SDK parses every payload.",
    breaks="The SDK raises JSONDecodeError in mid-stream.",
)
def json_payloads(reply: Reply) -> Breaches:
    """Every data payload except `[DONE]` is one JSON object."""
    for event in reply.events:
        if not (isinstance(event.json, dict) or event.done or event.name == "error"):
            problem = json_problem(event.data)
            got = f"data that is not JSON: {problem}" if problem else show(event.json)
            yield expected("a JSON object or [DONE]", got, Place(event.number))


@sse_rule(
    "sse.blank-line-between",
    Level.MUST,
    title="Streamed events run together",
    evidence="The WHATWG standard: only a blank line ends an event.",
    breaks="Payloads merge into one event, so the SDK raises JSONDecodeError or sees nothing.",
)
def blank_line_between(reply: Reply) -> Breaches:
    """A blank line separates each payload from the next."""
    if reply.stream.first_unseparated:
        got = "the next data line straight after"
        yield expected("a blank line between events", got, Place(reply.stream.first_unseparated))


@sse_rule(
    "sse.final-blank-line",
    Level.MUST,
    title="A stream's last event is not closed",
    evidence="The WHATWG standard: an unfinished event is discarded.",
    breaks="The last event is silently lost.",
    unless=["sse.blank-line-between"],
)
def final_blank_line(reply: Reply) -> Breaches:
    """A blank line closes the last event too."""
    if reply.stream.unclosed and reply.exchange.failure is None:
        last = reply.events[-1]
        wanted = f"a blank line after the last event, {show(last.data)}"
        yield expected(wanted, "the end of the body", Place(last.number))


@sse_rule(
    "sse.known-fields",
    Level.MUST,
    title="A stream has lines that clients ignore",
    evidence="The WHATWG standard: a line with any other field name is ignored.",
    breaks="What the line carried never reaches the caller: an error looks like a normal end.",
)
def known_fields(reply: Reply) -> Breaches:
    """Every line is blank, a comment, or a `data`, `event`, `id` or `retry` field."""
    for line in reply.stream.unknown_lines:
        got = f"the unknown SSE field {show(line.field)}, which clients skip: {_quoted_line(line)}"
        yield expected("each payload or error in a data: line", got, Place(line.after + 1))


@sse_rule(
    "sse.no-inband-error",
    Level.SHOULD,
    title="A stream ends in an error after a successful status",
    evidence="No OpenAI recording has one. The framing is legal, but the request failed.",
    breaks="The SDK raises APIError in mid-stream, and does not retry.",
    unless=["http.request-served"],
)
def no_inband_error(reply: Reply) -> Breaches:
    """A stream that began with a successful status does not end in an error."""
    if event := reply.error_event:
        got = f"an error after HTTP {reply.status}: {show(reply.error)}"
        yield expected("the stream to finish", got, Place(event.number))


@sse_rule(
    "sse.no-byte-order-mark",
    Level.INFO,
    title="A stream begins with a byte order mark",
    evidence="The WHATWG standard allows one; OpenAI sends none.",
    breaks="The Python SDK loses the first line.",
)
def no_byte_order_mark(reply: Reply) -> Breaches:
    """A stream does not begin with a byte order mark."""
    if reply.body.startswith(codecs.BOM_UTF8):
        yield expected("the first line", "a byte order mark before it", Place(1))


def _quoted_line(line: Line) -> str:
    return show(f"{line.field}: {line.value}" if line.value else line.field)


# Chat alone: data lines only, and `[DONE]` at the end

chat_rule = partial(sse_rule, dialects=["chat"])


@chat_rule(
    "sse.data-only",
    Level.SHOULD,
    title="A stream has named events or other unexpected lines",
    evidence="API reference: data-only server-sent events. OpenAI sends no other field.",
    breaks="`onmessage` misses named events; the Python SDK raises on one that has no data.",
    unless=["sse.known-fields"],
)
def data_only(reply: Reply) -> Breaches:
    """A stream holds only `data` lines and comments, except that an error may be named."""
    for line in reply.stream.other_lines:
        if (line.field, line.value) != ("event", "error"):
            wanted = "only data: lines and comments"
            yield expected(wanted, _quoted_line(line), Place(line.after + 1))


@chat_rule(
    "sse.done",
    Level.MUST,
    title="A stream ends without `[DONE]`",
    evidence="API reference: `stream`.",
    breaks="A client cannot tell a finished stream from a cut one; some wait for the sentinel.",
    unless=["http.request-served", *MALFORMED_END],
)
def done(reply: Reply) -> Breaches:
    """A stream that does not end in an error ends with `data: [DONE]`."""
    if reply.hung_up or reply.error is not None or any(event.done for event in reply.events):
        return
    count, partial_event = len(reply.events), reply.stream.partial_event
    got = f"the end of the body after event {count}" if count else "a body with no events"
    if partial_event is not None:
        got = f"a body that stops within an event, at {show(partial_event[-40:])}"
    elif reply.choices and reply.stopped_short:
        got += ", before any finish_reason: the stream was cut"
    yield expected("data: [DONE] to end the stream", got, Place(count or None))


@chat_rule(
    "sse.done-last",
    Level.MUST,
    title="A stream goes on after `[DONE]`",
    evidence="API reference: `stream`.",
    breaks="Clients stop reading at `[DONE]`, and lose whatever follows.",
)
def done_last(reply: Reply) -> Breaches:
    """No event follows `[DONE]`."""
    for event in reply.events[:-1]:
        if event.done:
            following = reply.events[event.number]
            yield expected("nothing after [DONE]", show(following.data), Place(following.number))
