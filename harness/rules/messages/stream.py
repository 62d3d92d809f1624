"""Checks the names and the order of a stream's events, for the message and for each block."""

from collections.abc import Iterator
from functools import partial
from itertools import pairwise

from llmconform.harness.reply import Reply
from llmconform.harness.reply.messages import BLOCK_EVENTS, BLOCK_OF_DELTA, Block, MessagesReader
from llmconform.harness.results import Level, Place
from llmconform.harness.rules.core import scopes
from llmconform.harness.rules.core.checks import Order, as_should, out_of_order
from llmconform.harness.rules.core.registry import Breaches, Harm, expected, rule
from llmconform.harness.rules.core.suppressors import ARGUMENT_RULES, INVALID_ARGUMENTS
from llmconform.harness.wording import json_problem, show, stops_short
from llmconform.providers.config.fields import Feature
from llmconform.providers.core.jsonvalues import Json, as_dict, as_int, as_list, as_str, parse_json

RECORDINGS = "Anthropic's recordings."
ACCUMULATORS = "The `anthropic` SDKs' accumulators, and Anthropic's recordings."
# `ping`, `error` and unknown events may come anywhere. Each rule has its own view of the order,
# since clients differ in which departures they survive.
LATER_EVENTS = (*BLOCK_EVENTS, "message_delta", "message_stop")
START_ORDER: Order = {"new": {"message_start": "open"}, "open": dict.fromkeys(LATER_EVENTS, "open")}
STOP_ORDER: Order = {"open": {**dict.fromkeys(LATER_EVENTS, "open"), "message_stop": "done"}}
DELTA_ORDER: Order = {
    "blocks": {**dict.fromkeys(BLOCK_EVENTS, "blocks"), "message_delta": "ending"},
    "ending": {"message_delta": "ending"},
}
BLOCK_ORDER: Order = {
    "new": {"content_block_start": "open"},
    "open": {"content_block_delta": "open", "content_block_stop": "closed"},
}
THINKING_ORDER: Order = {"thinking": {"thinking_delta": "thinking", "signature_delta": "signed"}}
# The end of the type of each block that a delta may go to.
BLOCK_TYPE_SUFFIXES = BLOCK_OF_DELTA | {"citations_delta": "text", "signature_delta": "thinking"}

stream_rule = partial(
    rule, evidence=ACCUMULATORS, on=scopes.parseable_chat_streams, dialects=["messages"]
)


def reader_of(reply: Reply) -> MessagesReader:
    assert isinstance(reply.reader, MessagesReader)
    return reply.reader


def _ended_cleanly(reply: Reply) -> bool:
    """Returns whether the server ended the stream by its own choice, and with no error."""
    return reply.exchange.failure is None and reply.error is None and not reply.stream.overflowed


def _event_types(reply: Reply) -> list[tuple[int | None, str]]:
    return [(event.number, event.kind) for event in reader_of(reply).events]


@stream_rule(
    "messages.event-name",
    Level.MUST,
    title="A streamed event has a missing or wrong name",
    breaks="The official SDKs go by the name, so they skip the event or see an empty stream.",
    on=scopes.chat_streams,
    unless=["sse.blank-line-between"],
)
def event_name(reply: Reply) -> Breaches:
    """Each event has an `event:` line that equals the `type` in its data."""
    for event in reply.events:
        kind = as_dict(event.json).get("type")
        if isinstance(kind, str) and event.name != kind:
            got = "no such line" if event.name == "message" else show(f"event: {event.name}")
            yield expected(f"the line {show(f'event: {kind}')}", got, Place(event.number))


@stream_rule(
    "messages.no-done",
    Level.SHOULD,
    title="A stream has a `[DONE]`, which this API lacks",
    evidence=f"{RECORDINGS} The official SDKs skip it.",
    breaks="A client that parses every payload as JSON raises.",
    on=scopes.chat_streams,
)
def no_done(reply: Reply) -> Breaches:
    """A stream has no `[DONE]`."""
    for event in reply.events:
        if event.done:
            yield expected("only JSON events", "[DONE]", Place(event.number))


@stream_rule(
    "messages.start",
    Level.MUST,
    title="A stream does not open with one `message_start`",
    breaks="The SDKs raise an error about the order of events.",
)
def start(reply: Reply) -> Breaches:
    """One `message_start` opens the stream, and there is no other."""
    for event in reader_of(reply).events_of("message_start")[1:2]:
        yield expected("one message_start", "a second", Place(event.number, "type"), "twice")
    yield from out_of_order(START_ORDER, _event_types(reply))


@stream_rule(
    "messages.start-empty",
    Level.MUST,
    title="A stream opens with a message that is already filled",
    breaks="The SDKs put each block after those in the start, so its deltas go to the wrong one.",
    explains=["messages.block-index"],
)
def start_empty(reply: Reply) -> Breaches:
    """The message in `message_start` has no content and no stop reason yet."""
    message, place = reader_of(reply).message
    if reader_of(reply).has_code_execution:
        return  # such a call may come whole in the start
    for key in ("content", "stop_reason"):
        if message.get(key):
            yield expected(f"no {key} in message_start", show(message[key]), place.at(key))


