"""Writes chat and legacy completions, for the providers that do not get them from a server."""

import time
import uuid
from abc import abstractmethod
from collections import defaultdict
from copy import deepcopy
from dataclasses import dataclass, field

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
    trailer = DONE
    id_prefix: str
    chunk_object: str
    reply_object: str

    def __init__(self, request: Request, model: str) -> None:
        super().__init__(request)
        self._usage_asked = bool((request.params.get("stream_options") or {}).get("include_usage"))
        self.envelope: Json = {
            "id": self.id_prefix + uuid.uuid4().hex[:24],
            "object": self.chunk_object if self.streamed else self.reply_object,
            "created": int(time.time()),
            "model": model,
        }

    def close(self, usage: Json | None) -> bytes:
        if not self.streamed:
            return self._body({**self.envelope, "choices": self._choices(), "usage": usage})
        if self._usage_asked and usage:
            return self._events({**self.envelope, "choices": [], "usage": usage}) + DONE
        return DONE

    def fail(self, error: ApiError) -> bytes:
        return self._events(error.body())

    def _chunk(self, choice: Json) -> bytes:
        pending_usage = {"usage": None} if self._usage_asked else {}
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
    id_prefix, chunk_object, reply_object = "chatcmpl-", "chat.completion.chunk", "chat.completion"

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
        for index, made in enumerate(self._messages):
            silent = None if made.calls or "refusal" in made.texts else ""
            message: Json = {"role": "assistant", "content": silent, "refusal": None}
            message |= {key: "".join(pieces) for key, pieces in made.texts.items()}
            if made.calls:
                message["tool_calls"] = made.calls
            choices.append(
                _chat_choice(index, {"message": message}, made.logprobs, made.finish_reason)
            )
        return choices


def _chat_choice(index: int, output: Json, logprobs: list[Json] | None, reason: str | None) -> Json:
    wrapped = None if logprobs is None else {"content": logprobs, "refusal": None}
    return {"index": index, **output, "logprobs": wrapped, "finish_reason": reason}


class CompletionWriter(_ChoicesWriter):
    id_prefix, chunk_object, reply_object = "cmpl-", "text_completion", "text_completion"

    def __init__(self, request: Request, model: str) -> None:
        super().__init__(request, model)
        self._made: dict[int, Json] = {}

    def text(self, text: str, index: int = 0, *, logprobs: Json | None = None) -> bytes:
        """`logprobs` holds the legacy parallel lists: `tokens`, `token_logprobs` and so on."""
        made = self._made.setdefault(index, _text_choice(index))
        made["text"] += text
        if logprobs is not None:
            made["logprobs"] = made["logprobs"] or {}
            for key, values in logprobs.items():
                made["logprobs"].setdefault(key, []).extend(values)
        return self._chunk(_text_choice(index) | {"text": text, "logprobs": logprobs})

    def finish(self, reason: str, index: int = 0) -> bytes:
        self._made.setdefault(index, _text_choice(index))["finish_reason"] = reason
        return self._chunk(_text_choice(index) | {"finish_reason": reason})

    def _choices(self) -> list[Json]:
        return [self._made[index] for index in sorted(self._made)]


def _text_choice(index: int) -> Json:
    return {"index": index, "text": "", "logprobs": None, "finish_reason": None}
