"""Checks the Messages API against the types of the `anthropic` package."""

from functools import cache

from llmconform.harness.reply.types.shape import (
    MISSING,
    Mismatch,
    Shape,
    ShapeBuilder,
    Violations,
    find_mismatches,
)
from llmconform.harness.reply.types.snapshot import FOLDER, Snapshot
from llmconform.providers.core.jsonvalues import Json

ROOTS = ("Message", "RawMessageStreamEvent", "MessageTokensCount")
SNAPSHOT = Snapshot(FOLDER / "messages.json", "anthropic", [f"anthropic.types:{n}" for n in ROOTS])
BLOCK = r"((message\.)?content|content_block)"
# A field belongs to the first group that it matches.
GROUPS = {
    "type-and-role": r"(message\.)?(type|role)",
    "envelope": r"message|(message\.)?(id|model)",
    "stop-reason": r"(message\.|delta\.)?stop_(reason|sequence)",
    "usage": r"(message\.)?usage(\.(\w+_tokens))?|input_tokens",
    "call-id": rf"{BLOCK}\.id",
    "call-name": rf"{BLOCK}\.name",
    "call-input": rf"{BLOCK}\.input",
    "signature": rf"({BLOCK}|delta)\.signature",
    "content": rf"{BLOCK}(\.(type|text|thinking|data))?",
    "events": r"index|delta(\.(type|text|thinking|partial_json))?",
    "other": r".*",
}


@cache
def _shapes() -> dict[str, Shape]:
    """Returns the SDK's types, widened wherever Anthropic's own replies do not fit them."""
    types = ShapeBuilder(SNAPSHOT, extensible=True)
    types.record("server_tool_usage.ServerToolUsage").required.clear()
    # A beta may bring a tool of any name.
    types.record("server_tool_use_block.ServerToolUseBlock").fields["name"].scalars.add(str)
    shapes = {name: types.root(name) for name in ROOTS}
    # A stream sends the signature last, and the SDKs do not need it at the start.
    streamed = ShapeBuilder(SNAPSHOT, extensible=True)
    streamed.record("thinking_block.ThinkingBlock").required.remove("signature")
    start = types.record("raw_content_block_start_event.RawContentBlockStartEvent")
    start.fields["content_block"].records = [
        streamed.record("thinking_block.ThinkingBlock") if "thinking" in record.fields else record
        for record in start.fields["content_block"].records
    ]
    return shapes


def message_mismatches(bodies: list[tuple[int | None, Json]]) -> list[Mismatch]:
    if not bodies:
        return []
    streamed = bodies[0][0] is not None
    shape = _shapes()["RawMessageStreamEvent" if streamed else "Message"]

    def violations(body: Json) -> Violations:
        if streamed and "type" not in body:  # some other kind of event, and the rest follows
            return iter([(("type",), Shape(scalars={str}), MISSING)])
        if not streamed and "content" not in body:
            return iter([(("content",), shape.records[0].fields["content"], MISSING)])
        return shape.walk(body, ())

    return find_mismatches(bodies, violations, GROUPS)


def count_mismatches(bodies: list[tuple[int | None, Json]]) -> list[Mismatch]:
    return find_mismatches(bodies, lambda b: _shapes()["MessageTokensCount"].walk(b, ()), GROUPS)
