"""All three HTTP clients give the same account of the same server."""

import select
from contextlib import asynccontextmanager

import pytest

from llmconform.harness.bench.load.channel import ProbeConnection, channel_for
from llmconform.providers import Request
from llmconform.providers.core.exchange import dump_exchange, load_exchange
from llmconform.providers.http import policy
from llmconform.providers.http.transport import Transport
from tests.providers.fakes import chat, remote
from tests.support.bad_servers import BAD_SERVERS, OK, then_close
from tests.support.raw_server import STREAM_HEAD, chunk, error, raw_server, stream

SLOW = [pytest.param(kind, marks=pytest.mark.slow) for kind in ("groq", "bedrock")]
KINDS = ["http", "openai", "benchmark", *SLOW]
# A benchmark's probe keeps no connection, so the tests of keeping one leave it out.
with_probe = pytest.mark.parametrize("client", [*KINDS, "probe"], indirect=True)


@pytest.fixture(params=KINDS)
def client(request, monkeypatch):
    """Returns a `send` that returns the exchange as it was on the wire."""
    is_benchmark, is_probe = request.param == "benchmark", request.param == "probe"

    @asynccontextmanager
    async def client(server, **config):
        kind = "http" if is_benchmark or is_probe else request.param
        async with remote(kind, server.origin, monkeypatch, **config) as provider:
            channel = channel_for(provider)
            if is_probe:
                provider.use_transport(Transport(lambda: ProbeConnection(provider.route)))

            async def send():
                if is_benchmark:
                    return channel.exchange(await channel.prepare(chat(max_tokens=4))())
                exchange = await provider.send(chat(max_tokens=4))
                return exchange.native or exchange

            yield send
            await channel.close_connections()

    return client


@pytest.fixture
def exchanges(client):
    async def exchanges(answer, count=1, **config):
        got = []
        with raw_server(answer) as server:
            async with client(server, **config) as send:
                for _ in range(count):
                    got.append(await send())
        return got

    return exchanges


@pytest.fixture
def never_idle(monkeypatch):
    monkeypatch.setattr(policy, "LONG_IDLE_SECONDS", 60)
    monkeypatch.setattr(policy, "CLOSE_WAIT_SECONDS", 0.2)


def outcomes(exchanges):
    return [each.failure.kind if each.failure else each.resent for each in exchanges]


@with_probe
@pytest.mark.parametrize("name", BAD_SERVERS)
async def test_a_bad_server_ends_in_a_named_failure_with_little_kept(exchanges, name, monkeypatch):
    monkeypatch.setattr(policy, "MAX_BODY_BYTES", 2**20)
    answer, kind, says = BAD_SERVERS[name]
    [exchange] = await exchanges(answer, timeout=0.3 if kind == "timeout" else 30)
    assert exchange.failure.kind == kind
    assert says in exchange.failure.message
    assert len(exchange.body) < 2**21


@with_probe
async def test_the_bytes_before_a_cut_are_kept(exchanges):
    [exchange] = await exchanges(lambda asked: asked.sock.sendall(STREAM_HEAD + chunk(b"hello")))
    assert (exchange.failure.kind, exchange.body) == ("cut", b"hello")


@with_probe
async def test_headers_are_folded(exchanges):
    headers = b"X-A: 1\r\nx-a:  \xc3\xa9\xff \r\ncontent-length: 2\r\n"
    [exchange] = await exchanges(then_close(OK + headers + b"\r\n{}"))
    assert exchange.headers == {"x-a": "1, é\ufffd", "content-length": "2"}


@pytest.mark.usefixtures("never_idle")
async def test_a_request_that_a_working_connection_drops_is_not_sent_again(exchanges):
    got = await exchanges(lambda asked: None if asked.number == 2 else stream(), 4)
    assert outcomes(got) == [None, None, "cut", None]


@pytest.mark.usefixtures("never_idle")
async def test_dropping_every_second_request_is_resent_only_once(exchanges):
    got = await exchanges(lambda asked: None if asked.number % 2 else stream(), 5)
    assert outcomes(got) == [None, "unannounced", "cut", None, "cut"]
    assert load_exchange(dump_exchange(got[1])).resent == "unannounced"


@pytest.mark.usefixtures("never_idle")
async def test_a_server_that_closes_only_after_streams_loses_no_request(exchanges):
    def answer(asked):
        if asked.number < 2:
            return error(400)
        asked.sock.sendall(stream())
        select.select([asked.sock], [], [], 0.02)  # so that a prompt client meets the close
        return None

    assert set(outcomes(await exchanges(answer, 6))) <= {None, "unannounced"}


@pytest.mark.usefixtures("never_idle")
@pytest.mark.parametrize("client", ["http", "openai"], indirect=True)
async def test_a_server_that_waits_for_a_second_request_to_drop_it_is_found_out(exchanges):
    got = await exchanges(lambda asked: None if asked.turn else stream(), 4)
    assert outcomes(got) == [None, "unannounced", "cut", None]


def test_an_idle_connection_may_expire_but_a_request_that_was_held_is_lost():
    keep_alive, after = policy.KeepAlive(), (200, True)
    keep_alive.note_reuse(after)
    assert keep_alive.resend_reason(after, idle=5, waited=0.1) == "idle"
    assert keep_alive.resend_reason(after, idle=5, waited=2) is None
    assert keep_alive.may_reuse(after)


@pytest.mark.usefixtures("never_idle")
async def test_a_dropped_get_is_not_sent_again_either(monkeypatch):
    models = Request("/models", method="GET")
    with raw_server(
        lambda asked: None if asked.number == 2 else error(404), answers_probe=False
    ) as server:
        async with remote("http", server.origin, monkeypatch) as provider:
            assert outcomes([await provider.send(models) for _ in range(3)]) == [None, None, "cut"]
