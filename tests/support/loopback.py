"""Servers on a free loopback port, each in a thread of its own so that any client can call it."""

import asyncio
import threading
from concurrent.futures import Future
from contextlib import contextmanager

from llmconform.providers import ProviderConfig, create_provider
from llmconform.providers.server import listen, serve


def scripted(*switches):
    """The configuration of `--provider scripted:SWITCH,SWITCH`."""
    return ProviderConfig(kind="scripted", options={"argument": ",".join(switches)})


def served(provider, api_key=None):
    """Starts and serves a provider, or one made from a configuration. The URL ends in /v1."""
    if isinstance(provider, ProviderConfig):
        provider = create_provider(provider)
    return in_thread(serve(provider, api_key=api_key))


def served_app(app):
    """Serves an aiohttp application. The URL has no path."""
    return in_thread(listen(app))


@contextmanager
def in_thread(server):
    started, stopping = Future(), Future()

    async def run():
        try:
            async with server as url:
                started.set_result(url)
                await asyncio.wrap_future(stopping)
        except Exception as error:
            if started.done():
                raise
            started.set_exception(error)

    thread = threading.Thread(target=asyncio.run, args=[run()], daemon=True)
    thread.start()
    try:
        yield started.result()
    finally:
        stopping.set_result(None)
        thread.join()
