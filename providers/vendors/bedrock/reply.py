"""A Converse reply as an OpenAI one. A plain reply is read as the events that would stream it."""

import json
from collections.abc import Iterator

from llmconform.providers.apis import dialect_of
from llmconform.providers.core.errors import ApiError
from llmconform.providers.core.exchange import Exchange, Failure, FailureKind, Request, encode_json
from llmconform.providers.core.jsonvalues import Json
from llmconform.providers.dialects.chat.writer import usage
from llmconform.providers.dialects.store import ResponseStore
from llmconform.providers.http.aws_frames import Frame, FrameParser
from llmconform.providers.vendors.bedrock.errors import MISSHAPEN, BedrockTranslator, stream_error

FINISH_REASONS = {
    "end_turn": "stop",
    "stop_sequence": "stop",
    "tool_use": "tool_calls",
    "max_tokens": "length",
    "model_context_window_exceeded": "length",
    "guardrail_intervened": "content_filter",
    "content_filtered": "content_filter",
}
# No finish reason of OpenAI's says that the output is unusable, so these become errors.
MALFORMED = {"malformed_model_output", "malformed_tool_use"}


class ConverseTranslator(BedrockTranslator):
    def __init__(self, request: Request, store: ResponseStore | None = None) -> None:
        super().__init__(request)
        self._writer = dialect_of(request).writer(
            request, request.params["model"], store or ResponseStore()
        )
        self._parser = FrameParser()
        self._calls: dict[int, int] = {}  # from block index to call index, for the client's tools
        self._without_arguments: set[int] = set()  # of those blocks
        self._stopped = self._signed = self._over = False

    def body(self, native: Exchange) -> bytes:
        return b"".join(map(self._on_event, _as_events(json.loads(native.body))))

    def feed(self, data: bytes) -> bytes:
        events = []
        try:
            for frame in () if self._over else self._parser.feed(data):
                events.append(b"" if self._over else self._on_event(frame))
        except ApiError as error:
            self._over = True
            events.append(self._writer.fail(error))
        except MISSHAPEN as error:
            self._cut(f"Bedrock's event stream is damaged: {error!r:.200}")
        return b"".join(events)

    def end(self) -> bytes:
        if not self._over:
            last = "metadata" if self._stopped else "messageStop"
            where = "inside a frame" if self._parser.pending else f"before {last}"
            self._cut(f"Bedrock's event stream ended {where}")
        return b""

    def _cut(self, message: str) -> None:
        self._over, self.failure = True, Failure(FailureKind.CUT, message)

    def _on_event(self, frame: Frame) -> bytes:
        event = frame.payload
        if frame.is_error:
            raise stream_error(frame.name, event)
        match frame.name:
            case "messageStart":
                return self._writer.open()
            case "contentBlockStart":
                return self._on_start(event["contentBlockIndex"], event.get("start") or {})
            case "contentBlockDelta":
                return self._on_delta(event["contentBlockIndex"], event.get("delta") or {})
            case "contentBlockStop" if event["contentBlockIndex"] in self._without_arguments:
                return self._arguments(event["contentBlockIndex"], "{}")
            case "messageStop":
                return self._on_stop(event["stopReason"])
            case "metadata" if self._stopped:
                ending, self._over = self._writer.close(_usage(event.get("usage"))), True
                return ending
        return b""

    def _on_start(self, block: int, start: Json) -> bytes:
        call = start.get("toolUse")
        if not call or call.get("type") == "server_tool_use":  # Bedrock runs that one itself
            return b""
        self._calls[block] = len(self._calls)
        self._without_arguments.add(block)
        return self._writer.call(call["name"], call_id=call["toolUseId"])

    def _on_delta(self, block: int, delta: Json) -> bytes:
        if text := delta.get("text"):
            return self._writer.text(text)
        if block in self._calls and (fragment := delta.get("toolUse", {}).get("input")):
            return self._arguments(block, fragment)
        reasoning, events = delta.get("reasoningContent") or {}, b""
        if reasoning.get("text"):
            events += self._writer.text(reasoning["text"], key="reasoning_content")
        if reasoning.get("signature") and not self._signed:  # a second would be joined to it
            self._signed = True
            events += self._writer.text(reasoning["signature"], key="reasoning_signature")
        return events

    def _arguments(self, block: int, fragment: str) -> bytes:
        self._without_arguments.discard(block)
        return self._writer.arguments(fragment, call=self._calls[block])

    def _on_stop(self, reason: str) -> bytes:
        if reason in MALFORMED:
            raise ApiError(f"The model stopped with {reason}.", status=502, code=reason)
        self._stopped = True
        return self._writer.finish(FINISH_REASONS.get(reason, reason))


def _as_events(reply: Json) -> Iterator[Frame]:
    for index, block in enumerate(reply["output"]["message"]["content"]):
        at = {"contentBlockIndex": index}
        if "toolUse" in block:
            yield Frame("contentBlockStart", {**at, "start": block})
        for delta in _deltas(block):
            yield Frame("contentBlockDelta", {**at, "delta": delta})
    yield Frame("messageStop", reply)
    yield Frame("metadata", reply)


def _deltas(block: Json) -> list[Json]:
    if "toolUse" in block:
        return [{"toolUse": {"input": encode_json(block["toolUse"].get("input", {})).decode()}}]
    if "reasoningContent" in block:
        return [{"reasoningContent": block["reasoningContent"].get("reasoningText")}]
    if "citationsContent" in block:
        return list(block["citationsContent"].get("content", []))
    return [block]


def _usage(counts: Json | None) -> Json | None:
    """Bedrock leaves cached tokens out of `inputTokens`, and OpenAI counts them in."""
    if not counts:
        return None
    read, written = (counts.get(f"cache{way}InputTokens") or 0 for way in ("Read", "Write"))
    cached = {"cached_tokens": read} | ({"cache_write_tokens": written} if written else {})
    prompt_tokens = counts["inputTokens"] + read + written
    result = usage(prompt_tokens, counts["outputTokens"], prompt_tokens_details=cached)
    return result | {"total_tokens": counts.get("totalTokens", result["total_tokens"])}
