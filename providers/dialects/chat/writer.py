"""Writes Chat's and the classic endpoints' replies, for the providers that make their own."""

import base64
import struct
import time
import uuid
from abc import abstractmethod
from collections import defaultdict
from collections.abc import Iterable, Sequence
from copy import deepcopy
from dataclasses import dataclass, field
from urllib.parse import unquote

from llmconform.providers.core.errors import ApiError
from llmconform.providers.core.exchange import Request
from llmconform.providers.core.jsonvalues import Json
from llmconform.providers.dialects.base import Framer, Writer

DONE = b"data: [DONE]\n\n"


def usage(prompt_tokens: int, completion_tokens: int, **details: Json) -> Json:
    return {
        "prompt_tokens": prompt_tokens,
        "completion_tokens": completion_tokens,
        "total_tokens": prompt_tokens + completion_tokens,
        **details,
    }


class _ChoicesWriter(Framer):
    """The base of the writers whose replies hold a list of choices."""

    trailer = DONE
    id_prefix: str
    chunk_object: str
    reply_object: str

    def __init__(self, request: Request, model: str) -> None:
        super().__init__(request)
        self._include_usage = bool(
            (request.params.get("stream_options") or {}).get("include_usage")
        )
        self.envelope: Json = {
            "id": self.id_prefix + uuid.uuid4().hex[:24],
            "object": self.chunk_object if self.streamed else self.reply_object,
            "created": int(time.time()),
            "model": model,
        }

    def close(self, usage: Json | None) -> bytes:
        if not self.streamed:
            return self._body({**self.envelope, "choices": self._choices(), "usage": usage})
        if self._include_usage and usage:
            return self._events({**self.envelope, "choices": [], "usage": usage}) + DONE
        return DONE

    def fail(self, error: ApiError) -> bytes:
        return self._events(error.body())

    def _chunk(self, choice: Json) -> bytes:
        pending_usage = {"usage": None} if self._include_usage else {}
        return self._events({**self.envelope, "choices": [choice], **pending_usage})

    @abstractmethod
    def _choices(self) -> list[Json]: ...


@dataclass
class _Message:
    texts: defaultdict[str, list[str]] = field(default_factory=lambda: defaultdict(list))
    calls: list[Json] = field(default_factory=list)
    logprobs: list[Json] | None = None
    finish_reason: str | None = None


class ChatWriter(_ChoicesWriter, Writer):
    id_prefix = "chatcmpl-"
    chunk_object = "chat.completion.chunk"
    reply_object = "chat.completion"

    def __init__(self, request: Request, model: str) -> None:
        super().__init__(request, model)
        self._messages = [_Message() for _ in range(request.params.get("n") or 1)]

    def open(self, usage: Json | None = None) -> bytes:
        indexes = range(len(self._messages))
        return b"".join(self._delta(at, {"role": "assistant", "content": ""}) for at in indexes)

    def text(
        self, text: str, index: int = 0, *, logprobs: list[Json] | None = None, key: str = "content"
    ) -> bytes:
        message = self._messages[index]
        message.texts[key].append(text)
        if logprobs is not None:
            message.logprobs = message.logprobs or []
            message.logprobs += logprobs
        return self._delta(index, {key: text}, logprobs=logprobs)

    def call(self, name: str, index: int = 0, *, call_id: str | None = None) -> bytes:
        calls = self._messages[index].calls
        call_id = call_id or f"call_{uuid.uuid4().hex[:24]}"
        calls.append(
            {"id": call_id, "type": "function", "function": {"name": name, "arguments": ""}}
        )
        piece = {"index": len(calls) - 1, **deepcopy(calls[-1])}
        return self._delta(index, {"tool_calls": [piece]})

    def arguments(self, fragment: str, index: int = 0, *, call: int = -1) -> bytes:
        calls = self._messages[index].calls
        calls[call]["function"]["arguments"] += fragment
        piece = {"index": call % len(calls), "function": {"arguments": fragment}}
        return self._delta(index, {"tool_calls": [piece]})

    def finish(self, reason: str, index: int = 0, *, stop_string: str = "") -> bytes:
        self._messages[index].finish_reason = reason
        return self._delta(index, {}, reason=reason)

    def _delta(
        self, index: int, delta: Json, logprobs: list[Json] | None = None, reason: str | None = None
    ) -> bytes:
        return self._chunk(_chat_choice(index, {"delta": delta}, logprobs, reason))

    def _choices(self) -> list[Json]:
        choices = []
        for index, written in enumerate(self._messages):
            no_content = None if written.calls or "refusal" in written.texts else ""
            message: Json = {"role": "assistant", "content": no_content, "refusal": None}
            message |= {key: "".join(pieces) for key, pieces in written.texts.items()}
            if written.calls:
                message["tool_calls"] = written.calls
            choices.append(
                _chat_choice(index, {"message": message}, written.logprobs, written.finish_reason)
            )
        return choices


