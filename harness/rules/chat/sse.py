"""How Chat uses server-sent events: data lines only, and `[DONE]` at the end."""

from llmconform.harness.quoting import show
from llmconform.harness.reply import Reply
from llmconform.harness.results import Level, Place
from llmconform.harness.rules import scopes
from llmconform.harness.rules.registry import Breaches, Cause, expected, rule
from llmconform.harness.rules.transport.sse import quoted_line


def _end_is_spoiled(reply: Reply) -> bool:
    return b"DONE" in reply.body[-64:] or reply.error is not None


SPOILED_END = [
    Cause(id, "[DONE] or an error came in a spoiled form", _end_is_spoiled)
    for id in ("sse.json", "sse.known-fields")
]


@rule(
    "sse.data-only",
    Level.SHOULD,
    evidence="API reference: data-only server-sent events. OpenAI sends no other field.",
    breaks="`onmessage` misses named events; the Python SDK raises on one that has no data.",
    on=scopes.streams,
    unless=["sse.known-fields"],
)
def data_only(reply: Reply) -> Breaches:
    """A stream holds only `data` lines and comments, except that an error may be named."""
    for line in reply.stream.other_lines:
        if (line.field, line.value) != ("event", "error"):
            yield expected(
                "only data: lines and comments", quoted_line(line), Place(line.after + 1)
            )


@rule(
    "sse.done",
    Level.MUST,
    evidence="API reference: `stream`.",
    breaks="A client cannot tell a finished stream from a cut one; some wait for the sentinel.",
    on=scopes.streams,
    unless=["http.request-served", *SPOILED_END],
)
def done(reply: Reply) -> Breaches:
    """A stream that does not end in an error ends with `data: [DONE]`."""
    if reply.hung_up or reply.error is not None or any(event.done for event in reply.events):
        return
    count, torn = len(reply.events), reply.stream.torn
    came = f"the end of the body after event {count}" if count else "a body with no events"
    if torn is not None:
        came = f"a body that stops within an event, at {show(torn[-40:])}"
    elif reply.choices and reply.stopped_short:
        came += ", before any finish_reason: the stream was cut"
    yield expected("data: [DONE] to end the stream", came, Place(count or None))


@rule(
    "sse.done-last",
    Level.MUST,
    evidence="API reference: `stream`.",
    breaks="Clients stop reading at `[DONE]`, and lose whatever follows.",
    on=scopes.streams,
)
def done_last(reply: Reply) -> Breaches:
    """No event follows `[DONE]`."""
    for event in reply.events[:-1]:
        if event.done:
            following = reply.events[event.number]
            yield expected("nothing after [DONE]", show(following.data), Place(following.number))
