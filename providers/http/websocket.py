"""Gives a turn on a WebSocket the form of an HTTP reply, so that the same code judges both.

Each message becomes the data of one event, under the status 200. An error that opens a turn and
has a status of its own becomes a JSON body under that status. `messages_of` is the reverse.
"""

import asyncio
from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import aclosing, asynccontextmanager

from llmconform.providers.core.errors import TransportError, is_error_event
from llmconform.providers.core.exchange import (
    JSON_HEADERS,
    STREAM_HEADERS,
    FailureKind,
    Request,
    Response,
    encode_json,
)
from llmconform.providers.core.jsonvalues import Json, as_dict, as_int, as_str, parse_json
from llmconform.providers.http import sse

CREATE = "response.create"  # the type of the message that starts a turn
ENDINGS = ("response.completed", "response.incomplete", "response.failed")


class NotUpgradedError(TransportError):
    """The server was reached, and opened no WebSocket. `status` is its answer, if it gave one."""

    def __init__(self, got: str, status: int | None = None) -> None:
        super().__init__(FailureKind.NOT_UPGRADED, f"the request for a WebSocket got {got}")
        self.status = status


def closed_error(detail: str = "") -> TransportError:
    return TransportError(FailureKind.CUT, f"the server closed the WebSocket{detail}")


class SocketConnection(ABC):
    """An open WebSocket, which takes one turn at a time."""

    def __init__(self) -> None:
        self.headers: dict[str, str] = {}  # of the reply that opened it
        self.closed = asyncio.Event()
        self._loop = asyncio.get_running_loop()

    def close(self) -> None:
        """Starts to close it. Any thread may call this."""
        if not self._loop.is_closed():
            self._loop.call_soon_threadsafe(self.closed.set)

    @abstractmethod
    def messages(self, request: Request) -> AsyncGenerator[bytes]:
        """Sends a request, and yields the messages of its turn. Raises TransportError."""

    @asynccontextmanager
    async def open(self, request: Request) -> AsyncIterator[Response]:
        """Starts a turn. Leaving before its end closes the socket, as the rest would still come."""
        has_ended = False

        async def reads(first: bytes, rest: AsyncIterator[bytes]) -> AsyncIterator[bytes]:
            nonlocal has_ended
            yield first
            async for message in rest:
                yield _as_event(message)
            has_ended = True

        try:
            async with aclosing(self.messages(request)) as messages:
                first = await anext(messages)
                if status := refusal_status(parse_message(first)):
                    yield Response(status, self.headers | JSON_HEADERS, reads(first, messages))
                else:
                    events = reads(_as_event(first), messages)
                    yield Response(200, self.headers | STREAM_HEADERS, events)
        finally:
            if not has_ended:
                self.closed.set()


def parse_message(message: bytes) -> Json:
    return as_dict(parse_json(message.decode(errors="replace")))


def refusal_status(event: Json) -> int | None:
    """Returns the HTTP status that an error message stands for, if it has one."""
    status = as_int(event.get("status"))
    return status if is_error_event(event) and status in range(400, 600) else None


def error_message(status: int, body: Json) -> bytes:
    """Returns the message that stands for an HTTP error. A client needs it to have a code."""
    if body.get("type") == "error":  # it came as a message
        return encode_json(body)
    error = {"message": f"HTTP {status}"} | as_dict(body.get("error"))
    code = as_str(error.get("code")) or as_str(error.get("type")) or "server_error"
    return encode_json({"type": "error", "status": status, "error": error | {"code": code}})


async def messages_of(response: Response) -> AsyncGenerator[bytes]:
    """Yields a reply to a streaming request as messages."""
    if response.status != 200:
        body = b"".join([data async for data in response.reads])
        yield error_message(response.status, parse_message(body))
        return
    parser = sse.Parser()
    async for data in response.reads:
        for event in parser.feed(data):
            yield event.data.encode()


def _as_event(message: bytes) -> bytes:
    return b"".join(b"data: %b\n" % line for line in message.splitlines() or [b""]) + b"\n"