def _chat_choice(index: int, output: Json, logprobs: list[Json] | None, reason: str | None) -> Json:
    wrapped = None if logprobs is None else {"content": logprobs, "refusal": None}
    return {"index": index, **output, "logprobs": wrapped, "finish_reason": reason}


class CompletionWriter(_ChoicesWriter):
    id_prefix = "cmpl-"
    chunk_object = "text_completion"
    reply_object = "text_completion"

    def __init__(self, request: Request, model: str) -> None:
        super().__init__(request, model)
        self._written: dict[int, Json] = {}

    def text(self, text: str, index: int = 0, *, logprobs: Json | None = None) -> bytes:
        """Adds text. `logprobs` holds the legacy parallel lists, such as `token_logprobs`."""
        written = self._written.setdefault(index, _text_choice(index))
        written["text"] += text
        if logprobs is not None:
            written["logprobs"] = written["logprobs"] or {}
            for key, values in logprobs.items():
                written["logprobs"].setdefault(key, []).extend(values)
        return self._chunk(_text_choice(index) | {"text": text, "logprobs": logprobs})

    def finish(self, reason: str, index: int = 0) -> bytes:
        self._written.setdefault(index, _text_choice(index))["finish_reason"] = reason
        return self._chunk(_text_choice(index) | {"finish_reason": reason})

    def _choices(self) -> list[Json]:
        return [self._written[index] for index in sorted(self._written)]


def _text_choice(index: int) -> Json:
    return {"index": index, "text": "", "logprobs": None, "finish_reason": None}


# The classic endpoints, and the refusals that our own providers share


def models_body(request: Request, names: Sequence[str], created: int) -> Json:
    """Returns the list of models, or the one that the path names."""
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


def embeddings_body(body: Json, vectors: Iterable[list[float]], tokens: int) -> Json:
    as_base64 = body.get("encoding_format") == "base64"
    data = [
        {
            "object": "embedding",
            "index": at,
            "embedding": _as_base64(vector) if as_base64 else vector,
        }
        for at, vector in enumerate(vectors)
    ]
    usage = {"prompt_tokens": tokens, "total_tokens": tokens}
    return {"object": "list", "data": data, "model": body["model"], "usage": usage}


def _as_base64(vector: list[float]) -> str:
    return base64.b64encode(struct.pack(f"<{len(vector)}f", *map(float, vector))).decode()


def no_such_model(name: str) -> ApiError:
    message = f"The model `{name}` does not exist."
    return ApiError(message, status=404, param="model", code="model_not_found")


def unknown_url(method: str, path: str) -> ApiError:
    return ApiError(f"Unknown request URL: {method} {path}.", status=404, code="unknown_url")


def context_overflow(context: int, detail: str, param: str | None = None) -> ApiError:
    """Returns the refusal of a long prompt. Clients know it by its code, or by how it begins."""
    message = f"This model's maximum context length is {context} tokens. However, {detail}."
    return ApiError(message, param=param, code="context_length_exceeded")
