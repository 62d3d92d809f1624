"""The Responses API as a dialect."""

from dataclasses import replace
from functools import partial
from urllib.parse import unquote

from llmconform.providers.config.fields import Feature
from llmconform.providers.core.errors import ApiError
from llmconform.providers.core.exchange import Endpoint, Request
from llmconform.providers.core.jsonvalues import Json
from llmconform.providers.dialects.base import CLASSIC_ENDPOINTS, AsChat, Dialect
from llmconform.providers.dialects.responses.from_chat import from_chat
from llmconform.providers.dialects.responses.to_chat import to_chat
from llmconform.providers.dialects.responses.tools import client_tools
from llmconform.providers.dialects.responses.writer import ResponseWriter
from llmconform.providers.dialects.store import ResponseStore


class ResponsesDialect(Dialect):
    name = "responses"
    title = "OpenAI's Responses API"
    short_title = "Responses API"
    endpoint = Endpoint.RESPONSES
    counting = Endpoint.RESPONSE_TOKENS
    retrieval = Endpoint.STORED_RESPONSE
    lacks = CLASSIC_ENDPOINTS | {
        *(Feature.CHOICES, Feature.LOGIT_BIAS, Feature.MESSAGE_NAMES, Feature.PENALTIES),
        *(Feature.SEED, Feature.STOP),
    }
    least_limit = 16
    unknown_model_statuses = (400, 404)
    stores_by_default = True
    split_fields = frozenset({"delta", "token"})

    def request(self, chat: Json) -> Request:
        return Request(self.endpoint, from_chat(chat))

    def as_chat(self, request: Request) -> AsChat:
        return to_chat(request.params)

    def validate(self, request: Request) -> None:
        from llmconform.providers.dialects.responses import validation  # slow to import

        if self.converses(request):
            validation.validate(request)

    def accept(self, request: Request, store: ResponseStore) -> Request:
        from llmconform.providers.dialects.responses.validation import check_results

        if not self.converses(request):
            return request
        self.validate(request)
        whole = _whole(request.body, store)
        body, left_over = to_chat(whole, only_functions=True)
        if left_over:
            raise ApiError.unsupported(left_over[0])
        check_results(whole["input"])
        if not body["messages"]:
            raise ApiError("The input holds no message.", param="input")
        return replace(request, path=Endpoint.CHAT, body=body)

    def writer(self, request: Request, model: str, store: ResponseStore) -> ResponseWriter:
        whole = _whole(request.body, store)
        keep = None if whole.get("store") is False else partial(store.keep, whole["input"])
        return ResponseWriter(request, model, client_tools(whole), keep)

    def count_body(self, tokens: int) -> Json:
        return {"object": "response.input_tokens", "input_tokens": tokens}

    def stored(self, request: Request, store: ResponseStore) -> Json:
        if request.streamed:
            raise ApiError.unsupported("stream")
        return store.response(response_id(request))


def _whole(body: Json, store: ResponseStore) -> Json:
    """Returns a valid body with the history that it refers to filled in."""
    return body | {"input": store.history(body), "previous_response_id": None}


def response_id(request: Request) -> str:
    """Of the response that a GET asks for."""
    return unquote(request.path.partition("?")[0].rstrip("/").rpartition("/")[2])
