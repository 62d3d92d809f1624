"""Chat Completions as a dialect. Cases are written in it, so there is nothing to translate."""

from llmconform.providers.core.exchange import Endpoint, Request
from llmconform.providers.core.jsonvalues import Json
from llmconform.providers.dialects.base import AsChat, Dialect
from llmconform.providers.dialects.chat.writer import ChatWriter
from llmconform.providers.dialects.store import ResponseStore


class ChatDialect(Dialect):
    name = "chat"
    title = "OpenAI's Chat Completions API"
    short_title = "OpenAI API"
    endpoint = Endpoint.CHAT
    split_fields = frozenset(
        {"content", "text", "reasoning", "reasoning_content", "refusal"}
        | {"arguments", "input", "token"}
    )

    def request(self, chat: Json) -> Request:
        return Request(self.endpoint, chat)

    def as_chat(self, request: Request) -> AsChat:
        return AsChat(request.params, [])

    def validate(self, request: Request) -> None:
        from llmconform.providers.dialects.chat.validation import validate  # slow to import

        validate(request)

    def writer(self, request: Request, model: str, store: ResponseStore) -> ChatWriter:
        return ChatWriter(request, model)
