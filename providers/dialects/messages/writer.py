"""Writes messages and errors as Anthropic does, for the providers that make their own replies."""

import base64
import uuid
from dataclasses import dataclass, field

from llmconform.providers.core.errors import ApiError
from llmconform.providers.core.exchange import Request
from llmconform.providers.core.jsonvalues import Json, as_dict, parse_json
from llmconform.providers.dialects.base import Writer

ERROR_TYPES = {
    400: "invalid_request_error",
    401: "authentication_error",
    402: "billing_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    500: "api_error",
    504: "timeout_error",
    529: "overloaded_error",
}
OVERFLOW_PREFIX = "prompt is too long"  # clients know an overflow by these words, and then compact
STOP_REASONS = {
    "stop": "end_turn",
    "length": "max_tokens",
    "tool_calls": "tool_use",
    "content_filter": "refusal",
}
# For each kind of block, the type of its deltas and the key of their text.
DELTAS = {
    "text": ("text_delta", "text"),
    "thinking": ("thinking_delta", "thinking"),
    "tool_use": ("input_json_delta", "partial_json"),
}


def error_body(error: ApiError) -> Json:
    kind = ERROR_TYPES.get(error.status) or ERROR_TYPES[500 if error.status >= 500 else 400]
    message = (
        f"{OVERFLOW_PREFIX}: {error}" if error.code == "context_length_exceeded" else str(error)
    )
    return {"type": "error", "error": {"type": kind, "message": message}}


@dataclass
class _WrittenBlock:
    head: Json
    pieces: list[str] = field(default_factory=list)
    signature: str = ""

    @property
    def kind(self) -> str:
        return str(self.head["type"])


class MessagesWriter(Writer):
    def __init__(self, request: Request, model: str) -> None:
        super().__init__(request)
        self._limit = request.params["max_tokens"]
        self._hides_thinking = as_dict(request.params.get("thinking")).get("display") == "omitted"
        self._envelope = {
            "id": f"msg_{uuid.uuid4().hex[:24]}",
            "type": "message",
            "role": "assistant",
            "model": model,
        }
        self._blocks: list[_WrittenBlock] = []
        self._open: _WrittenBlock | None = None
        self._reason, self._stop_string, self._refused = "stop", "", False

    def frame(self, payload: Json) -> bytes:
        return b"event: %b\n%b" % (str(payload.get("type")).encode(), super().frame(payload))

    def open(self, usage: Json | None = None) -> bytes:
        ending = {"stop_reason": None, "stop_sequence": None}
        message: Json = {**self._envelope, "content": [], **ending, "usage": _usage(usage or {})}
        return self._events({"type": "message_start", "message": message})

    def text(
        self, text: str, index: int = 0, *, logprobs: list[Json] | None = None, key: str = "content"
    ) -> bytes:
        if not text:  # an empty block would be refused as history
            return b""
        self._refused |= key == "refusal"
        head = {"type": "text", "text": ""}
        if key.startswith("reasoning"):
            head = {"type": "thinking", "thinking": "", "signature": ""}
        opening = b"" if self._open and self._open.head == head else self._start_block(head)
        if key == "reasoning_signature":
            self._blocks[-1].signature += text
            return opening
        if key == "reasoning_content" and self._hides_thinking:
            return opening
        return opening + self._add(len(self._blocks) - 1, text)

    def call(self, name: str, index: int = 0, *, call_id: str | None = None) -> bytes:
        call_id = call_id or f"toolu_{uuid.uuid4().hex[:24]}"
        opening = self._start_block({"type": "tool_use", "id": call_id, "name": name, "input": {}})
        return opening + self._add(len(self._blocks) - 1, "")

    def arguments(self, fragment: str, index: int = 0, *, call: int = -1) -> bytes:
        calls = [at for at, block in enumerate(self._blocks) if block.kind == "tool_use"]
        return self._add(calls[call], fragment)

    def finish(self, reason: str, index: int = 0, *, stop_string: str = "") -> bytes:
        self._reason, self._stop_string = reason, stop_string
        return self._stop_block()

    def close(self, usage: Json | None) -> bytes:
        counts = _usage(usage or {})
        reason = self._stop_reason(counts["output_tokens"])
        named = self._stop_string if reason == "stop_sequence" else None
        ending = {"stop_reason": reason, "stop_sequence": named}
        if not self.streamed:
            content = [_finished_block(block) for block in self._blocks]
            return self._body({**self._envelope, "content": content, **ending, "usage": counts})
        delta = {"type": "message_delta", "delta": ending, "usage": counts}
        return self._stop_block() + self._events(delta, {"type": "message_stop"})

    def fail(self, error: ApiError) -> bytes:
        return self._events(error_body(error))

    def _stop_reason(self, spent: int) -> str:
        if self._reason == "stop" and (self._stop_string or self._refused):
            return "refusal" if self._refused else "stop_sequence"
        if self._reason == "length" and 0 < spent < self._limit and not self._stop_string:
            return "model_context_window_exceeded"
        return STOP_REASONS.get(self._reason, self._reason)

    def _start_block(self, head: Json) -> bytes:
        closing, index = self._stop_block(), len(self._blocks)
        self._open = _WrittenBlock(head)
        self._blocks.append(self._open)
        event = {"type": "content_block_start", "index": index, "content_block": dict(head)}
        return closing + self._events(event)

    def _add(self, index: int, text: str) -> bytes:
        self._blocks[index].pieces.append(text)
        kind, key = DELTAS[self._blocks[index].kind]
        return self._delta(index, {"type": kind, key: text})

    def _delta(self, index: int, delta: Json) -> bytes:
        return self._events({"type": "content_block_delta", "index": index, "delta": delta})

    def _stop_block(self) -> bytes:
        block, index, self._open = self._open, len(self._blocks) - 1, None
        if block is None:
            return b""
        signing = b""
        if block.kind == "thinking":
            block.signature = block.signature or _signature("".join(block.pieces))
            signing = self._delta(index, {"type": "signature_delta", "signature": block.signature})
        return signing + self._events({"type": "content_block_stop", "index": index})


def _finished_block(block: _WrittenBlock) -> Json:
    text = "".join(block.pieces)
    if block.kind == "tool_use":  # input that was cut short is no JSON, and comes as {}
        return block.head | {"input": parse_json(text) or {}}
    if block.kind == "thinking":
        return block.head | {"thinking": text, "signature": block.signature}
    return block.head | {"text": text}


def _signature(thinking: str) -> str:
    """Returns a signature, since clients keep only signed thinking. It is never verified."""
    import hashlib  # which loads OpenSSL

    return base64.b64encode(hashlib.sha256(thinking.encode(errors="replace")).digest()).decode()


def _usage(usage: Json) -> Json:
    """Returns Chat's usage in Anthropic's form, where the prompt is the sum of three counts."""
    cached = as_dict(usage.get("prompt_tokens_details")).get("cached_tokens", 0)
    counts: Json = {
        "input_tokens": usage.get("prompt_tokens", 0) - cached,
        "cache_creation_input_tokens": 0,
        "cache_read_input_tokens": cached,
        "output_tokens": usage.get("completion_tokens", 0),
    }
    if thought := as_dict(usage.get("completion_tokens_details")).get("reasoning_tokens"):
        counts["output_tokens_details"] = {"thinking_tokens": thought}
    return counts
