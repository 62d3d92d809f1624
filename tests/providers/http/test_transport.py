"""Every adapter connects, and refuses to connect, in the same way."""

import asyncio
import socket
import ssl
import threading
from dataclasses import replace

import pytest
from aiohttp import web

from llmconform.providers import SetupError
from llmconform.providers.core.exchange import FailureKind
from tests.providers.fakes import KEY, answering, chat, remote
from tests.support.raw_server import private_ca, raw_server

EMPTY_OK = b"HTTP/1.1 200 OK\r\ncontent-length: 2\r\n\r\n{}"


@pytest.fixture(
    params=[
        "http",
        "openai",
        *(pytest.param(kind, marks=pytest.mark.slow) for kind in ("groq", "bedrock")),
    ]
)
def connect(request, monkeypatch):
    return lambda url, **changes: remote(request.param, url, monkeypatch, **changes)


@pytest.fixture
def send(connect):
    async def send(url, **changes):
        async with connect(url, **changes) as provider:
            return await provider.send(chat())

    return send


def on_the_wire(exchange):
    return exchange.native or exchange


async def test_a_closed_port_is_unreachable(send):
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        exchange = await send(f"http://127.0.0.1:{unused.getsockname()[1]}")
    assert exchange.failure.kind == FailureKind.UNREACHABLE
    assert "refused" in exchange.failure.message


async def test_a_redirect_is_reported_and_never_followed(send):
    async with (
        answering() as (elsewhere, followed),
        answering(b"", 307, {"location": elsewhere}) as (url, _),
    ):
        exchange = await send(url)
    assert (exchange.status, exchange.headers["location"], followed) == (307, elsewhere, [])


@pytest.mark.parametrize("status", [429, 503])
async def test_nothing_is_retried_behind_the_callers_back(send, status):
    async with answering({"message": "Later."}, status, {"retry-after": "0"}) as (url, seen):
        exchange = await send(url)
    assert (exchange.status, exchange.headers["retry-after"], len(seen)) == (status, "0", 1)


async def test_a_certificate_is_trusted_only_with_its_bundle(send, tmp_path):
    context, bundle = private_ca(tmp_path)
    with raw_server(lambda _: EMPTY_OK, context) as server:
        refused, trusted = await send(server.origin), await send(server.origin, ca_bundle=bundle)
    assert refused.failure.kind == FailureKind.UNREACHABLE
    assert "is not trusted" in refused.failure.message
    assert on_the_wire(trusted).status == 200


async def test_a_bundle_that_is_not_one_is_named(send):
    with pytest.raises(SetupError, match=r"CA bundle .*no PEM certificate"):
        await send("https://127.0.0.1:1", ca_bundle=__file__)


async def test_proxy_variables_are_honoured(send, monkeypatch):
    async with answering() as (url, direct), answering() as (proxy, proxied):
        monkeypatch.setenv("http_proxy", proxy.replace("//", "//me:proxy-pass-91@"))
        monkeypatch.setenv("no_proxy", "example.com")
        await send(url)
        assert (len(direct), len(proxied)) == (0, 1)
        monkeypatch.setenv("no_proxy", "example.com,127.0.0.0/8")
        await send(url)
    assert (len(direct), len(proxied)) == (1, 1)
    assert "proxy-authorization" in proxied[0].headers


async def test_one_client_serves_every_request_and_is_closed(connect):
    closed, ports = asyncio.Event(), []

    async def on_connection(reader, writer):
        ports.append(writer.get_extra_info("peername")[1])
        while data := await reader.read(2**16):
            writer.write(EMPTY_OK if data.endswith(b"}") else b"")
        writer.close()
        closed.set()

    async with await asyncio.start_server(on_connection, "127.0.0.1", 0) as server:
        async with connect(f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}") as provider:
            for _ in range(3):
                await provider.send(chat())
        await asyncio.wait_for(closed.wait(), 20)
    assert len(ports) == 1


async def test_no_call_blocks_the_event_loop(connect):
    """The server shares the loop, and answers only once more calls wait than a pool has threads."""
    everyone = asyncio.Barrier(40)

    async def together(_incoming):
        await everyone.wait()
        return web.json_response({})

    async with answering(handle=together) as (url, _), connect(url, timeout=30) as provider:
        exchanges = await asyncio.gather(*(provider.send(chat()) for _ in range(40)))
    assert {on_the_wire(exchange).status for exchange in exchanges} == {200}


async def test_the_slow_parts_of_starting_stay_off_the_loop(connect, monkeypatch):
    threads, create = [], ssl.create_default_context

    def noting(**options):
        threads.append(threading.current_thread())
        return create(**options)

    monkeypatch.setattr(ssl, "create_default_context", noting)
    async with connect("https://127.0.0.1:1"):
        assert threads
        assert threading.current_thread() not in threads


async def test_a_call_may_carry_its_own_key(connect):
    async with answering() as (url, seen), connect(url) as provider:
        await provider.send(replace(chat(), api_key="sk-mine-123\n"))
        await provider.send(chat())
    sent = [request.headers.getall("authorization") for request in seen]
    assert sent == [["Bearer sk-mine-123"], [f"Bearer {KEY}"]]
