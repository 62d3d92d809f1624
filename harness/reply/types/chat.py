"""Checks Chat Completions and the classic endpoints against the types of the `openai` package."""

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
    shape_at,
)
from llmconform.harness.reply.types.snapshot import FOLDER, Snapshot
from llmconform.providers.core.exchange import Endpoint, Request
from llmconform.providers.core.jsonvalues import Json

SNAPSHOT = Snapshot(
    FOLDER / "chat.json",
    "openai",
    [
        "openai.types.chat:ChatCompletion",
        "openai.types.chat:ChatCompletionChunk",
        "openai.types:Completion",
        "openai.types:CreateEmbeddingResponse",
        "openai.types:Model",
    ],
)
# A field belongs to the first group that it matches.
GROUPS = {
    "object": r"object",
    "envelope": r"id|model|created",
    "entries": r"data\b.*|owned_by",
    "choices": r"choices(\.index|\.message|\.delta)?",
    "content": r"choices\.(text|(message|delta)\.content)",
    "role": r".*\.role",
    "finish-reason": r".*\.finish_reason",
    "call-index": r".*\.tool_calls\.index",
    "call-id": r".*\.tool_calls\.id",
    "call-type": r".*\.tool_calls\.type",
    "call-name": r".*_calls?\b.*\.name",
    "call-arguments": r".*_calls?\b.*\.(arguments|input)",
    "calls": r".*_calls?\b.*",
    "usage": r"usage\b.*",
    "logprobs": r"choices\.logprobs\b.*",
    "service-tier": r"service_tier",
    "other": r".*",
}


@cache
def response_shape(endpoint: Endpoint, streamed: bool, listing: bool) -> Shape:
    """Returns the SDK's type, widened wherever OpenAI's own replies do not fit it."""
    types = ShapeBuilder(SNAPSHOT)
    match endpoint:
        case Endpoint.CHAT if streamed:
            shape = types.root("ChatCompletionChunk")
            shape_at(shape, "choices.delta.tool_calls.type").literals.append("custom")
        case Endpoint.CHAT:
            shape = types.root("ChatCompletion")
        case Endpoint.COMPLETIONS:
            shape = types.root("Completion")
            shape_at(shape, "usage").records[0].required.remove("completion_tokens")  # when zero
            for null_for_a_first_token in ("token_logprobs", "top_logprobs"):
                shape_at(shape, f"choices.logprobs.{null_for_a_first_token}").scalars.add(NoneType)
            if streamed:
                shape_at(shape, "choices").records[0].required.remove("finish_reason")
                shape_at(shape, "choices.finish_reason").scalars.add(NoneType)
        case Endpoint.EMBEDDINGS:
            shape = types.root("CreateEmbeddingResponse")
            shape_at(shape, "data").records[0].fields["embedding"].scalars.add(str)  # base64
        case Endpoint.MODELS if listing:
            page = {"object": Shape(literals=["list"]), "data": Shape(items=types.root("Model"))}
            shape = Shape(records=[ObjectShape(page, list(page))])
        case Endpoint.MODELS:
            shape = types.root("Model")
    return shape


def is_listing(request: Request) -> bool:
    return request.path.partition("?")[0].rstrip("/").endswith(Endpoint.MODELS)


def is_notice(body: Json) -> bool:
    """Returns whether a chunk has no choices and no usage, like a content filter's report."""
    return body.get("choices") == [] and not body.get("usage")


def chat_mismatches(request: Request, bodies: list[tuple[int | None, Json]]) -> list[Mismatch]:
    if request.endpoint is None or not bodies:
        return []
    streamed = bodies[0][0] is not None
    record = response_shape(request.endpoint, streamed, is_listing(request)).records[0]
    core = next((key for key in ("choices", "data") if key in record.fields), None)

    def violations(body: Json) -> Violations:
        if streamed and is_notice(body) and not body.get("object"):
            return iter([])  # the SDK skips these
        if core and core not in body:  # some other kind of object, and the rest follows from that
            return iter([((core,), record.fields[core], MISSING)])
        return record.walk(body, ())

    return find_mismatches(bodies, violations, GROUPS)
