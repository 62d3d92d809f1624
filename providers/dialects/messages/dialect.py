"""The Messages API as a dialect."""

from llmconform.providers.config.fields import Feature
from llmconform.providers.core.errors import ApiError
from llmconform.providers.core.exchange import Endpoint, Request
from llmconform.providers.core.jsonvalues import Json, as_dict
from llmconform.providers.dialects.base import CLASSIC_ENDPOINTS, AsChat, Dialect
from llmconform.providers.dialects.messages.from_chat import from_chat
from llmconform.providers.dialects.messages.to_chat import to_chat
from llmconform.providers.dialects.messages.writer import MessagesWriter, error_body
from llmconform.providers.dialects.store import ResponseStore

VERSION = "2023-06-01"
# Anthropic refuses each of these fields unless a header names its beta.
BETAS = {"context_management": "context-management-2025-06-27"}


class MessagesDialect(Dialect):
    name = "messages"
    title = "Anthropic's Messages API"
    short_title = "Messages API"
    sdk = "anthropic"
    endpoint = Endpoint.MESSAGES
    counting = Endpoint.COUNT_TOKENS
    lacks = CLASSIC_ENDPOINTS | {
        *(Feature.JSON_MODE, Feature.GRAMMAR, Feature.DEVELOPER_ROLE, Feature.MESSAGE_NAMES),
        *(Feature.PENALTIES, Feature.LOGIT_BIAS, Feature.LOGPROBS, Feature.CHOICES, Feature.SEED),
    }
    limit_may_pass_window = True
    split_fields = frozenset({"text", "thinking", "partial_json"})

    def request(self, chat: Json) -> Request:
        return Request(self.endpoint, from_chat(chat))

    def as_chat(self, request: Request) -> AsChat:
        return to_chat(request.params)

    def validate(self, request: Request) -> None:
        from llmconform.providers.dialects.messages.validation import validate  # slow to import

        validate(request)

    def writer(self, request: Request, model: str, store: ResponseStore) -> MessagesWriter:
        return MessagesWriter(request, model)

    def may_skip_reasoning(self, request: Request) -> bool:
        return as_dict(request.params.get("thinking")).get("type") != "enabled"

    def may_be_silent(self, request: Request) -> bool:
        """Claude has nothing to add to some results, nor when it may not make the call it wants."""
        chat = self.as_chat(request).body
        last_role = [message["role"] for message in chat["messages"]][-1:]
        return last_role in (["tool"], ["assistant"]) or chat.get("tool_choice") == "none"

    def error_body(self, error: ApiError) -> Json:
        return error_body(error)

    def key_header(self, key: str) -> tuple[str, str]:
        return "x-api-key", key

    def headers(self, request: Request) -> dict[str, str]:
        betas = ",".join(beta for field, beta in BETAS.items() if field in request.params)
        return {"anthropic-version": VERSION} | ({"anthropic-beta": betas} if betas else {})
