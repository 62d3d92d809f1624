"""What an API must offer so that cases can ask in it and our own providers can answer in it.

Chat Completions is the common vocabulary: requests are written in its JSON, and a writer is told
of finish reasons, log probabilities and usage in its words. A dialect holds no state: what
outlasts a request is in the `ResponseStore` that its provider passes in.
"""

from abc import ABC, abstractmethod
from dataclasses import replace
from typing import NamedTuple

from llmconform.providers.config.fields import Feature
from llmconform.providers.core.errors import ApiError
from llmconform.providers.core.exchange import (
    JSON_HEADERS,
    STREAM_HEADERS,
    Endpoint,
    Request,
    encode_json,
)
from llmconform.providers.core.jsonvalues import Json
from llmconform.providers.dialects.store import ResponseStore

# An assistant message may hold, under this key, its turn as the dialect's own list of items. Those
# are sent back in its place, since Chat has no way to say signed or encrypted reasoning.
NATIVE_TURN = "native_turn"
CLASSIC_ENDPOINTS = frozenset({Feature.COMPLETIONS, Feature.EMBEDDINGS, Feature.MODELS})


class InexpressibleError(Exception):
    """A request that an API has no way to say. It is never sent, so no provider is at fault."""

    def __init__(self, param: str) -> None:
        super().__init__(f"this API cannot express {param}")
        self.param = param


class AsChat(NamedTuple):
    body: Json
    left_over: list[str]  # the paths of what Chat cannot say


class Framer(ABC):
    """Puts the JSON payloads of one reply on the wire: its body, or the events of its stream."""

    trailer = b""  # what follows the last event of a stream

    def __init__(self, request: Request) -> None:
        self.streamed = request.streamed
        self.headers = dict(STREAM_HEADERS if self.streamed else JSON_HEADERS)
        self._held: list[Json] | None = None

    def hold(self) -> list[Json]:
        """The list that takes every payload from now on, for a caller that will frame them."""
        self._held = []
        return self._held

    def frame(self, payload: Json) -> bytes:
        return b"data: %b\n\n" % encode_json(payload)

    @abstractmethod
    def close(self, usage: Json | None) -> bytes:
        """The body of a plain reply, or the end of a stream."""

    @abstractmethod
    def fail(self, error: ApiError) -> bytes:
        """Ends a stream whose status has already been sent."""

    def _events(self, *payloads: Json) -> bytes:
        """Nothing unless streamed. A payload may be held, so it must share no changing part."""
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
    """Is told what the model produced, and returns from each call the bytes to send now.

    When the request is not streamed those are empty until `close`, so one code path serves both
    modes. `index` is that of the choice.
    """

    @abstractmethod
    def open(self, usage: Json | None = None) -> bytes:
        """`usage` counts the prompt, if that is known so early."""

    @abstractmethod
    def text(
        self, text: str, index: int = 0, *, logprobs: list[Json] | None = None, key: str = "content"
    ) -> bytes:
        """`key` may also be `refusal`, `reasoning_content` or `reasoning_signature`."""

    @abstractmethod
    def call(self, name: str, index: int = 0, *, call_id: str | None = None) -> bytes: ...

    @abstractmethod
    def arguments(self, fragment: str, index: int = 0, *, call: int = -1) -> bytes:
        """Continues one of the choice's calls, by default the latest."""

    @abstractmethod
    def finish(self, reason: str, index: int = 0, *, stop_string: str = "") -> bytes:
        """`stop_string` is the one that ended the text, if any did."""


class Dialect(ABC):
    name: str  # as in `--api`
    title: str  # as in a report
    short_title: str  # as on a badge
    sdk = "openai"  # the package of its official SDK
    endpoint: Endpoint  # where it generates
    counting: Endpoint | None = None  # where it counts the tokens of a prompt
    retrieval: Endpoint | None = None  # where it returns a reply that it has stored
    lacks: frozenset[Feature] = frozenset()  # what it has no field for
    least_limit = 1  # the lowest token limit that its vendor takes
    limit_may_pass_window = False  # if so the reply ends at the window, and is not refused
    unknown_model_statuses: tuple[int, ...] = (404,)
    stores_by_default = False  # whether a provider keeps a conversation unless `store` is false
    split_fields: frozenset[str]  # the strings that a client joins across the events of a stream

    @property
    def endpoints(self) -> tuple[Endpoint, ...]:
        return tuple(filter(None, (self.endpoint, self.counting, self.retrieval)))

    def unstored(self, chat: Json) -> Json:
        """Returns `chat` so that no provider stores it, unless it sets `store` itself."""
        return {"store": False} | chat if self.stores_by_default else chat

    def converses(self, request: Request) -> bool:
        """Whether `request` holds a conversation, to be answered or counted."""
        return request.endpoint is not None and request.endpoint in (self.endpoint, self.counting)

    @abstractmethod
    def request(self, chat: Json) -> Request:
        """`chat` in this dialect. Raises InexpressibleError, and never drops a field."""

    @abstractmethod
    def as_chat(self, request: Request) -> AsChat:
        """The inverse of `request`, as far as it goes. Never raises, whatever the body."""

    @abstractmethod
    def validate(self, request: Request) -> None:
        """Raises ApiError, naming the parameter, if the API's vendor would refuse `request`."""

    @abstractmethod
    def writer(self, request: Request, model: str, store: ResponseStore) -> Writer:
        """For the reply to a valid `request` to `endpoint`."""

    def accept(self, request: Request, store: ResponseStore) -> Request:
        """`request` for a provider that knows only Chat and the classic endpoints, or ApiError."""
        self.validate(request)
        if not self.converses(request):
            return request
        body, left_over = self.as_chat(request)
        if left_over:
            raise ApiError.unsupported(left_over[0])
        return replace(request, path=Endpoint.CHAT, body=body)

    def may_skip_reasoning(self, request: Request) -> bool:
        """Whether a model that cannot reason still does all that `request` asks."""
        return False

    def may_be_silent(self, request: Request) -> bool:
        """Whether the API's own vendor may answer `request` with no output at all."""
        return False

    def count_body(self, tokens: int) -> Json:
        """The reply from `counting`."""
        return {"input_tokens": tokens}

    def stored(self, request: Request, store: ResponseStore) -> Json:
        """The reply from `retrieval`, which a writer left in `store`. Or ApiError."""
        raise ApiError(f"Nothing is stored at {request.path}.", status=404)

    def error_body(self, error: ApiError) -> Json:
        return error.body()

    def key_header(self, key: str) -> tuple[str, str]:
        return "authorization", f"Bearer {key}".strip()

    def headers(self, request: Request) -> dict[str, str]:
        """What the API requires of `request` besides a key."""
        return {}
