"""Compares a reply with the types of Open Responses, in its revision of 2026-04-24.

They are stricter than OpenAI's own replies: more keys are required, fewer may be null, and an
event or an item of any other type is invalid. Only what the suite's requests can bring is here.
"""

from collections.abc import Iterator
from functools import cache
from itertools import islice
from types import NoneType
from typing import Any

from llmconform.harness.reply import Reply
from llmconform.harness.reply.types import MAX_MISMATCHES, MISSING, Keys, ObjectShape, Shape
from llmconform.harness.wording import show
from llmconform.providers.core.exchange import Endpoint

# A type is a Python type, None, a literal string, a [list], a (union), or a dict of an object's
# keys, in which an optional one ends in `?`.
TEXT, COUNT = (str, None), (int, None)
STATUS = ("in_progress", "completed", "incomplete")
SCORE = {"token": str, "logprob": float, "bytes": [int]}
LOGPROBS = {"logprobs?": [SCORE | {"top_logprobs": [SCORE]}]}
CITATION = {"type": "url_citation", "url": str, "title": str, "start_index": int, "end_index": int}
PART = (
    {"type": "output_text", "text": str, "annotations": [CITATION], **LOGPROBS},
    {"type": ("input_text", "text", "summary_text", "reasoning_text"), "text": str},
    {"type": "refusal", "refusal": str},
    {"type": ("input_image", "input_file", "input_video")},
)
ROLE, PHASE = ("user", "assistant", "system", "developer"), ("commentary", "final_answer")
CALL = {"id": str, "call_id": str, "status": STATUS}
ITEM = (
    {
        "type": "message",
        "id": str,
        "status": STATUS,
        "role": ROLE,
        "content": [PART],
        "phase?": PHASE,
    },
    {"type": "function_call", "name": str, "arguments": str, **CALL},
    {"type": "function_call_output", "output": (str, [PART]), **CALL},
    {
        "type": "reasoning",
        "id": str,
        "summary": [PART],
        "content?": [PART],
        "encrypted_content?": str,
    },
    {"type": "compaction", "id": str, "encrypted_content": str, "created_by?": str},
)
USAGE = {
    **dict.fromkeys(("input_tokens", "output_tokens", "total_tokens"), int),
    "input_tokens_details": {"cached_tokens": int},
    "output_tokens_details": {"reasoning_tokens": int},
}
TOOL = {"type": "function", "name": str, "description": TEXT, "parameters": (dict, None)}
REASONING = {
    "effort": ("none", "low", "medium", "high", "xhigh", None),
    "summary": ("concise", "detailed", "auto", None),
}
RESPONSE = {
    **dict.fromkeys(("id", "status", "model", "service_tier"), str),
    **dict.fromkeys(("created_at", "top_logprobs"), int),
    **dict.fromkeys(("completed_at", "max_output_tokens", "max_tool_calls"), COUNT),
    **dict.fromkeys(("temperature", "top_p", "presence_penalty", "frequency_penalty"), float),
    **dict.fromkeys(("parallel_tool_calls", "store", "background"), bool),
    **dict.fromkeys(("instructions", "previous_response_id"), TEXT),
    **dict.fromkeys(("safety_identifier", "prompt_cache_key"), TEXT),
    "object": "response",
    "output": [ITEM],
    "incomplete_details": ({"reason": str}, None),
    "error": ({"code": str, "message": str}, None),
    "tools": [TOOL | {"strict": (bool, None)}],
    "tool_choice": ("none", "auto", "required", {"type": ("function", "allowed_tools")}),
    "truncation": ("auto", "disabled"),
    "text": {
        "format": {"type": ("text", "json_object", "json_schema")},
        "verbosity?": ("low", "medium", "high"),
    },
    "reasoning": (REASONING, None),
    "usage": (USAGE, None),
}
COMPACTION = {
    "id": str,
    "object": "response.compaction",
    "created_at": int,
    "output": [ITEM],
    "usage": USAGE,
}
IN_ITEM = {"item_id": str, "output_index": int}
IN_CONTENT, IN_SUMMARY = IN_ITEM | {"content_index": int}, IN_ITEM | {"summary_index": int}
DELTA = {"delta": str, "obfuscation?": str}
# Each event's fields, by its types without `response.`.
EVENTS: dict[str, dict[str, Any]] = {
    "created queued in_progress completed failed incomplete": {"response": RESPONSE},
    "output_item.added output_item.done": {"output_index": int, "item": (*ITEM, None)},
    "content_part.added content_part.done": IN_CONTENT | {"part": PART},
    "output_text.delta": IN_CONTENT | DELTA | LOGPROBS,
    "output_text.done": IN_CONTENT | {"text": str} | LOGPROBS,
    "output_text.annotation.added": IN_CONTENT
    | {"annotation_index": int, "annotation": (CITATION, None)},
    "refusal.delta reasoning.delta": IN_CONTENT | DELTA,
    "refusal.done": IN_CONTENT | {"refusal": str},
    "reasoning.done": IN_CONTENT | {"text": str},
    "reasoning_summary_part.added reasoning_summary_part.done": IN_SUMMARY | {"part": PART},
    "reasoning_summary_text.delta": IN_SUMMARY | DELTA,
    "reasoning_summary_text.done": IN_SUMMARY | {"text": str},
    "function_call_arguments.delta": IN_ITEM | DELTA,
    "function_call_arguments.done": IN_ITEM | {"arguments": str},
}


def departures(reply: Reply) -> Iterator[tuple[str, str | None]]:
    """Yields each field that does not fit, with its value in words, or None if it is missing."""
    response, compaction, event = _shapes()
    plain = compaction if reply.endpoint is Endpoint.COMPACT else response
    for _, body in reply.bodies:
        found = list(islice((event if reply.streamed else plain).walk(body, ()), MAX_MISMATCHES))
        # Of an object of another type, that alone is worth saying.
        foreign = {path[:-1] for path, _, got in found if path[-1] == "type" and got is not MISSING}
        for path, wanted, got in found:
            is_whole = int in wanted.scalars and type(got) is float and got.is_integer()
            has_default = got is MISSING and path[-1] in ("type", "object")  # in the suite
            if not (is_whole or has_default) and (path[-1] == "type" or path[:-1] not in foreign):
                yield _name(path), None if got is MISSING else show(got)


def _name(path: Keys) -> str:
    """Returns a field's name, which is the same in a plain reply and in each event of a stream."""
    keys = ["output" if key == "item" else key for key in path if isinstance(key, str)]
    return ".".join(keys).removeprefix("response.")


@cache
def _shapes() -> tuple[Shape, Shape, Shape]:
    events = (
        {"type": f"response.{kind}", "sequence_number": int, **fields}
        for kinds, fields in EVENTS.items()
        for kind in kinds.split()
    )
    return _shape(RESPONSE), _shape(COMPACTION), _shape(tuple(events))


def _shape(written: Any) -> Shape:
    shape = Shape()
    for member in written if isinstance(written, tuple) else [written]:
        match member:
            case str():
                shape.literals.append(member)
            case [inner]:
                shape.items = _shape(inner)
            case dict():
                fields = {key.removesuffix("?"): _shape(value) for key, value in member.items()}
                shape.records.append(ObjectShape(fields, [key for key in member if key in fields]))
            case _:
                shape.scalars |= {float, int} if member is float else {member or NoneType}
    return shape