@stream_rule(
    "messages.stop",
    Level.MUST,
    title="A stream does not end with one `message_stop`",
    breaks="The TypeScript SDK raises, and other clients take part of a reply for the whole.",
    unless=["http.request-served"],
)
def stop(reply: Reply) -> Breaches:
    """One `message_stop` ends the stream, unless an `error` event does."""
    yield from out_of_order(STOP_ORDER, _event_types(reply))
    if _ended_cleanly(reply) and not reader_of(reply).events_of("message_stop"):
        got = f"the end of the body after event {len(reply.events)}"
        yield expected("message_stop", got, Place(len(reply.events) or None))


@stream_rule(
    "messages.blocks-before-delta",
    Level.SHOULD,
    title="A block goes on after `message_delta`",
    evidence=RECORDINGS,
    breaks="A client that ends the turn at `message_delta` loses what follows.",
    unless=["messages.start", "messages.stop"],
)
def blocks_before_delta(reply: Reply) -> Breaches:
    """No event of a block follows `message_delta`."""
    yield from out_of_order(DELTA_ORDER, _event_types(reply))


# Each block, from its start to its stop


def _streamed_blocks(reply: Reply) -> list[Block]:
    return [block for block in reader_of(reply).blocks if block.events]


def _block_name(block: Block) -> str:
    kind = f"the {block.kind[:40]} block" if block.kind else "the block"
    return f"{kind} at index {show(block.events[0].body.get('index'))}"


def _calls(reply: Reply) -> Iterator[tuple[Block, Json]]:
    """Yields each streamed call that the model made itself, with the definition of its tool."""
    tools = {as_str(as_dict(t).get("name")): t for t in as_list(reply.request.params.get("tools"))}
    for block in _streamed_blocks(reply):
        if block.kind == "tool_use" and not block.from_code_execution:
            yield block, as_dict(tools.get(as_str(block.start.get("name"))))


def _finished_calls(reply: Reply) -> Iterator[tuple[Block, Json]]:
    """Yields the calls that were not cut off. Only the last block can be."""
    if reply.whole and reply.choices and (blocks := _streamed_blocks(reply)):
        cut = None if reply.choices[0].is_complete else blocks[-1]
        yield from ((block, tool) for block, tool in _calls(reply) if block is not cut)


@stream_rule(
    "messages.block-index",
    Level.MUST,
    title="A streamed block has the wrong index",
    breaks="The Python SDK raises IndexError or adds to the wrong block; TypeScript's loses input.",
    unless=["messages.block-open"],
)
def block_index(reply: Reply) -> Breaches:
    """Blocks start at the indexes 0, 1, 2 and so on."""
    message, _ = reader_of(reply).message
    starts = reader_of(reply).events_of("content_block_start")
    for position, event in enumerate(starts, len(as_list(message.get("content")))):
        if as_int(event.body.get("index")) not in (position, None):
            got = show(event.body["index"])
            yield expected(f"the next block at index {position}", got, Place(event.number, "index"))


@stream_rule(
    "messages.block-open",
    Level.MUST,
    title="Streamed output goes to a block that is not open",
    breaks="The SDKs and the Vercel AI SDK raise, or run a call twice.",
    unless=["messages.events"],
    explains=["tool.id", "tool.name", *INVALID_ARGUMENTS],
)
def block_open(reply: Reply) -> Breaches:
    """Deltas and stops go to a block that has started, and has not stopped."""
    for block in _streamed_blocks(reply):
        events = [(event.number, event.kind) for event in block.events]
        yield from out_of_order(BLOCK_ORDER, events, of=_block_name(block))


@stream_rule(
    "messages.block-closed",
    Level.MUST,
    title="A streamed block is never closed",
    evidence=f"{RECORDINGS} Clients take a block up when it stops.",
    breaks="The Vercel AI SDK loses the call, and the official SDKs never announce the block.",
    unless=["messages.block-open", "messages.events"],
)
def block_closed(reply: Reply) -> Breaches:
    """Every block gets its `content_block_stop`."""
    if not _ended_cleanly(reply) or reply.stopped_short:
        return
    blocks = _streamed_blocks(reply)
    # Anthropic leaves a call open where the token limit cuts it.
    if blocks and blocks[-1].kind == "tool_use" and reply.finish_reason == "length":
        blocks.pop()
    # A call comes first, since losing one does a client the most harm.
    for block in sorted(blocks, key=lambda block: block.kind != "tool_use"):
        if block.events[-1].kind != "content_block_stop":
            wanted = f"content_block_stop for {_block_name(block)}"
            yield expected(wanted, "no such event", Place(block.events[-1].number))


