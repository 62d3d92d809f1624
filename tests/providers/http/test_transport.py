"""Every adapter must give the same account of a server that misbehaves."""

import asyncio
import gzip
import socket
import ssl
import struct
import threading
import zlib
from dataclasses import replace

import pytest
import trustme
from aiohttp import web
from hypothesis import given
from hypothesis import strategies as st

from llmconform.providers import SetupError, provider, translation
from llmconform.providers.errors import TransportError
from llmconform.providers.exchange import FailureKind
from llmconform.providers.http.transport import INFLATED_READ_BYTES, Inflater
from tests.providers.fakes import KEY, answering, chat, raw_server, remote

CHUNKED = b"HTTP/1.1 200 OK\r\ntransfer-encoding: chunked\r\n\r\n"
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


def writing(*pieces):
    async def behave(writer):
        for piece in pieces:
            writer.write(piece)
            await asyncio.sleep(0.01)

    return behave


def on_the_wire(exchange):
    return exchange.native or exchange


async def test_a_closed_port_is_unreachable(send):
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        exchange = await send(f"http://127.0.0.1:{unused.getsockname()[1]}")
    assert exchange.failure.kind == FailureKind.UNREACHABLE
    assert "refused" in exchange.failure.message


@pytest.mark.parametrize("head", [b"", CHUNKED], ids=["before the head", "after it"])
async def test_a_hang_times_out(send, head):
    async def hang(writer):
        writer.write(head)
        await asyncio.Event().wait()

    async with raw_server(hang) as url:
        assert (await send(url, timeout=0.05)).failure.kind == FailureKind.TIMEOUT


async def test_a_reset_is_a_cut(send):
    async def reset(writer):
        no_linger = struct.pack("ii", 1, 0)
        writer.get_extra_info("socket").setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, no_linger)
        writer.transport.abort()

    async with raw_server(reset) as url:
        assert (await send(url)).failure.kind == FailureKind.CUT


async def test_the_bytes_before_a_cut_are_kept(send):
    async def half(writer):
        writer.write(CHUNKED + b"5\r\nhello\r\n")

    async with raw_server(half) as url:
        exchange = await send(url)
    assert exchange.failure.kind == FailureKind.CUT
    assert on_the_wire(exchange).body == b"hello"


@pytest.mark.parametrize(
    "pieces",
    [
        [b"SSH-2.0-OpenSSH\r\n\r\n"],
        [b"HTTP/1.1 200 OK\r\ncontent-len"],
        [CHUNKED, b"2\r\nhi\r\n", b"not a size\r\n"],
        [b"HTTP/1.1 500 Oops\r\ncontent-length: 99\r\n\r\nshort"],
        [b"HTTP/1.1 200 OK\r\ncontent-encoding: gzip\r\ncontent-length: 4\r\n\r\noops"],
        [b"HTTP/1.1 200 OK\r\nx: " + b"y" * 2**20],
    ],
    ids=["not HTTP", "half a head", "bad chunk", "short error", "bad gzip", "huge header"],
)
async def test_invalid_http_is_a_cut(send, pieces):
    async with raw_server(writing(*pieces)) as url:
        assert (await send(url, timeout=10)).failure.kind == FailureKind.CUT


@pytest.mark.parametrize("status", [200, 500])
async def test_a_compression_bomb_stops_at_the_size_limit(send, status, monkeypatch):
    for module in (provider, translation):
        monkeypatch.setattr(module, "MAX_BODY_BYTES", 2**20)
    async with answering(gzip.compress(bytes(2**23), 1), status, {"content-encoding": "gzip"}) as (
        url,
        _,
    ):
        exchange = await send(url)
    assert exchange.failure.kind == FailureKind.OVERSIZE
    assert len(on_the_wire(exchange).body) <= 2**20 + INFLATED_READ_BYTES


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


@pytest.fixture(scope="module")
def private_ca(tmp_path_factory):
    authority, bundle = trustme.CA(), tmp_path_factory.mktemp("ca") / "ca.pem"
    authority.cert_pem.write_to_path(bundle)
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    authority.issue_cert("127.0.0.1").configure_cert(context)
    return context, str(bundle)


async def test_a_certificate_is_trusted_only_with_its_bundle(send, private_ca):
    context, bundle = private_ca
    async with raw_server(writing(EMPTY_OK), ssl=context) as url:
        refused, trusted = await send(url), await send(url, ca_bundle=bundle)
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


async def test_a_kept_connection_that_has_died_is_replaced(connect):
    served = set()

    async def once_each(writer):
        if writer in served:
            return False
        served.add(writer)
        writer.write(EMPTY_OK)
        return True

    async with raw_server(once_each) as url, connect(url) as provider:
        exchanges = [await provider.send(chat()) for _ in range(3)]
    assert [exchange.failure for exchange in exchanges] == [None] * 3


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


def inflate(pieces, encoding):
    inflater = Inflater(encoding)
    body = b"".join(data for piece in pieces for data in inflater.feed(piece))
    inflater.end()
    return body


@given(st.binary(max_size=200), st.integers(1, 40))
def test_inflating_does_not_depend_on_how_reads_are_split(body, size):
    packings = [
        ("gzip", gzip.compress(body[:9]) + gzip.compress(body[9:])),
        ("deflate", zlib.compress(body)),
        ("deflate", zlib.compress(body, wbits=-15)),
    ]
    for encoding, data in packings:
        assert inflate([data[i : i + size] for i in range(0, len(data), size)], encoding) == body


@pytest.mark.parametrize("extra", [-1, 0, 1])
def test_a_body_at_the_piece_size_is_whole(extra):
    body = bytes(2 * INFLATED_READ_BYTES + extra)
    assert inflate([zlib.compress(body, wbits=-15)], "deflate") == body


def test_a_compressed_body_that_stops_early_is_a_cut():
    with pytest.raises(TransportError, match="stops before the end"):
        inflate([gzip.compress(b"hello")[:-4]], "gzip")
