"""Checks what a server need not have: `phase`, compaction, WebSockets and Open Responses."""

from functools import partial

from llmconform.harness.reply import Reply
from llmconform.harness.results import Level, Place
from llmconform.harness.rules.core import scopes
from llmconform.harness.rules.core.checks import as_should
from llmconform.harness.rules.core.registry import Breaches, Harm, declare, expected, rule
from llmconform.harness.rules.responses.stream import reader_of, stream_rule
from llmconform.harness.wording import show
from llmconform.providers.config.fields import Feature
from llmconform.providers.core.errors import is_error_event
from llmconform.providers.core.exchange import Endpoint
from llmconform.providers.core.jsonvalues import as_dict, as_str

SPECIFICATION = "Open Responses, of 2026-04-24"


@stream_rule(
    "responses.phase-kept",
    Level.SHOULD,
    title="A message loses its `phase`",
    breaks="The message is sent back without its phase, or commentary is shown as the answer.",
    unless=["responses.final-output", "responses.item-order", "responses.other-fields"],
    feature=Feature.PHASE,
)
def phase_kept(reply: Reply) -> Breaches:
    """A message that a stream gives a `phase` still has one when it is done, and the same one in
    the final response."""
    reader = reader_of(reply)
    final = {id: item for item in reader.output if (id := as_str(item.json.get("id")))}
    for item in reader.streamed_items:
        if item.type != "message" or not item.done:
            continue
        done, place = item.done
        if item.added and item.added.json.get("phase") and not done.get("phase"):
            wanted = f"the phase {show(item.added.json['phase'])} that it was added with"
            yield expected(wanted, "none", place.at("phase"))
        kept = final.get(as_str(done.get("id")))
        if kept and done.get("phase") not in (None, sent := kept.json.get("phase")):
            wanted = f"the phase {show(done['phase'])} of the streamed message"
            yield expected(wanted, show(sent), kept.place.at("phase"))


# Compaction


@rule(
    "responses.compact-shape",
    Level.MUST,
    title="Compaction returns nothing to go on from",
    evidence="API reference: compact a response, and OpenAI's recordings.",
    breaks="The client has nothing to go on from, and its session ends at the context window.",
    on=lambda reply: reply.endpoint is Endpoint.COMPACT and scopes.answers(reply),
    dialects=["responses"],
    feature=Feature.COMPACTION,
)
def compact_shape(reply: Reply) -> Breaches:
    """`/responses/compact` returns an `output` that is not empty, and any `compaction` item in it
    has its `encrypted_content`. That there is such an item, and that the object is a
    `response.compaction`, is a SHOULD."""
    body, output = reader_of(reply).response.json, reader_of(reply).output
    if not output:
        yield expected("the items to go on from", show(body.get("output")), Place(path="output"))
        return
    compactions = [item for item in output if item.json.get("type") == "compaction"]
    for item, place in compactions:
        if not as_str(content := item.get("encrypted_content")):
            yield expected("the compacted history", show(content), place.at("encrypted_content"))
    if not compactions:
        kinds = show([item.json.get("type") for item in output])
        yield as_should(expected("a compaction item", kinds, Place(path="output")), "no item")
    if body.get("object") != "response.compaction":
        got, place = show(body.get("object")), Place(path="object")
        yield as_should(expected('the object "response.compaction"', got, place), "object")


declare(
    "responses.compaction-carried",
    Level.MUST,
    "A `compaction` item that is sent back reaches the model, unless the request is refused.",
    title="A compacted conversation does not reach the model",
    harm=Harm.OUTPUT,
    evidence="API reference: compact a response. Token counts tell the server from the model.",
    breaks="After each compaction the agent has silently forgotten all that it did.",
    feature=Feature.COMPACTION,
    shows_ignored=[Feature.COMPACTION],
    by_case=False,
)


# The WebSocket transport. A turn's events are held to the rules of any stream.

