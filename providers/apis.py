"""The registry of dialects, which finds one by its name or by a request's path."""

from llmconform.providers.core.exchange import Endpoint, Request
from llmconform.providers.dialects.base import Dialect
from llmconform.providers.dialects.chat import ChatDialect
from llmconform.providers.dialects.messages import MessagesDialect
from llmconform.providers.dialects.responses import ResponsesDialect

CHAT = ChatDialect()
DIALECTS: dict[str, Dialect] = {
    dialect.name: dialect for dialect in (CHAT, ResponsesDialect(), MessagesDialect())
}
_BY_ENDPOINT: dict[Endpoint | None, Dialect] = {
    endpoint: dialect
    for dialect in DIALECTS.values()
    for endpoint in (
        dialect.endpoint,
        dialect.count_endpoint,
        dialect.compaction_endpoint,
        dialect.retrieval_endpoint,
    )
    if endpoint
}


def dialect_of(request: Request) -> Dialect:
    """Returns the dialect that has the request's endpoint, or else Chat.

    Only the path and method are used, so this works for a recorded request too.
    """
    return _BY_ENDPOINT.get(request.endpoint, CHAT)
