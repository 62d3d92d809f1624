"""Listens for an aiohttp application, taking no more connections than there are files for."""

import asyncio
import logging
import os
import socket
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from aiohttp import web
from aiohttp.http import HttpProcessingError

from llmconform.providers.core.errors import SetupError
from llmconform.providers.core.open_files import raise_file_limit

LOOPBACK = "127.0.0.1"
BACKLOG = 4096  # connections; a load test opens them all at once
SPARE_FILES = 32  # left for uses other than connections
RETRY_SECONDS = 0.01  # before trying again to accept

log = logging.getLogger(__name__)
# A client that does not speak HTTP gets a 400, and needs no traceback here.
log.addFilter(
    lambda line: not (line.exc_info and isinstance(line.exc_info[1], HttpProcessingError))
)


@asynccontextmanager
async def listen(app: web.Application, host: str = LOOPBACK, port: int = 0) -> AsyncIterator[str]:
    """Serves an application, cancelling the handler of any client that leaves."""
    limiter = _ConnectionLimiter(app)
    sockets = await _bind(host, port)
    await limiter.runner.setup()
    accepting = [asyncio.create_task(limiter.accept(sock)) for sock in sockets]
    try:
        yield f"http://{f'[{host}]' if ':' in host else host}:{sockets[0].getsockname()[1]}"
    finally:
        for task in accepting:
            task.cancel()
        await asyncio.gather(*accepting, *limiter.connecting, return_exceptions=True)
        for sock in sockets:
            sock.close()
        await limiter.runner.cleanup()


async def _bind(host: str, port: int) -> list[socket.socket]:
    loop = asyncio.get_running_loop()
    try:
        async with await loop.create_server(
            asyncio.Protocol, host, port, start_serving=False
        ) as bound:
            sockets = [sock.dup() for sock in bound.sockets]
        for sock in sockets:
            sock.listen(BACKLOG)
    except OSError as error:
        why = os.strerror(error.errno) if error.errno and error.errno > 0 else error.strerror
        raise SetupError(f"Cannot listen on {host} port {port}: {why}.") from error
    return sockets


class _ConnectionLimiter:
    """Accepts connections up to a limit. asyncio would accept until no file could be opened."""

    def __init__(self, app: web.Application) -> None:
        app.on_response_prepare.append(self._close_when_busy)
        self.runner = web.AppRunner(
            app,
            handler_cancellation=True,
            auto_decompress=False,
            access_log=None,
            logger=log,
            shutdown_timeout=0.1,
        )
        self.connecting: set[asyncio.Task[object]] = set()
        # Each connection may need a second one, to the upstream.
        self._max_connections = max(2, (raise_file_limit() - SPARE_FILES) // 2)

    @property
    def _connections(self) -> int:
        server = self.runner.server
        return len(self.connecting) + len(server.connections if server else [])

    async def accept(self, listening: socket.socket) -> None:
        loop, handler = asyncio.get_running_loop(), self.runner.server
        assert handler is not None
        while True:
            if self._connections >= self._max_connections:  # the rest wait in the backlog
                await asyncio.sleep(RETRY_SECONDS)
                continue
            try:
                sock, _ = await loop.sock_accept(listening)
            except OSError:  # the client has gone, or something else took the files
                await asyncio.sleep(RETRY_SECONDS)
                continue
            task = loop.create_task(loop.connect_accepted_socket(handler, sock))
            self.connecting.add(task)
            task.add_done_callback(self.connecting.discard)

    async def _close_when_busy(self, _incoming: web.Request, outgoing: web.StreamResponse) -> None:
        """Turns off keep-alive above half the limit, so that idle connections never fill it."""
        if self._connections > self._max_connections // 2:
            outgoing.force_close()
            outgoing.headers["connection"] = "close"
