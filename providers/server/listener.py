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
BACKLOG = 4096  # a load test opens its connections all at once
SPARE_FILES = 32
PAUSE = 0.01  # seconds between looks for room

log = logging.getLogger(__name__)
# A client that does not speak HTTP gets a 400, and needs no traceback here.
log.addFilter(
    lambda line: not (line.exc_info and isinstance(line.exc_info[1], HttpProcessingError))
)


@asynccontextmanager
async def listen(app: web.Application, host: str = LOOPBACK, port: int = 0) -> AsyncIterator[str]:
    """Serves an application, cancelling the handler of any client that leaves."""
    door = _Door(app)
    sockets = await _bind(host, port)
    await door.runner.setup()
    accepting = [asyncio.create_task(door.accept(sock)) for sock in sockets]
    try:
        yield f"http://{f'[{host}]' if ':' in host else host}:{sockets[0].getsockname()[1]}"
    finally:
        for task in accepting:
            task.cancel()
        await asyncio.gather(*accepting, *door.entering, return_exceptions=True)
        for sock in sockets:
            sock.close()
        await door.runner.cleanup()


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


class _Door:
    """asyncio's own accepts until no file is left, and then nothing else can be opened."""

    def __init__(self, app: web.Application) -> None:
        app.on_response_prepare.append(self._make_room)
        self.runner = web.AppRunner(
            app,
            handler_cancellation=True,
            auto_decompress=False,
            access_log=None,
            logger=log,
            shutdown_timeout=0.1,
        )
        self.entering: set[asyncio.Task[object]] = set()
        self._room = max(2, (raise_file_limit() - SPARE_FILES) // 2)  # each may need one upstream

    @property
    def _connections(self) -> int:
        return len(self.entering) + len(
            self.runner.server.connections if self.runner.server else []
        )

    async def accept(self, listening: socket.socket) -> None:
        loop, handler = asyncio.get_running_loop(), self.runner.server
        assert handler is not None
        while True:
            if self._connections >= self._room:  # the rest wait in the backlog
                await asyncio.sleep(PAUSE)
                continue
            try:
                sock, _ = await loop.sock_accept(listening)
            except OSError:  # the client has gone, or something else took the files
                await asyncio.sleep(PAUSE)
                continue
            self.entering.add(task := loop.create_task(loop.connect_accepted_socket(handler, sock)))
            task.add_done_callback(self.entering.discard)

    async def _make_room(self, _incoming: web.Request, outgoing: web.StreamResponse) -> None:
        """Idle connections must never fill the room, so in a crowd none is kept alive."""
        if self._connections > self._room // 2:
            outgoing.force_close()
            outgoing.headers["connection"] = "close"
