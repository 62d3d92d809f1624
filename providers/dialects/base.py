"""What an API must offer so that cases can ask in it and our own providers can answer in it.

Chat Completions is the common vocabulary: requests are written in its JSON, and a writer is told
of finish reasons, log probabilities and usage in its words.
"""

from abc import ABC, abstractmethod
from dataclasses import replace
from typing import NamedTuple

from llmconform.providers.errors import ApiError
from llmconform.providers.exchange import Endpoint, Request
from llmconform.providers.jsonvalues import Json


class InexpressibleError(Exception):
    """A request that an API has no way to say. It is never sent, so no provider is at fault."""

    def __init__(self, param: str) -> None:
        super().__init__(f"this API cannot express {param}")
        self.param = param


class AsChat(NamedTuple):
    body: Json
    left_over: list[str]  # the paths of what Chat cannot say


class Dialect(ABC):
    name: str  # as in `--api`
    title: str  # as in a report
    endpoint: Endpoint  # where it generates
    split_fields: frozenset[str]  # the strings that a client joins across the events of a stream

    @abstractmethod
    def request(self, chat: Json) -> Request:
        """`chat` in this dialect. Raises InexpressibleError, and never drops a field."""

    @abstractmethod
    def as_chat(self, request: Request) -> AsChat:
        """The inverse of `request`, as far as it goes. Never raises, whatever the body."""

    @abstractmethod
    def validate(self, request: Request) -> None:
        """Raises ApiError, naming the parameter, if the API's vendor would refuse `request`."""

    def accept(self, request: Request) -> Request:
        """`request` for a provider that knows only Chat and the classic endpoints, or ApiError."""
        self.validate(request)
        if request.endpoint is not self.endpoint:
            return request
        body, left_over = self.as_chat(request)
        if left_over:
            raise ApiError.unsupported(left_over[0])
        return replace(request, path=Endpoint.CHAT, body=body)

    def error_body(self, error: ApiError) -> Json:
        return error.body()

    def key_header(self, key: str) -> tuple[str, str]:
        return "authorization", f"Bearer {key}".strip()
