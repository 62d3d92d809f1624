"""Checks how Chat uses server-sent events: data lines only, and `[DONE]` at the end."""

from functools import partial

from llmconform.harness.quoting import show
from llmconform.harness.reply import Reply
from llmconform.harness.results import Level, Place
from llmconform.harness.rules.core import scopes
from llmconform.harness.rules.core.registry import STREAMING, Breaches, Suppressor, expected, rule
from llmconform.harness.rules.transport.sse import quoted_line

sse_rule = partial(rule, on=scopes.streams, feature=STREAMING)


def _end_is_malformed(reply: Reply) -> bool:
    return b"DONE" in reply.body[-64:] or reply.error is not None


MALFORMED_END = [
    Suppressor(id, "[DONE] or an error came in a spoiled form", _end_is_malformed)
    for id in ("sse.json", "sse.known-fields")
]


@sse_rule(
    "sse.data-only",
    Level.SHOULD,
    evidence="API reference: data-only server-sent events. OpenAI sends no other field.",
    breaks="`onmessage` misses named events; the Python SDK raises on one that has no data.",
    unless=["sse.known-fields"],
)
def data_only(reply: Reply) -> Breaches:
    """A stream holds only `data` lines and comments, except that an error may be named."""
    for line in reply.stream.other_lines:
        if (line.field, line.value) != ("event", "error"):
            wanted = "only data: lines and comments"
            yield expected(wanted, quoted_line(line), Place(line.after + 1))


@sse_rule(
    "sse.done",
    Level.MUST,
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


@sse_rule(
    "sse.done-last",
    Level.MUST,
    evidence="API reference: `stream`.",
    breaks="Clients stop reading at `[DONE]`, and lose whatever follows.",
)
def done_last(reply: Reply) -> Breaches:
    """No event follows `[DONE]`."""
    for event in reply.events[:-1]:
        if event.done:
            following = reply.events[event.number]
            yield expected("nothing after [DONE]", show(following.data), Place(following.number))
