"""Opens a WebSocket to a server with aiohttp, and takes turns on it."""

import asyncio
import re
from collections.abc import AsyncGenerator
from contextlib import AsyncExitStack, suppress
from typing import Self

import aiohttp
from yarl import URL

from llmconform.providers.core.errors import ApiError, TransportError, is_error_event
from llmconform.providers.core.exchange import Request
from llmconform.providers.http import policy
from llmconform.providers.http.aiohttp_client import CONNECT_ERRORS
from llmconform.providers.http.transport import Prepared, Route
from llmconform.providers.http.websocket import (
    ENDINGS,
    NotUpgradedError,
    SocketConnection,
    closed_error,
    parse_message,
    refusal_status,
)

UPGRADE_SECONDS = 10.0  # a server without WebSockets may leave the request unanswered
CLOSE_SECONDS = 1.0  # for the server's answer when we close
FAILED_EVENT_SECONDS = 0.5  # for the `response.failed` that may follow an error event
READ_AHEAD = 16  # messages
OWN_HEADERS = re.compile(r"connection|sec-websocket-.*|content-(type|length)|transfer-encoding")


class AiohttpSocket(SocketConnection):
    """A client's WebSocket. It reads all the time, so that it answers pings between turns."""

    lifetime: asyncio.Task[None]  # which ends once everything is released
    _socket: aiohttp.ClientWebSocketResponse

    def __init__(self) -> None:
        super().__init__()
        self._inbox: asyncio.Queue[bytes | TransportError] = asyncio.Queue(READ_AHEAD)
        self._in_turn = False

    @classmethod
    async def connect(cls, route: Route, prepared: Prepared) -> Self:
        """Raises NotUpgradedError unless the server agrees, or ApiError for a rate limit."""
        self = cls()
        async with AsyncExitStack() as stack:
            session = aiohttp.ClientSession(
                connector=aiohttp.TCPConnector(ssl=route.ssl_context),
                timeout=aiohttp.ClientTimeout(connect=route.connect_timeout),
                proxy=route.proxy,
                cookie_jar=aiohttp.DummyCookieJar(),
                max_field_size=policy.MAX_HEAD_BYTES,
                middlewares=[self._require_upgrade],
            )
            await stack.enter_async_context(session)
            self._socket = await _upgrade(session, route, prepared)
            stack.push_async_callback(self._socket.close)
            self.lifetime = asyncio.create_task(self._read_until_closed(stack.pop_all()))
        return self

    async def messages(self, request: Request) -> AsyncGenerator[bytes]:
        if self.closed.is_set():
            raise closed_error(" before this turn")
        self._in_turn = True
        with suppress(ConnectionError):  # the reader says how it ended
            await self._socket.send_frame(request.encode(), aiohttp.WSMsgType.TEXT)
        while True:
            event = parse_message(message := await self._receive())
            yield message
            if is_error_event(event) or event.get("type") in ENDINGS:
                break
        if is_error_event(event) and not refusal_status(event):
            with suppress(TimeoutError, TransportError):
                yield await asyncio.wait_for(self._receive(), FAILED_EVENT_SECONDS)
        self._in_turn = False
        if self._socket.closed:
            self.closed.set()

    async def _receive(self) -> bytes:
        if isinstance(message := await self._inbox.get(), TransportError):
            self.closed.set()
            raise message
        return message

    async def _read_until_closed(self, resources: AsyncExitStack) -> None:
        async with resources:
            resources.callback(asyncio.create_task(self._read()).cancel)
            await self.closed.wait()
            with suppress(asyncio.QueueFull):  # for a turn that is waiting
                self._inbox.put_nowait(closed_error())

    async def _read(self) -> None:
        async for message in self._socket:
            if message.type is aiohttp.WSMsgType.ERROR:
                break
            data = message.data
            await self._inbox.put(data.encode() if isinstance(data, str) else data)
        await self._inbox.put(closed_error(f", with the code {self._socket.close_code}"))
        if not self._in_turn:
            self.closed.set()

    async def _require_upgrade(
        self, request: aiohttp.ClientRequest, send: aiohttp.ClientHandlerType
    ) -> aiohttp.ClientResponse:
        """Stops at any other answer, or aiohttp would take the request's headers to a redirect."""
        reply = await send(request)
        if reply.status != 101:
            reply.close()
            if reply.status == 429:
                raise ApiError("The request for a WebSocket met a rate limit.", status=429)
            raise NotUpgradedError(f"HTTP {reply.status}", reply.status)
        self.headers = _passed(policy.fold_headers(reply.raw_headers))
        return reply


async def _upgrade(
    session: aiohttp.ClientSession, route: Route, prepared: Prepared
) -> aiohttp.ClientWebSocketResponse:
    try:
        async with asyncio.timeout(route.connect_timeout + UPGRADE_SECONDS):
            return await session.ws_connect(
                URL(prepared.url, encoded=True),
                headers=_passed(prepared.headers),
                timeout=aiohttp.ClientWSTimeout(ws_close=CLOSE_SECONDS),
                max_msg_size=policy.MAX_BODY_BYTES,
            )
    except CONNECT_ERRORS as error:
        raise route.unreachable(error) from error
    except (aiohttp.ClientError, TimeoutError) as error:
        raise NotUpgradedError("no valid answer") from error


def _passed(headers: dict[str, str]) -> dict[str, str]:
    return {name: value for name, value in headers.items() if not OWN_HEADERS.fullmatch(name)}
