"""Defines what an API must offer, so that cases can use it and our providers can answer in it.

Chat Completions is the common vocabulary: requests are written in its JSON, and a writer is given
finish reasons, log probabilities and usage in its form. A dialect holds no state: what outlasts a
request is in the `ResponseStore` that its provider passes in.
"""

from abc import ABC, abstractmethod
from dataclasses import replace
from typing import NamedTuple

from llmconform.providers.config.fields import Feature
from llmconform.providers.core.errors import ApiError
from llmconform.providers.core.exchange import (
    BEARER_HEADER,
    JSON_HEADERS,
    STREAM_HEADERS,
    Endpoint,
    Request,
    encode_json,
)
from llmconform.providers.core.jsonvalues import Json
from llmconform.providers.dialects.store import ResponseStore

# An assistant message may hold, under this key, its turn as the dialect's own list of items. They
# are sent in its place, since Chat cannot express signed or encrypted reasoning.
NATIVE_TURN = "native_turn"
CLASSIC_ENDPOINTS = frozenset({Feature.COMPLETIONS, Feature.EMBEDDINGS, Feature.MODELS})


class InexpressibleError(Exception):
    """A request that an API cannot express. It is never sent, so no provider is at fault."""

    def __init__(self, param: str) -> None:
        super().__init__(f"this API cannot express {param}")
        self.param = param


class AsChat(NamedTuple):
    """A request translated to Chat, and what could not be translated."""

    body: Json
    untranslated: list[str]  # the paths of what Chat cannot express


class Framer(ABC):
    """Puts the JSON payloads of one reply on the wire: its body, or the events of its stream."""

    trailer = b""  # what follows the last event of a stream

    def __init__(self, request: Request) -> None:
        self.streamed = request.streamed
        self.headers = dict(STREAM_HEADERS if self.streamed else JSON_HEADERS)
        self._held: list[Json] | None = None

    def hold(self) -> list[Json]:
        """Returns a list that collects every later payload, for a caller that will frame them."""
        self._held = []
        return self._held

    def frame(self, payload: Json) -> bytes:
        return b"data: %b\n\n" % encode_json(payload)

    @abstractmethod
    def close(self, usage: Json | None) -> bytes:
        """Returns the body of a plain reply, or the end of a stream."""

    @abstractmethod
    def fail(self, error: ApiError) -> bytes:
        """Ends a stream whose status has already been sent."""

    def _events(self, *payloads: Json) -> bytes:
        """Frames payloads if streaming. They may be held, so must share nothing that changes."""
        if not self.streamed:
            return b""
        if self._held is not None:
            self._held += payloads
            return b""
        return b"".join(map(self.frame, payloads))

    def _body(self, payload: Json) -> bytes:
        if self._held is not None:
            self._held.append(payload)
            return b""
        return encode_json(payload)


class Writer(Framer):
    """Writes a reply from a model's output. Each call returns the bytes to send now.

    When the request is not streamed those are empty until `close`, so one code path serves both
    modes. `index` is that of the choice.
    """

    @abstractmethod
    def open(self, usage: Json | None = None) -> bytes:
        """Starts the reply. `usage` counts the prompt, if that is known so early."""

    @abstractmethod
    def text(
        self, text: str, index: int = 0, *, logprobs: list[Json] | None = None, key: str = "content"
    ) -> bytes:
        """Adds text. `key` may also be `refusal`, `reasoning_content` or `reasoning_signature`."""

    @abstractmethod
    def call(self, name: str, index: int = 0, *, call_id: str | None = None) -> bytes: ...

    @abstractmethod
    def arguments(self, fragment: str, index: int = 0, *, call: int = -1) -> bytes:
        """Continues one of the choice's calls, by default the latest."""

    @abstractmethod
    def finish(self, reason: str, index: int = 0, *, stop_string: str = "") -> bytes:
        """Ends a choice. `stop_string` is the one that ended the text, if any did."""


