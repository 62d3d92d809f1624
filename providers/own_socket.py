"""Takes the turns of a WebSocket for a provider that writes its own replies."""

from collections.abc import AsyncGenerator, Callable
from contextlib import AbstractAsyncContextManager, aclosing
from dataclasses import replace
from typing import NamedTuple

from llmconform.providers.apis import dialect_of
from llmconform.providers.core.errors import ApiError, is_error_event
from llmconform.providers.core.exchange import Request, Response, encode_json
from llmconform.providers.core.jsonvalues import Json, as_dict, as_list, as_str
from llmconform.providers.dialects.responses import over_http
from llmconform.providers.dialects.responses_writer import ResponseWriter
from llmconform.providers.dialects.store import MAX_STORED_BYTES, ResponseStore, input_items
from llmconform.providers.http.websocket import (
    ENDINGS,
    SocketConnection,
    closed_error,
    error_message,
    messages_of,
    parse_message,
)

OpenReply = Callable[[Request], AbstractAsyncContextManager[Response]]


class _Unstored(NamedTuple):
    """A response that only its connection knows."""

    id: str
    stored_id: str | None  # of the stored response that its conversation goes on from
    items: list[Json]  # all the input and output since then


class OwnSocket(SocketConnection):
    """Answers each turn as a streaming request, and remembers the latest response."""

    def __init__(self, open_reply: OpenReply) -> None:
        super().__init__()
        self._open_reply = open_reply
        self._latest: _Unstored | None = None

    async def messages(self, request: Request) -> AsyncGenerator[bytes]:
        if self.closed.is_set():
            raise closed_error(" before this turn")
        sent = request.params
        lane = {"stream_id": sent["stream_id"]} if "stream_id" in sent else {}
        try:
            whole = self._with_history(over_http(request))
            warms_up = sent.get("generate") is False
            async with aclosing(_warm_up(whole) if warms_up else self._generate(whole)) as messages:
                async for message in messages:
                    event = parse_message(message)
                    if (
                        response := as_dict(event.get("response"))
                    ) and "previous_response_id" in sent:
                        response["previous_response_id"] = sent["previous_response_id"]
                    if event.get("type") in ENDINGS:
                        self._remember(whole.body, response, is_stored=not warms_up)
                    yield encode_json(event | lane) if event else message
                    if is_error_event(event) or event.get("type") in ENDINGS:
                        return
        except ApiError as refusal:
            yield error_message(refusal.status, refusal.body())
            return
        raise closed_error()

    def _with_history(self, request: Request) -> Request:
        """Fills in the latest response, if it is continued. It is then forgotten, come what may."""
        earlier, body = self._latest, request.params
        if not earlier or earlier.id != body.get("previous_response_id"):
            dialect_of(request).validate(request)
            return request
        self._latest = None
        dialect_of(request).validate(request)
        items = earlier.items + input_items(body)
        filled = body | {"input": items, "previous_response_id": earlier.stored_id}
        return replace(request, body=filled)

    def _remember(self, body: Json, response: Json, *, is_stored: bool) -> None:
        if response.get("status") == "failed" or (is_stored and body.get("store") is not False):
            return
        items = input_items(body) + as_list(response.get("output"))
        latest = _Unstored(as_str(response.get("id")), body.get("previous_response_id"), items)
        self._latest = latest if len(encode_json(items)) <= MAX_STORED_BYTES else None

    async def _generate(self, request: Request) -> AsyncGenerator[bytes]:
        async with (
            self._open_reply(request) as response,
            aclosing(messages_of(response)) as messages,
        ):
            async for message in messages:
                yield message


async def _warm_up(request: Request) -> AsyncGenerator[bytes]:
    """Answers `generate: false`, with which Codex sends its context ahead of the first turn."""
    settings: Json = request.params | {"input": [], "previous_response_id": None}
    model = as_str(settings.get("model"))
    writer = ResponseWriter(replace(request, body=settings), model, ResponseStore())
    events = writer.hold()
    writer.open()
    writer.close_unanswered()
    for event in events:
        yield encode_json(event)
