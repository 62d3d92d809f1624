"""Runs the event loop of a run's providers on a thread of its own.

Cases then work under any pytest-asyncio loop scope, and a provider outlives them all. A benchmark
keeps its main thread free for progress, the disk and Ctrl-C.
"""

import asyncio
import threading
from collections.abc import Coroutine
from concurrent.futures import Future
from contextlib import AbstractAsyncContextManager, AsyncExitStack
from typing import Any, TypeVar

T = TypeVar("T")


class LoopThread:
    """A running event loop that other threads hand coroutines to, until it is closed."""

    def __init__(self, loop: asyncio.AbstractEventLoop | None = None) -> None:
        self._loop = loop or asyncio.new_event_loop()
        self._entered = AsyncExitStack()
        self._thread = threading.Thread(target=self._loop.run_forever, daemon=True)
        self._thread.start()

    def submit(self, coroutine: Coroutine[Any, Any, T]) -> Future[T]:
        return asyncio.run_coroutine_threadsafe(coroutine, self._loop)

    def run(self, coroutine: Coroutine[Any, Any, T]) -> T:
        return self.submit(coroutine).result()

    async def call(self, coroutine: Coroutine[Any, Any, T]) -> T:
        """Awaits `coroutine` from another loop."""
        return await asyncio.wrap_future(self.submit(coroutine))

    def enter(self, context: AbstractAsyncContextManager[T]) -> T:
        """Enters `context` until `close`."""
        return self.run(self._entered.enter_async_context(context))

    def close(self) -> None:
        self.run(self._entered.aclose())
        self.run(self._cancel_tasks())
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()

    async def _cancel_tasks(self) -> None:
        tasks = asyncio.all_tasks() - {asyncio.current_task()}
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
        await self._loop.shutdown_asyncgens()
