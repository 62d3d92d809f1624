"""The dialects, by name and by the path of a request."""

from llmconform.providers.dialects.base import Dialect
from llmconform.providers.dialects.chat.dialect import ChatDialect
from llmconform.providers.dialects.messages.dialect import MessagesDialect
from llmconform.providers.dialects.responses.dialect import ResponsesDialect
from llmconform.providers.exchange import Request

CHAT = ChatDialect()
DIALECTS: dict[str, Dialect] = {
    dialect.name: dialect for dialect in (CHAT, ResponsesDialect(), MessagesDialect())
}


def dialect_of(request: Request) -> Dialect:
    """Told by the path, so that a recording needs no more. Chat has whatever no other claims."""
    endpoint = request.endpoint
    return next((one for one in DIALECTS.values() if endpoint in one.endpoints), CHAT)
