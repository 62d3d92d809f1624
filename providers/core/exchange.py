"""The one record of a request and its reply. Everything downstream is a function of it."""

import json
import os
import re
from collections.abc import AsyncIterator
from dataclasses import dataclass, field
from enum import StrEnum
from functools import lru_cache
from typing import Any, NamedTuple, Self

JSON_HEADERS = {"content-type": "application/json"}
STREAM_HEADERS = {"content-type": "text/event-stream; charset=utf-8"}


class Endpoint(StrEnum):
    CHAT = "/chat/completions"
    COMPLETIONS = "/completions"
    EMBEDDINGS = "/embeddings"
    MODELS = "/models"
    RESPONSES = "/responses"
    RESPONSE_TOKENS = "/responses/input_tokens"
    STORED_RESPONSE = "/responses/{id}"
    MESSAGES = "/messages"
    COUNT_TOKENS = "/messages/count_tokens"


@dataclass(frozen=True, slots=True)
class Request:
    """An OpenAI-shaped request. `path` is relative to the provider's base URL."""

    path: str
    body: Any = None
    method: str = "POST"
    raw: bytes | None = None  # sent in place of `body`, to provoke a parse error
    api_key: str | None = field(default=None, repr=False, compare=False)  # never stored

    @property
    def endpoint(self) -> Endpoint | None:
        """The API addressed, whatever prefix or query a recording's path carries."""
        return _endpoint_of(self.method, self.path)

    @property
    def params(self) -> dict[str, Any]:
        """The body's fields; none when the body is not an object."""
        return self.body if isinstance(self.body, dict) else {}

    @property
    def streamed(self) -> bool:
        if self.method == "GET":
            return "stream=true" in self.path.partition("?")[2].split("&")
        return self.params.get("stream") is True

    def encode(self) -> bytes:
        if self.raw is not None:
            return self.raw
        return b"" if self.body is None else encode_json(self.body)


@lru_cache(maxsize=256)
def _endpoint_of(method: str, path: str) -> Endpoint | None:
    path = path.partition("?")[0].rstrip("/")
    if method == "GET":
        if "/models/" in f"{path}/":
            return Endpoint.MODELS
        return Endpoint.STORED_RESPONSE if re.search(r"/responses/[^/]+$", path) else None
    return next((endpoint for endpoint in Endpoint if path.endswith(endpoint)), None)


def encode_json(value: object) -> bytes:
    """Compact UTF-8 JSON. A lone surrogate, which UTF-8 cannot hold, stays an escape."""
    text = json.dumps(value, ensure_ascii=False, separators=(",", ":"))
    return text.encode(errors="backslashreplace")


class Read(NamedTuple):
    """Bytes as they arrived, `at` seconds after the request was sent (None in a recording)."""

    at: float | None
    data: bytes


class FailureKind(StrEnum):
    UNREACHABLE = "unreachable"  # the request never got to the provider
    TIMEOUT = "timeout"
    CUT = "cut"  # the connection broke, or its bytes stopped being HTTP
    OVERSIZE = "oversize"
    HUNG_UP = "hung-up"  # we stopped reading on purpose, so the end is not the server's fault
    NOT_RECORDED = "not-recorded"  # the earlier release whose run is replayed did not send it


@dataclass(frozen=True, slots=True)
class Failure:
    kind: FailureKind
    message: str


class Resend(StrEnum):
    """Why a request whose kept-alive connection died unanswered was sent again."""

    IDLE = "idle"  # the connection had been unused for long enough to expire
    UNANNOUNCED = "unannounced"  # the server closes after such replies, without saying so


class Throttle(StrEnum):
    """Why a request was turned away, where that is the account's state and no fault."""

    RATE_LIMIT = "rate-limit"
    TOO_LARGE = "too-large"  # it alone is over the account's tokens a minute
    OVERLOAD = "overload"


class Expect(StrEnum):
    """What the sender knows about its request. A recording knows nothing."""

    SERVED = "served"
    REFUSED = "refused"
    FAILED = "failed"  # it ordered the upstream of a gateway to fail


@dataclass(slots=True)
class Exchange:
    request: Request
    status: int | None = None  # None when no reply began
    headers: dict[str, str] = field(default_factory=dict)  # names in lower case
    reads: list[Read] = field(default_factory=list)
    failure: Failure | None = None
    expect: Expect | None = None
    started: float | None = None  # Unix time; None in a recording
    head_at: float | None = None  # seconds until the status line
    native: "Exchange | None" = None  # the vendor's own protocol, where an adapter translated
    id: str = field(default_factory=lambda: os.urandom(8).hex())
    resent: Resend | None = None
    throttled: Throttle | None = None
    waited_out: list[Throttle] = field(default_factory=list)  # of its earlier attempts
    upstream: "list[Exchange] | None" = None  # what arrived behind a gateway, where we stood there

    @property
    def body(self) -> bytes:
        return b"".join(read.data for read in self.reads)


@dataclass(slots=True)
class Response:
    """A reply that has begun. `reads` raises TransportError if it breaks off."""

    status: int
    headers: dict[str, str]  # names in lower case
    reads: AsyncIterator[bytes]
    native: Exchange | None = None  # an adapter fills this in as it reads
    resent: Resend | None = None

    @classmethod
    def json(cls, value: object, status: int = 200) -> Self:
        async def once() -> AsyncIterator[bytes]:
            yield encode_json(value)

        return cls(status, dict(JSON_HEADERS), once())
