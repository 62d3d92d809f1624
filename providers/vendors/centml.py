"""CentML: OpenAI's protocol, except that only chat takes a `response_format`.

Written from CentML's public examples, and never run against the service.
"""

import json
from typing import Any

from llmconform.providers.core.errors import ApiError
from llmconform.providers.core.exchange import Endpoint, Exchange, Request, encode_json
from llmconform.providers.core.jsonvalues import SHAPE_ERRORS, Json
from llmconform.providers.http.sse import Parser
from llmconform.providers.translation import Translator
from llmconform.providers.vendors.sdks import SdkProvider

NOT_IN_CHAT = {"echo": False, "suffix": "", "best_of": 1}  # each with the value that does nothing
DEFAULT_MAX_TOKENS = 16  # of the Completions API; chat has none


class CentMLProvider(SdkProvider):
    transport = "openai SDK (unverified adapter)"

    def native_request(self, request: Request) -> Request:
        return _as_chat(request) if _is_structured_completion(request) else request

    def translator(self, request: Request) -> Translator | None:
        return ChatAsCompletion(request) if _is_structured_completion(request) else None


def _is_structured_completion(request: Request) -> bool:
    return request.endpoint is Endpoint.COMPLETIONS and bool(request.params.get("response_format"))


def _as_chat(request: Request) -> Request:
    body = {"max_tokens": DEFAULT_MAX_TOKENS, **request.params}
    for name, neutral in NOT_IN_CHAT.items():
        if body.pop(name, None) not in (None, neutral):
            message = f"'{name}' is not supported together with 'response_format'."
            raise ApiError(message, param=name)
    match body.pop("prompt", None):
        case str(prompt) | [str(prompt)]:
            body["messages"] = [{"role": "user", "content": prompt}]
        case _:
            raise ApiError("With 'response_format', 'prompt' must be one string.", param="prompt")
    if (alternatives := body.pop("logprobs", None)) is not None:
        body |= {"logprobs": True, "top_logprobs": alternatives}
    return Request(Endpoint.CHAT, body, api_key=request.api_key)


class ChatAsCompletion(Translator):
    """Renames what differs and keeps the rest, so that the server's own faults still show."""

    def __init__(self, request: Request) -> None:
        super().__init__(request)
        self._parser = Parser()
        self._offsets: dict[int, int] = {}  # characters so far, by choice

    def whole(self, native: Exchange) -> tuple[int, bytes]:
        return native.status or 0, self._rewritten(native.body)

    def feed(self, data: bytes) -> bytes:
        payloads = (self._rewritten(event.data.encode()) for event in self._parser.feed(data))
        return b"".join(b"data: %b\n\n" % each.replace(b"\n", b"\ndata: ") for each in payloads)

    def _rewritten(self, payload: bytes) -> bytes:
        try:
            reply = json.loads(payload)
            choices = [self._choice(choice) for choice in reply["choices"]]
            return encode_json({**reply, "object": "text_completion", "choices": choices})
        except SHAPE_ERRORS:
            return payload  # an error, [DONE], or something for the rules to report

    def _choice(self, choice: Json) -> Json:
        output = choice.get("message") or choice.get("delta") or {}
        kept = {key: value for key, value in choice.items() if key not in ("message", "delta")}
        tokens = (choice.get("logprobs") or {}).get("content")
        return kept | {
            "text": "".join(output.get("content") or ""),  # it may come as a list of tokens
            "logprobs": self._logprobs(choice.get("index", 0), tokens) if tokens else None,
        }

    def _logprobs(self, index: int, entries: list[Json]) -> dict[str, list[Any]]:
        offsets = []
        for entry in entries:
            offsets.append(self._offsets.get(index, 0))
            self._offsets[index] = offsets[-1] + len(entry["token"])
        return {
            "tokens": [entry["token"] for entry in entries],
            "token_logprobs": [entry["logprob"] for entry in entries],
            "top_logprobs": [
                {top["token"]: top["logprob"] for top in entry.get("top_logprobs") or []}
                for entry in entries
            ],
            "text_offset": offsets,
        }
