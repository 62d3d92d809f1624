"""What `serve --out` gives the application, and what it hands to the log."""

import asyncio
from contextlib import asynccontextmanager, suppress
from types import SimpleNamespace

import aiohttp
import pytest
from aiohttp import web

from llmconform.harness.proxy.forwarding import Forwarder
from llmconform.harness.reply import Reply
from llmconform.providers import ProviderConfig, create_provider, translation
from llmconform.providers.core.exchange import STREAM_HEADERS, FailureKind
from llmconform.providers.server import serve
from llmconform.providers.server_access import Access
from tests.providers.fakes import KEY, answering, sse
from tests.support import raw_server as raw

CHAT = "/chat/completions"
APP = "http://localhost:3000"


class Log(list):
    async def wait_for_capacity(self):
        pass

    def add(self, exchange, secrets, has_own_key, silence):
        self.append(SimpleNamespace(exchange=exchange, secrets=secrets, silence=silence))


@asynccontextmanager
async def proxied(log, settings=None, **answer):
    async with answering(**answer) as (upstream, seen):
        provider = create_provider(ProviderConfig(url=f"{upstream}/v1", **settings or {}))
        forward = Forwarder(provider, log, checks_keys=False)
        async with (
            aiohttp.ClientSession(headers={"authorization": f"Bearer {KEY}"}) as http,
            serve(provider, forward=forward, access=Access([APP])) as url,
        ):
            yield lambda path, **options: http.post(url + path, **options), seen


def streaming(*pieces, then=None):
    async def handle(incoming):
        outgoing = web.StreamResponse(headers=STREAM_HEADERS)
        for piece in pieces:
            await outgoing.prepare(incoming)
            await outgoing.write(piece)
            await asyncio.sleep(0.001)
        if then == "hang":
            await asyncio.Event().wait()
        if then == "break":
            incoming.transport.close()
        return outgoing

    return handle


async def test_a_header_that_is_no_credential_changes_neither_the_answer_nor_the_key():
    settings, answer = {"headers": {"X-Team": "acme-research"}}, {"content": "acme-research"}
    ids = {"x-session-id": "7", "idempotency-key": "3f2a9c41d07be655aa10"}
    async with proxied(log := Log(), settings, body=answer) as (post, seen):
        assert await (await post(CHAT, json={}, headers=ids)).json() == answer
    sent = {name.lower(): value for name, value in seen[0].headers.items()}
    assert sent.items() >= {"authorization": f"Bearer {KEY}", **ids}.items()
    assert log[0].secrets - {""} == {KEY}


async def test_an_allowed_page_gets_our_cors_headers_and_not_the_providers():
    async with proxied(Log(), headers={"access-control-allow-origin": "*"}) as (post, seen):
        reply = await post(CHAT, json={}, headers={"origin": APP})
        assert (await post(CHAT, json={}, headers={"origin": "null"})).status == 403
    assert reply.headers.getall("access-control-allow-origin") == [APP]
    assert ["origin" in request.headers for request in seen] == [False]


async def test_a_route_that_no_rule_covers_is_logged_without_its_bodies():
    async with proxied(log := Log(), body=b"contents") as (post, _):
        assert await (await post("/files", data="upload")).read() == b"contents"
    [exchange] = [entry.exchange for entry in log]
    assert (exchange.status, exchange.request.encode(), exchange.body) == (200, b"", b"")
    assert log[0].silence is None


@pytest.mark.parametrize("path", [CHAT, "/files"])
@pytest.mark.parametrize("pieces", [[], [raw.ROLE]])
async def test_a_request_on_which_the_application_gives_up_is_logged_at_once(path, pieces):
    async with proxied(log := Log(), handle=streaming(*pieces, then="hang")) as (post, _):
        with pytest.raises(TimeoutError):
            await (await post(path, json={}, timeout=aiohttp.ClientTimeout(0.3))).read()
        async with asyncio.timeout(5):
            while not log:
                await asyncio.sleep(0.01)
    assert log[0].exchange.failure.kind is FailureKind.HUNG_UP
    assert 0.1 < log[0].silence < 5


async def test_a_request_that_is_waiting_when_the_server_stops_is_logged():
    async with proxied(log := Log(), handle=streaming(raw.ROLE, then="hang")) as (post, _):
        reply = await post(CHAT, json={})
    reply.close()
    assert (log[0].exchange.failure.kind, log[0].silence > 0) == (FailureKind.HUNG_UP, True)


@pytest.mark.parametrize("limit", [("KEPT_BYTES", 1000), ("KEPT_READS", 1)])
@pytest.mark.parametrize(
    ("last", "then", "problem"),
    [
        (raw.FINISH + raw.DONE, None, None),
        (b"", "break", "connection broke"),
        (b"", None, "stopped unfinished"),
        (sse({"error": {"message": "Out of memory."}}, "[DONE]"), None, "Out of memory."),
    ],
    ids=["healthy", "cut", "unfinished", "error"],
)
async def test_a_long_stream_is_passed_on_whole_and_blamed_only_for_a_bad_end(
    last, then, problem, limit, monkeypatch
):
    monkeypatch.setattr(translation, *limit)
    pieces, got = [raw.ROLE, *[raw.TOKEN] * 40, last], b""
    async with proxied(log := Log(), handle=streaming(*pieces, then=then)) as (post, _):
        with suppress(aiohttp.ClientPayloadError):
            async for data in (await post(CHAT, json={"stream": True})).content.iter_any():
                got += data
    exchange = log[0].exchange
    assert (got, log[0].silence) == (b"".join(pieces), None)
    assert 0 < len(exchange.body) < len(got)
    assert (problem or "only the beginning") in exchange.failure.message
    assert Reply(exchange).served == (problem is None)


@pytest.mark.slow
@pytest.mark.parametrize("path", ["/embeddings", "/files/1/content"])
async def test_a_plain_reply_past_every_limit_reaches_the_application(path):
    body = b'{"data": [%b0]}' % (b"0.125," * 12_000_000)
    async with proxied(log := Log(), body=body, headers={"content-type": "application/json"}) as (
        post,
        _,
    ):
        is_whole = await (await post(path, json={})).read() == body
    assert is_whole
    assert len(log[0].exchange.body) <= translation.KEPT_BYTES
