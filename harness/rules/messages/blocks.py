"""Each block of a stream, followed from its start to its stop."""

from collections.abc import Iterator
from itertools import pairwise

from llmconform.harness.quoting import json_problem, show
from llmconform.harness.reply import Reply
from llmconform.harness.reply.messages import Block
from llmconform.harness.results import Level, Place
from llmconform.harness.rules.event_order import Order, out_of_order
from llmconform.harness.rules.messages.common import (
    ACCUMULATOR,
    RECORDINGS,
    legible_streams,
    messages_rule,
    ran_out,
    reader,
)
from llmconform.harness.rules.output.finish import ran_to_its_end
from llmconform.harness.rules.registry import Breaches, expected
from llmconform.providers.core.jsonvalues import Json, as_dict, as_int, as_list, as_str, parse_json
from llmconform.providers.dialects.messages.writer import DELTAS

BLOCK: Order = {
    "new": {"content_block_start": "open"},
    "open": {"content_block_delta": "open", "content_block_stop": "closed"},
}
THINKING: Order = {"thinking": {"thinking_delta": "thinking", "signature_delta": "signed"}}
# The end of the type of each block that a delta may go to.
FITS = {
    "text_delta": "text",
    "citations_delta": "text",
    "thinking_delta": "thinking",
    "signature_delta": "thinking",
    "input_json_delta": "tool_use",
}
BAD_INPUT = ["tool.strict-arguments", "tool.arguments-json", "tool.arguments-complete"]


def _streamed(reply: Reply) -> list[Block]:
    return [block for block in reader(reply).blocks if block.steps]


def _named(block: Block) -> str:
    kind = f"the {block.kind[:40]} block" if block.kind else "the block"
    return f"{kind} at index {show(block.steps[0].body.get('index'))}"


def _calls(reply: Reply) -> Iterator[tuple[Block, Json]]:
    """Each streamed call that the model made itself, with the definition of its tool."""
    tools = {as_str(as_dict(t).get("name")): t for t in as_list(reply.request.params.get("tools"))}
    for block in _streamed(reply):
        if block.kind == "tool_use" and not block.by_code:
            yield block, as_dict(tools.get(as_str(block.head.get("name"))))


def _finished_calls(reply: Reply) -> Iterator[tuple[Block, Json]]:
    """A cut can only damage the last block."""
    if not (reply.whole and reply.choices):
        return
    cut = None if ran_to_its_end(reply.choices[0]) else _streamed(reply)[-1:]
    yield from (call for call in _calls(reply) if not cut or call[0] is not cut[0])


@messages_rule(
    "messages.block-index",
    Level.MUST,
    evidence=ACCUMULATOR,
    breaks="The Python SDK raises IndexError or adds to the wrong block; TypeScript's loses input.",
    on=legible_streams,
    unless=["messages.block-open"],
)
def block_index(reply: Reply) -> Breaches:
    """Blocks start at the indexes 0, 1, 2 and so on."""
    message, _ = reader(reply).opening
    starts = reader(reply).steps_of("content_block_start")
    for position, step in enumerate(starts, len(as_list(message.get("content")))):
        if as_int(step.body.get("index")) not in (position, None):
            came = show(step.body["index"])
            yield expected(f"the next block at index {position}", came, Place(step.number, "index"))


@messages_rule(
    "messages.block-open",
    Level.MUST,
    evidence=ACCUMULATOR,
    breaks="The SDKs and the Vercel AI SDK raise, or run a call twice.",
    on=legible_streams,
    unless=["messages.events"],
    explains=["tool.id", "tool.name", *BAD_INPUT],
)
def block_open(reply: Reply) -> Breaches:
    """Deltas and stops go to a block that has started, and has not stopped."""
    for block in _streamed(reply):
        events = [(step.number, step.kind) for step in block.steps]
        yield from out_of_order(BLOCK, events, finished=False, of=_named(block))


@messages_rule(
    "messages.block-closed",
    Level.MUST,
    evidence=f"{RECORDINGS} Clients take a block up when it stops.",
    breaks="The Vercel AI SDK loses the call, and the official SDKs never announce the block.",
    on=legible_streams,
    unless=["messages.block-open", "messages.events"],
)
def block_closed(reply: Reply) -> Breaches:
    """Every block gets its `content_block_stop`."""
    if not ran_out(reply) or reply.stopped_short:
        return
    blocks = _streamed(reply)
    # Anthropic leaves a call open where the token limit cuts it.
    if blocks and blocks[-1].kind == "tool_use" and reply.finish_reason == "length":
        blocks.pop()
    # A call comes first, since it is the loss that a client feels.
    for block in sorted(blocks, key=lambda block: block.kind != "tool_use"):
        if block.steps[-1].kind != "content_block_stop":
            wanted = f"content_block_stop for {_named(block)}"
            yield expected(wanted, "no such event", Place(block.steps[-1].number))