@stream_rule(
    "messages.no-overlap",
    Level.SHOULD,
    title="Streamed blocks overlap",
    evidence=RECORDINGS,
    breaks="A client that follows one block at a time adds deltas to the wrong one.",
    unless=["messages.block-open", "messages.block-closed", "messages.block-index"],
)
def no_overlap(reply: Reply) -> Breaches:
    """A block stops before the next one starts."""
    for block, later in pairwise(_streamed_blocks(reply)):
        if block.events[-1].number > later.events[0].number:
            wanted = f"content_block_stop for {_block_name(block)}"
            yield expected(wanted, "the start of the next", Place(later.events[0].number, "type"))


@stream_rule(
    "messages.delta-fits-block",
    Level.MUST,
    title="Streamed output goes to the wrong kind of block",
    breaks="Claude Code ends the turn with an error, and the official SDKs drop the fragment.",
    unless=["messages.block-open"],
    explains=["messages.text-not-empty", "finish.reason-has-calls", *INVALID_ARGUMENTS],
)
def delta_fits_block(reply: Reply) -> Breaches:
    """The type of each delta suits the type of its block."""
    for block in _streamed_blocks(reply):
        for event in block.events:
            kind = as_str(event.delta.get("type"))
            if block.kind and not block.kind.endswith(BLOCK_TYPE_SUFFIXES.get(kind, "")):
                wanted = f"{kind} only in a {BLOCK_TYPE_SUFFIXES[kind]} block"
                got = f"one in {_block_name(block)}"
                yield expected(wanted, got, Place(event.number, "delta.type"))


@stream_rule(
    "messages.signature-last",
    Level.SHOULD,
    title="A thinking block's signature comes early or in pieces",
    breaks="The SDKs keep only the last signature, so one sent in pieces is refused as history.",
)
def signature_last(reply: Reply) -> Breaches:
    """A thinking block has at most one `signature_delta`, after all its text."""
    for block in _streamed_blocks(reply):
        deltas = [(event.number, as_str(event.delta.get("type"))) for event in block.events]
        yield from out_of_order(THINKING_ORDER, deltas, of=_block_name(block))


@stream_rule(
    "messages.input-by-delta",
    Level.MUST,
    title="A tool call's input comes in its opening event",
    feature=Feature.TOOLS,
    harm=Harm.OUTPUT,
    evidence=RECORDINGS,
    breaks="Clients that join the deltas get an empty input, or the input twice.",
)
def input_by_delta(reply: Reply) -> Breaches:
    """A streamed call starts with the input `{}`, and its arguments follow as deltas."""
    for block, _ in _calls(reply):
        if as_dict(given := block.start.get("input")):
            got = f"{show(given)} at the start"
            got += ", and deltas too" if block.joined("tool_use") else ", and no delta"
            yield expected("the input in input_json_delta", got, block.place.at("input"))


@stream_rule(
    "messages.input-sent",
    Level.SHOULD,
    title="A streamed tool call has no input",
    feature=Feature.TOOLS,
    harm=Harm.OUTPUT,
    evidence="Anthropic's recordings: even a call with no arguments has one empty delta.",
    breaks="The tool is called with an empty input.",
    unless=[
        "messages.input-by-delta",
        "messages.block-open",
        "messages.call-input",
        "tool.strict-arguments",
    ],
    explains=["tool.loose-arguments"],
)
def input_sent(reply: Reply) -> Breaches:
    """A streamed call to a tool that has required arguments gets an `input_json_delta`."""
    for block, tool in _finished_calls(reply):
        required = as_list(as_dict(tool.get("input_schema")).get("required"))
        if required and not block.deltas("input_json_delta"):
            wanted = f"input_json_delta for a tool that requires {show(required)}"
            yield expected(wanted, "none", Place(block.events[-1].number))


@stream_rule(
    "messages.input-json",
    Level.MUST,
    title="A streamed tool call's input is not a JSON object",
    feature=Feature.TOOLS,
    harm=Harm.OUTPUT,
    evidence="API reference: a call's `input` is an object, unless it is streamed eagerly.",
    breaks="The SDKs raise, or silently hand the tool part of its input.",
    unless=[
        "messages.block-open",
        "messages.delta-fits-block",
        "finish.length-when-cut",
        "tool-stream.arguments-incremental",
        "tool.arguments-encoded-once",
    ],
    explains=ARGUMENT_RULES,
)
def input_json(reply: Reply) -> Breaches:
    """Unless they are cut short or all empty, a call's fragments join into one JSON object. Where
    the tool is not strict and they are garbled, as a model may write them, this is a SHOULD."""
    for block, tool in _finished_calls(reply):
        text = block.joined("tool_use")
        is_eager = tool.get("eager_input_streaming")
        if text and not is_eager and not isinstance(parse_json(text), dict):
            problem = json_problem(text)
            got = f"fragments that are not JSON: {problem}" if problem else show(text)
            place = Place(block.deltas("input_json_delta")[-1].number, "delta.partial_json")
            breach = expected(f"a JSON object for {_block_name(block)}", got, place)
            is_garbled = problem and not stops_short(text) and not tool.get("strict")
            yield as_should(breach, "garbled") if is_garbled else breach
