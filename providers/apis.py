"""The dialects, by name and by the path of a request."""

from llmconform.providers.core.exchange import Endpoint, Request
from llmconform.providers.dialects.base import Dialect
from llmconform.providers.dialects.chat.dialect import ChatDialect
from llmconform.providers.dialects.messages.dialect import MessagesDialect
from llmconform.providers.dialects.responses.dialect import ResponsesDialect

CHAT = ChatDialect()
DIALECTS: dict[str, Dialect] = {
    dialect.name: dialect for dialect in (CHAT, ResponsesDialect(), MessagesDialect())
}
_CLAIMED: dict[Endpoint | None, Dialect] = {
    endpoint: dialect for dialect in DIALECTS.values() for endpoint in dialect.endpoints
}


def dialect_of(request: Request) -> Dialect:
    """Told by the path, so that a recording needs no more. Chat has whatever no other claims."""
    return _CLAIMED.get(request.endpoint, CHAT)