class Dialect(ABC):
    """One API: its facts, and how to translate, validate and answer its requests."""

    name: str  # as in `--api`
    title: str  # as in a report
    short_title: str  # as in a sentence, or on a badge
    sdk = "openai"  # the package of its official SDK
    endpoint: Endpoint  # where it generates
    count_endpoint: Endpoint | None = None  # where it counts the tokens of a prompt
    compaction_endpoint: Endpoint | None = None  # where it shortens a conversation
    retrieval_endpoint: Endpoint | None = None  # where it returns a reply that it has stored
    lacks: frozenset[Feature] = frozenset()  # what it has no field for
    key_headers: tuple[str, ...] = (BEARER_HEADER,)  # that take a key, the usual one first
    min_token_limit = 1  # the lowest token limit that its vendor takes
    limit_may_pass_window = False  # if so the reply ends at the window, and is not refused
    unknown_model_statuses: tuple[int, ...] = (404,)
    stores_by_default = False  # whether a provider keeps a conversation unless `store` is false
    split_fields: tuple[str, ...]  # the strings that a client joins across the events of a stream

    def without_storage(self, chat: Json) -> Json:
        """Returns `chat` so that no provider stores it, unless it sets `store` itself."""
        return {"store": False} | chat if self.stores_by_default else chat

    def has_conversation(self, request: Request) -> bool:
        """Returns whether `request` holds a conversation, to be answered, counted or compacted."""
        own = (self.endpoint, self.count_endpoint, self.compaction_endpoint)
        return request.endpoint is not None and request.endpoint in own

    @abstractmethod
    def request(self, chat: Json) -> Request:
        """Translates a Chat body. Raises InexpressibleError rather than drop a field."""

    @abstractmethod
    def as_chat(self, request: Request) -> AsChat:
        """Translates a request to Chat, as far as possible. Never raises, whatever the body."""

    @abstractmethod
    def validate(self, request: Request) -> None:
        """Raises ApiError, naming the parameter, if the API's vendor would refuse `request`."""

    @abstractmethod
    def writer(self, request: Request, model: str, store: ResponseStore) -> Writer:
        """Returns the writer of the reply to a valid `request` to `endpoint`."""

    def accept(self, request: Request, store: ResponseStore) -> Request:
        """Validates `request` and translates it for a provider that knows only Chat's endpoints."""
        self.validate(request)
        if not self.has_conversation(request):
            return request
        body, untranslated = self.as_chat(request)
        if untranslated:
            raise ApiError.unsupported(untranslated[0])
        return replace(request, path=Endpoint.CHAT, body=body)

    def may_skip_reasoning(self, request: Request) -> bool:
        """Returns whether a model that cannot reason still does all that `request` asks."""
        return False

    def may_return_no_output(self, request: Request) -> bool:
        """Returns whether the API's own vendor may answer `request` with no output at all."""
        return False

    def count_body(self, tokens: int) -> Json:
        """Returns the body of a reply from `count_endpoint`."""
        return {"input_tokens": tokens}

    def compacted_body(self, request: Request, tokens: int, store: ResponseStore) -> Json:
        """Returns the body of a reply from `compaction_endpoint`, to a prompt of that length."""
        raise ApiError(f"Nothing is compacted at {request.path}.", status=404)

    def stored_body(self, request: Request, store: ResponseStore) -> Json:
        """Returns the body of a reply from `retrieval_endpoint`, or raises ApiError."""
        raise ApiError(f"Nothing is stored at {request.path}.", status=404)

    def error_body(self, error: ApiError) -> Json:
        return error.body()

    def key_header(self, key: str, request: Request, *, as_bearer: bool = False) -> tuple[str, str]:
        """Returns the header that carries `key` in `request`, and its value."""
        name = request.key_header or (BEARER_HEADER if as_bearer else self.key_headers[0])
        return name, f"Bearer {key}".strip() if name == BEARER_HEADER else key

    def headers(self, request: Request) -> dict[str, str]:
        """Returns the headers that the API requires of `request`, besides a key."""
        return {}
