"""The replies and refusals that our own providers have in common."""

import base64
import struct
from collections.abc import Iterable, Sequence
from urllib.parse import unquote

from llmconform.providers.core.errors import ApiError
from llmconform.providers.core.exchange import Request
from llmconform.providers.core.jsonvalues import Json


def models(request: Request, names: Sequence[str], created: int) -> Json:
    """The list of models, or the one that the path names."""
    entries = {
        name: {"id": name, "object": "model", "created": created, "owned_by": "llmconform"}
        for name in names
    }
    name = unquote(request.path.partition("?")[0].partition("/models")[2].strip("/"))
    if not name:
        return {"object": "list", "data": list(entries.values())}
    if name not in entries:
        raise no_such_model(name)
    return entries[name]


def embeddings(body: Json, vectors: Iterable[list[float]], tokens: int) -> Json:
    as_base64 = body.get("encoding_format") == "base64"
    data = [
        {"object": "embedding", "index": at, "embedding": _packed(vector) if as_base64 else vector}
        for at, vector in enumerate(vectors)
    ]
    usage = {"prompt_tokens": tokens, "total_tokens": tokens}
    return {"object": "list", "data": data, "model": body["model"], "usage": usage}


def _packed(vector: list[float]) -> str:
    return base64.b64encode(struct.pack(f"<{len(vector)}f", *map(float, vector))).decode()


def no_such_model(name: str) -> ApiError:
    message = f"The model `{name}` does not exist."
    return ApiError(message, status=404, param="model", code="model_not_found")


def unknown_url(method: str, path: str) -> ApiError:
    return ApiError(f"Unknown request URL: {method} {path}.", status=404, code="unknown_url")


def context_overflow(context: int, detail: str, param: str | None = None) -> ApiError:
    """Clients know this refusal by its code, or else by the way that it begins."""
    message = f"This model's maximum context length is {context} tokens. However, {detail}."
    return ApiError(message, param=param, code="context_length_exceeded")
