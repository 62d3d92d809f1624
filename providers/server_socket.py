"""Serves a client's WebSocket: takes its turns in order, and relays each reply as messages."""

import asyncio
from collections.abc import Callable
from contextlib import suppress

from aiohttp import WSCloseCode, WSMsgType, web

from llmconform.providers.core.errors import ApiError, TransportError
from llmconform.providers.core.exchange import WEBSOCKET, Endpoint, Request, Socket
from llmconform.providers.core.jsonvalues import TOO_DEEP, is_too_deep
from llmconform.providers.http.policy import MAX_BODY_BYTES
from llmconform.providers.http.websocket import (
    CREATE,
    SocketConnection,
    error_message,
    messages_of,
    parse_message,
)
from llmconform.providers.own_socket import OpenReply

MAX_SECONDS = 3600.0  # that one connection lasts, as Open Responses has it
WAITING_TURNS = 4  # read ahead, so that a ping or a close is seen during a turn
LIMIT_REACHED = ApiError(
    "This connection has lasted 60 minutes. Open a new one.",
    code="websocket_connection_limit_reached",
)


def wants_socket(incoming: web.Request) -> bool:
    return incoming.method == "GET" and incoming.headers.get("upgrade", "").lower() == "websocket"


class SocketRelay:
    """Joins a client's WebSocket to a provider's, until either side closes."""

    def __init__(
        self,
        connection: SocketConnection,
        open_turn: OpenReply,
        as_refusal: Callable[[Exception], ApiError],
    ) -> None:
        self.outgoing = web.WebSocketResponse(max_msg_size=MAX_BODY_BYTES, compress=False)
        self._connection, self._open_turn, self._as_refusal = connection, open_turn, as_refusal
        self._socket = Socket(connection=connection)
        self._waiting: asyncio.Queue[bytes | None] = asyncio.Queue(WAITING_TURNS)

    async def run(self, incoming: web.Request) -> None:
        await self.outgoing.prepare(incoming)
        reading, answering = map(asyncio.create_task, (self._read(), self._answer()))
        tasks = [reading, answering, asyncio.create_task(self._stop_once_closed())]
        try:
            await asyncio.wait([reading, answering], return_when=asyncio.FIRST_COMPLETED)
        finally:
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)
        await self.outgoing.close()

    async def _read(self) -> None:
        async for message in self.outgoing:
            if message.type in (WSMsgType.TEXT, WSMsgType.BINARY):
                data = message.data
                await self._waiting.put(data.encode() if isinstance(data, str) else data)

    async def _stop_once_closed(self) -> None:
        await self._connection.closed.wait()
        await self._waiting.put(None)  # so that a turn in progress is still relayed

    async def _answer(self) -> None:
        clock = asyncio.get_running_loop().time
        deadline = clock() + MAX_SECONDS
        while clock() < deadline:
            with suppress(TimeoutError):
                if (
                    data := await asyncio.wait_for(self._waiting.get(), deadline - clock())
                ) is None:
                    return
                await self._take_turn(data)
        await self._refuse(LIMIT_REACHED)

    async def _take_turn(self, data: bytes) -> None:
        try:
            async with self._open_turn(self._request(data)) as response:
                async for message in messages_of(response):
                    await self.outgoing.send_frame(message, WSMsgType.TEXT)
        except (TransportError, ConnectionError):
            await self.outgoing.close(code=WSCloseCode.INTERNAL_ERROR)
        except Exception as error:
            await self._refuse(self._as_refusal(error))

    def _request(self, data: bytes) -> Request:
        """Returns a message as a request. Only one that starts a turn reaches the provider."""
        if (body := parse_message(data)).get("type") != CREATE:
            raise ApiError(f"A message must be a JSON object of the type {CREATE}.", param="type")
        if is_too_deep(body):
            raise ApiError(f"The message is {TOO_DEEP}.")
        return Request(Endpoint.RESPONSES, body, WEBSOCKET, socket=self._socket)

    async def _refuse(self, refusal: ApiError) -> None:
        message = error_message(refusal.status, refusal.body())
        await self.outgoing.send_frame(message, WSMsgType.TEXT)