@messages_rule(
    "messages.no-overlap",
    Level.SHOULD,
    evidence=RECORDINGS,
    breaks="A client that follows one block at a time adds deltas to the wrong one.",
    on=legible_streams,
    unless=["messages.block-open", "messages.block-closed", "messages.block-index"],
)
def no_overlap(reply: Reply) -> Breaches:
    """A block stops before the next one starts."""
    blocks = _streamed(reply)
    for block, later in pairwise(blocks):
        if block.steps[-1].number > later.steps[0].number:
            wanted = f"content_block_stop for {_named(block)}"
            yield expected(wanted, "the start of the next", Place(later.steps[0].number, "type"))


@messages_rule(
    "messages.delta-fits-block",
    Level.MUST,
    evidence=ACCUMULATOR,
    breaks="Claude Code ends the turn with an error, and the official SDKs drop the fragment.",
    on=legible_streams,
    unless=["messages.block-open"],
    explains=["messages.text-not-empty", "finish.reason-has-calls", *BAD_INPUT],
)
def delta_fits_block(reply: Reply) -> Breaches:
    """The type of each delta suits the type of its block."""
    for block in _streamed(reply):
        for step in block.steps:
            kind = as_str(step.delta.get("type"))
            if block.kind and not block.kind.endswith(FITS.get(kind, "")):
                wanted = f"{kind} only in a {FITS[kind]} block"
                yield expected(wanted, f"one in {_named(block)}", Place(step.number, "delta.type"))


@messages_rule(
    "messages.signature-last",
    Level.SHOULD,
    evidence=ACCUMULATOR,
    breaks="The SDKs keep only the last signature, so one sent in pieces is refused as history.",
    on=legible_streams,
)
def signature_last(reply: Reply) -> Breaches:
    """A thinking block has at most one `signature_delta`, after all its text."""
    for block in _streamed(reply):
        deltas = [(step.number, as_str(step.delta.get("type"))) for step in block.steps]
        yield from out_of_order(THINKING, deltas, finished=False, of=_named(block))


@messages_rule(
    "messages.input-by-delta",
    Level.MUST,
    evidence=RECORDINGS,
    breaks="Clients that join the deltas get an empty input, or the input twice.",
    on=legible_streams,
)
def input_by_delta(reply: Reply) -> Breaches:
    """A streamed call starts with the input `{}`, and its arguments follow as deltas."""
    for block, _ in _calls(reply):
        if as_dict(given := block.head.get("input")):
            came = f"{show(given)} at the start"
            came += ", and deltas too" if block.joined(*DELTAS["tool_use"]) else ", and no delta"
            yield expected("the input in input_json_delta", came, block.place.at("input"))


@messages_rule(
    "messages.input-sent",
    Level.SHOULD,
    evidence="Anthropic's recordings: even a call with no arguments has one empty delta.",
    breaks="The tool is called with an empty input.",
    on=legible_streams,
    unless=[
        *("messages.input-by-delta", "messages.block-open", "messages.call-input"),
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
            yield expected(wanted, "none", Place(block.steps[-1].number))


@messages_rule(
    "messages.input-json",
    Level.MUST,
    evidence="API reference: a call's `input` is an object, unless it is streamed eagerly.",
    breaks="The SDKs raise, or silently hand the tool part of its input.",
    on=legible_streams,
    unless=[
        *("messages.block-open", "messages.delta-fits-block", "finish.length-when-cut"),
        *("tool-stream.arguments-incremental", "tool.arguments-encoded-once"),
    ],
    explains=[*BAD_INPUT, "tool.arguments-not-empty"],
)
def input_json(reply: Reply) -> Breaches:
    """Unless they are cut short or all empty, a call's fragments join into one JSON object."""
    for block, tool in _finished_calls(reply):
        text = block.joined(*DELTAS["tool_use"])
        if (
            text
            and not isinstance(parse_json(text), dict)
            and not tool.get("eager_input_streaming")
        ):
            problem = json_problem(text)
            came = f"fragments that are not JSON: {problem}" if problem else show(text)
            place = Place(block.deltas("input_json_delta")[-1].number, "delta.partial_json")
            yield expected(f"a JSON object for {_named(block)}", came, place)
