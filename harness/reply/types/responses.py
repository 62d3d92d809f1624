"""Checks a response and its events against the types of the `openai` package."""

from functools import cache
from types import NoneType

from llmconform.harness.reply.types.shape import (
    MISSING,
    Mismatch,
    ObjectShape,
    Shape,
    ShapeBuilder,
    Violations,
    find_mismatches,
)
from llmconform.harness.reply.types.snapshot import FOLDER, JSON_TYPES, Snapshot
from llmconform.providers.core.jsonvalues import Json

SNAPSHOT = Snapshot(
    FOLDER / "responses.json",
    "openai",
    ["openai.types.responses:Response", "openai.types.responses:ResponseStreamEvent"],
)
# A field belongs to the first group that it matches.
GROUPS = {
    "sequence": r"sequence_number",
    "envelope": r"type|response|(response\.)?(object|id|model|created_at|output|status)",
    "event-address": r"output_index|content_index|summary_index|item_id",
    "event-fields": r"delta|text|refusal|arguments|input|item|part",
    "usage-details": r"(response\.)?usage\.\w+_details\b.*",
    "usage-names": r"(response\.)?usage\b.*",
    "call-id": r".*\.call_id",
    "call-name": r"(.*output|item)\.name",
    "annotations": r".*\.annotations",
    "item-fields": r"((response\.)?output|item|part)\.((content|summary)\.)?"
    r"(type|id|role|content|summary|text|refusal|arguments|input)",
    "echo-keys": r"(response\.)?(tools|tool_choice|parallel_tool_calls)",
    "other-fields": r".*",
}
JUDGED_ITEM_TYPES = {"message", "reasoning", "function_call", "custom_tool_call"}
# Copies of the request's own values, whose types the client chose.
ECHOED = ("instructions", "prompt", "reasoning", "text", "tool_choice", "tools")
# The SDK requires these, and OpenAI's recorded replies do not always have them.
OPTIONAL = {
    "response_usage.InputTokensDetails": "cache_write_tokens",
    "response_text_delta_event.ResponseTextDeltaEvent": "logprobs",
    "response_text_done_event.ResponseTextDoneEvent": "logprobs",
    "response_function_call_arguments_done_event.ResponseFunctionCallArgumentsDoneEvent": "name",
}


@cache
def _shapes() -> tuple[ObjectShape, Shape]:
    """Returns the types of a response and of an event, widened where OpenAI's own do not fit."""
    builder = ShapeBuilder(SNAPSHOT, extensible=True)
    [response], event = builder.root("Response").records, builder.root("ResponseStreamEvent")
    for name, field in OPTIONAL.items():
        record = builder.record(name)
        record.required = [key for key in record.required if key != field]
    for name in ECHOED:
        response.fields[name] = Shape(set(JSON_TYPES.values()) - {NoneType})
        if name not in response.required:
            response.fields[name].scalars.add(NoneType)
    builder.record("response_error.ResponseError").fields["code"] = Shape({str})  # the list grows
    for item in response.fields["output"].items.records:  # type: ignore[union-attr]
        if JUDGED_ITEM_TYPES.isdisjoint(item.fields["type"].literals):  # the work of a hosted tool
            item.fields, item.required = {"type": item.fields["type"]}, []
    return response, event


def response_mismatches(bodies: list[tuple[int | None, Json]]) -> list[Mismatch]:
    response, event = _shapes()

    def of_response(body: Json) -> Violations:
        if "output" not in body:  # some other kind of object, and the rest follows from that
            return iter([(("output",), response.fields["output"], MISSING)])
        return response.walk(body, ())

    def of_event(body: Json) -> Violations:
        if not isinstance(body.get("type"), str):
            return iter([(("type",), Shape({str}), body.get("type", MISSING))])
        return event.walk(body, ())

    streamed = bodies and bodies[0][0] is not None
    return find_mismatches(bodies, of_event if streamed else of_response, GROUPS)
