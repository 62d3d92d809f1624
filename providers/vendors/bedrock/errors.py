"""Bedrock's errors as OpenAI's, and what all of its replies have in common."""

import json
import re
from abc import abstractmethod

from llmconform.providers.apis import dialect_of
from llmconform.providers.core.errors import ApiError
from llmconform.providers.core.exchange import Exchange, encode_json
from llmconform.providers.translation import Translator

# What reading JSON of an unexpected shape raises.
MISSHAPEN = (ValueError, LookupError, TypeError, AttributeError, RecursionError)
STREAM_STATUSES = {
    "validationException": 400,
    "throttlingException": 429,
    "modelStreamErrorException": 502,
    "serviceUnavailableException": 503,
    "modelTimeoutException": 504,
}
# Bedrock reports a model's failure as 424 or 408, which a client would take for its own fault.
STATUSES = {408: 504, 424: 502}
# The errors that clients know by OpenAI's status and code.
KNOWN = [
    (403, r"security token|api key|signature|UnrecognizedClient", 401, "invalid_api_key"),
    (400, r"model identifier is invalid", 404, "model_not_found"),
    (400, r"too long|tokens exceeded|context (length|window)", 400, "context_length_exceeded"),
]


class BedrockTranslator(Translator):
    def whole(self, native: Exchange) -> tuple[int, bytes]:
        try:
            if native.status != 200:
                raise _http_error(native)
            return 200, self.body(native)
        except ApiError as error:
            refusal = error
        except MISSHAPEN as error:
            message = f"Bedrock's reply is not in its documented form: {error!r:.200}"
            refusal = ApiError(message, status=502)
        return refusal.status, encode_json(dialect_of(self.request).error_body(refusal))

    @abstractmethod
    def body(self, native: Exchange) -> bytes:
        """OpenAI's body for a 200."""

    def headers(self, native: Exchange) -> dict[str, str]:
        request_id = native.headers.get("x-amzn-requestid")
        return super().headers(native) | ({"x-request-id": request_id} if request_id else {})


def error_code(headers: dict[str, str]) -> str:
    """Such as `ThrottlingException`."""
    return headers.get("x-amzn-errortype", "").partition(":")[0]


def stream_error(name: str, payload: dict[str, object]) -> ApiError:
    return _error(STREAM_STATUSES.get(name, 500), name, _message(payload) or name)


def _http_error(native: Exchange) -> ApiError:
    try:
        message = _message(json.loads(native.body))
    except MISSHAPEN:
        message = None
    message = message or native.body[:500].decode(errors="replace") or f"HTTP {native.status}"
    return _error(native.status or 0, error_code(native.headers), message)


def _message(payload: dict[str, object]) -> str | None:
    message = payload.get("message") or payload.get("Message") or payload.get("originalMessage")
    return str(message) if message else None


def _error(status: int, code: str, message: str) -> ApiError:
    for theirs, pattern, ours, our_code in KNOWN:
        if status == theirs and re.search(pattern, f"{code} {message}", re.IGNORECASE):
            return ApiError(message, status=ours, code=our_code)
    return ApiError(message, status=STATUSES.get(status, status), code=code or None)