socket_rule = partial(
    rule,
    evidence=f"{SPECIFICATION}: WebSocket transport.",
    on=lambda reply: reply.request.socket is not None,
    dialects=["responses"],
    feature=Feature.WEBSOCKET,
)
declare_for_socket = partial(
    declare, evidence=f"{SPECIFICATION}: WebSocket transport.", feature=Feature.WEBSOCKET
)


@socket_rule(
    "websocket.no-done",
    Level.SHOULD,
    title="A WebSocket sends `[DONE]`",
    breaks="A client that parses every message raises, or takes it for the end of its next turn.",
    explains=["sse.no-inband-error"],
)
def no_done(reply: Reply) -> Breaches:
    """A WebSocket carries only events, and no `[DONE]`."""
    for event in reply.events:
        if event.done:
            got = "[DONE]" + (", left over from the turn before" if event.number == 1 else "")
            yield expected("only events", got, Place(event.number))


@socket_rule(
    "websocket.error-message",
    Level.SHOULD,
    title="A refusal on a WebSocket is malformed",
    breaks="The client cannot tell what to retry, or goes on waiting for the turn to end.",
    explains=["sse.no-inband-error", "responses.envelope"],
)
def error_message(reply: Reply) -> Breaches:
    """A turn that is refused gets a message with `type: error`, an HTTP `status` and an `error`
    object."""
    sent = as_dict(reply.events[0].json if reply.events else reply.json)
    if not is_error_event(sent) or reply.status == 429:  # which may be the answer to the upgrade
        return
    event = 1 if reply.events else None
    if sent.get("type") != "error":
        yield expected('the type "error"', show(sent.get("type")), Place(event, "type"))
    if reply.successful:  # since the turn took its status from the message, if that had one
        yield expected("a 4xx or 5xx status", show(sent.get("status")), Place(event, "status"))


declare_for_socket(
    "websocket.stays-open",
    Level.SHOULD,
    "A WebSocket takes another turn after a response, and after a refusal.",
    title="A WebSocket closes after one turn",
    breaks="The client has to reconnect, and to send its whole history again.",
)
declare_for_socket(
    "websocket.continues",
    Level.SHOULD,
    "A WebSocket's latest response can be continued on it, even with `store: false`.",
    title="A response cannot be continued on its own WebSocket",
    breaks="Codex stores nothing and sends only what is new, so its second turn fails.",
    by_case=False,
)
declare_for_socket(
    "websocket.previous-not-found",
    Level.SHOULD,
    "A turn gets `previous_response_not_found` if it continues an unknown response, or one with "
    "`store: false` that is another connection's or whose continuation has failed.",
    title="An unknown previous response does not get the right error",
    breaks="The client does not know to resend its history, or what was to be dropped is kept.",
)


# Open Responses asks for more than OpenAI itself does, so none of these is a fault.

declare_for_suite = partial(
    declare,
    level=Level.INFO,
    evidence=f"The compliance suite of {SPECIFICATION}.",
    breaks="The server fails that suite. OpenAI's SDKs do not mind.",
    by_case=False,
)
declare_for_suite(
    "open-responses.schema",
    title="Replies would fail the Open Responses schema",
    statement="Responses and events have every key that Open Responses requires, and only its "
    "types. OpenAI's own replies often do not.",
)
declare_for_suite(
    "open-responses.line-ends",
    title="The Open Responses suite could not read its streams",
    statement="The lines of a stream end in LF. CRLF is legal, but that suite cannot read it.",
)
declare_for_suite(
    "open-responses.requests",
    title="A request of the Open Responses suite is not served",
    statement="The requests of Open Responses are served: with a system message, earlier turns, a "
    "`phase`, a tool or an image.",
    by_case=True,
)
declare_for_suite(
    "open-responses.compaction",
    title="Compaction would fail the Open Responses suite",
    statement="The server has `/responses/compact`, which answers 400 or 422 without a model.",
)
declare_for_suite(
    "open-responses.websocket",
    title="The server has no WebSocket for the Open Responses suite",
    statement="The server takes turns on a WebSocket.",
)
