"""`serve`: its replies, its limit on connections, and its masking of keys."""

import asyncio
import gzip
import json
import resource
import subprocess

import aiohttp
import httpx
import openai
import pytest
from aiohttp import web

from llmconform.providers import ProviderConfig, SetupError, create_provider, server
from llmconform.providers.config.urls import is_loopback
from llmconform.providers.core.errors import TransportError
from llmconform.providers.core.exchange import STREAM_HEADERS, encode_json
from llmconform.providers.core.jsonvalues import MAX_DEPTH
from llmconform.providers.server import listen, serve
from tests.providers.fakes import KEY, Failing, Spy, answering, chat, remote, sse
from tests.support.commands import LLMCONFORM
from tests.support.loopback import scripted, served

HELLO = [{"role": "user", "content": "Repeat exactly: héllo"}]


@pytest.fixture
async def http():
    async with aiohttp.ClientSession() as session:
        yield session


def test_the_openai_sdk_works_against_it():
    with (
        served(scripted(), api_key="dummy") as url,
        openai.OpenAI(base_url=url, api_key="dummy") as client,
    ):
        assert client.models.retrieve("scripted").id == "scripted"
        with client.chat.completions.stream(model="scripted", messages=HELLO) as stream:
            assert stream.get_final_completion().choices[0].message.content == "héllo"
        with pytest.raises(openai.AuthenticationError):
            client.with_options(api_key="other").models.list()


@pytest.mark.parametrize("sent", ["", "Bearer", "Bearer clé", "Basic dummy", "Bearer dummy2"])
async def test_a_wrong_key_never_reaches_the_provider(http, sent):
    async with serve(spy := Spy(), api_key="dummy") as url:
        reply = await http.get(f"{url}/models", headers={"authorization": sent})
        assert (reply.status, (await reply.json())["error"]["code"]) == (401, "invalid_api_key")
    assert spy.requests == []


@pytest.mark.parametrize("host", ["0.0.0.0", "::", "", "192.0.2.1", "example.com"])
async def test_a_key_is_required_off_loopback_before_anything_is_bound(host, monkeypatch):
    monkeypatch.setattr(server, "listen", lambda *_: pytest.fail("it tried to listen"))
    with pytest.raises(SetupError, match="--require-key-env"):
        await serve(Spy(), host).__aenter__()


def test_every_spelling_of_loopback_is_known():
    assert all(map(is_loopback, ["127.0.0.1", "127.0.0.2", "::1", "localhost"]))


async def test_a_port_in_use_is_named():
    async with listen(web.Application()) as origin:
        port = int(origin.rpartition(":")[2])
        with pytest.raises(SetupError, match=f"port {port}: Address already in use"):
            await serve(Spy(), port=port).__aenter__()


@pytest.mark.parametrize("data", [b'{"model": ', b"\xff", b'{"n": NaN}', b"", b"[" * 100_000])
async def test_malformed_json_reaches_the_provider_as_it_was_sent(http, data):
    async with serve(spy := Spy()) as url:
        await http.post(f"{url}/chat/completions", data=data)
    assert (spy.requests[0].raw, spy.requests[0].body) == (data, None)


async def test_the_configured_extra_body_is_added(http):
    async with serve(spy := Spy(extra_body={"top_k": 1})) as url:
        await http.post(f"{url}/completions", json={"model": "m"})
    assert spy.requests[0].body == {"top_k": 1, "model": "m"}


@pytest.mark.parametrize(
    ("method", "path"),
    [("POST", "/files"), ("DELETE", "/models/m"), ("GET", "/models/%2E%2E%2Ffiles")],
)
async def test_only_the_api_reaches_the_provider(http, method, path):
    async with serve(spy := Spy()) as url:
        reply = await http.request(method, url + path)
        assert (reply.status, (await reply.json())["error"]["code"]) == (404, "unknown_url")
    assert spy.requests == []


async def test_a_disconnect_reaches_a_provider_that_has_nothing_to_write(http):
    async with serve(spy := Spy("hang")) as url:
        reply = await http.post(f"{url}/chat/completions", json={})
        assert await reply.content.readany() == b"data: {}\n\n"
        assert not spy.left.is_set()
        reply.close()
        await asyncio.wait_for(spy.left.wait(), 10)


async def test_a_reply_that_breaks_off_is_not_passed_on_as_whole(http):
    async with serve(Spy("break")) as url:
        reply = await http.post(f"{url}/chat/completions", json={})
        with pytest.raises(aiohttp.ClientPayloadError):
            await reply.read()


@pytest.mark.parametrize(
    ("error", "status"),
    [
        (TransportError("unreachable", "refused"), 502),
        (TransportError("timeout", "silent"), 504),
        (KeyError("private detail"), 500),
    ],
)
async def test_a_failure_before_the_reply_gets_openais_error(http, error, status):
    async with serve(Failing(error)) as url:
        reply = await http.get(f"{url}/models")
        body = await reply.json()
    assert (reply.status, body["error"]["type"]) == (status, "server_error")
    assert "private" not in body["error"]["message"]


@pytest.mark.parametrize("upstream_key", [None, "upstream-secret"])
async def test_neither_side_sees_the_others_key(http, monkeypatch, upstream_key):
    seen = []

    async def echo(request):
        seen.append(dict(request.headers))
        error = {"message": f"Bad key: {request.headers.get('authorization')}"}
        headers = {"retry-after": "3", "set-cookie": "account=1"}
        return web.json_response({"error": error}, status=429, headers=headers)

    upstream = web.Application()
    upstream.router.add_get("/models", echo)
    monkeypatch.setenv("UPSTREAM_KEY", upstream_key or "")
    async with listen(upstream) as origin:
        config = ProviderConfig(url=origin, api_key_env=upstream_key and "UPSTREAM_KEY")
        async with serve(create_provider(config), api_key="client-secret") as url:
            reply = await http.get(
                f"{url}/models", headers={"authorization": "Bearer client-secret"}
            )
            body = await reply.text()
    assert "client-secret" not in json.dumps(seen)
    assert ("upstream-secret" in json.dumps(seen)) == bool(upstream_key)
    assert "upstream-secret" not in body
    assert (reply.status, reply.headers["retry-after"]) == (429, "3")
    assert "set-cookie" not in reply.headers


BODY = chat().encode()


@pytest.mark.slow
@pytest.mark.parametrize("limits", [(256, 4096), (64, 64)], ids=["soft", "hard"])
async def test_many_clients_are_served_through_to_an_upstream_with_few_files(limits):
    async def ask(http, url):
        async with http.post(f"{url}/chat/completions", data=BODY) as reply:
            await reply.read()
            return reply.status

    with (
        served(scripted()) as upstream,
        subprocess.Popen(
            [*LLMCONFORM, "serve", "--provider", upstream, "--port", "0"],
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_NOFILE, limits),
        ) as process,
    ):
        try:
            url = process.stdout.readline().split()[-1]
            async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as http:
                statuses = await asyncio.gather(*(ask(http, url) for _ in range(300)))
        finally:
            process.terminate()
        assert (statuses, process.stdout.read()) == ([200] * 300, "")


@pytest.mark.parametrize(
    ("encoding", "data", "status"),
    [
        ("gzip", gzip.compress(BODY), 200),
        ("gzip", BODY, 400),
        ("gzip", gzip.compress(BODY)[:-9], 400),
        ("br", BODY, 400),
        ("gzip", gzip.compress(bytes(2**20)) * 70, 413),
    ],
    ids=["good", "false", "short", "unknown", "bomb"],
)
async def test_a_compressed_body_is_read_or_cleanly_refused(encoding, data, status, caplog):
    async with serve(create_provider(scripted())) as url, aiohttp.ClientSession() as http:
        headers = {"content-encoding": encoding}
        reply = await http.post(f"{url}/chat/completions", data=data, headers=headers)
        assert (reply.status, "error" in await reply.json()) == (status, status != 200)
    assert not caplog.records


async def test_what_is_not_http_gets_a_400_and_no_traceback(caplog):
    async with serve(create_provider(scripted())) as url:
        port = int(url.removesuffix("/v1").rpartition(":")[2])
        reader, writer = await asyncio.open_connection("127.0.0.1", port)
        writer.write(b"GET / HTTP/1.1\r\nno colon\r\n\r\n")
        assert b" 400 " in await reader.readline()
        writer.close()
    assert not caplog.records


TEXT = sse({"choices": [{"delta": {"content": "Hello"}}]})
ERRORS = [
    'data: {"error": {"message": "Bad API key: %s."}}\n\n',
    'event: error\r\ndata: {"type": "error", "error": {"message": "invalid x-api-key %s"}}\r\n\r\n',
    'data: {"type": "response.failed", "response": {"error": {"message": "Bearer %s"}}}\n\n',
    "event: error\ndata: The key %s is wrong",
]


async def passed_on(pieces, key, status=200, by_line=True):
    async def reads():
        for piece in pieces:
            yield piece

    masked = server.masked_reads(reads(), frozenset([key]), status, by_line=by_line)
    return [data async for data in masked]


def split(data, size):
    return [data[at : at + size] for at in range(0, len(data), size)]


@pytest.mark.parametrize("key", [KEY, "hunter2", "swordfish", "my-own-words"])
@pytest.mark.parametrize("error", ERRORS)
async def test_a_key_in_an_error_event_is_masked_however_the_reads_fall(error, key):
    body = TEXT + (error % key).encode()
    for size in (1, 2, 7, 50, len(body)):
        got = b"".join(await passed_on(split(body, size), key))
        assert got == TEXT + (error % ("*" * len(key))).encode()


async def test_each_event_is_passed_on_with_the_read_that_ends_it():
    assert await passed_on([TEXT, TEXT + TEXT[:9], TEXT[9:]], KEY) == [TEXT] * 3


@pytest.mark.parametrize("key", ["EMPTY", "token", "acme-research", "internationalization", "1234"])
@pytest.mark.parametrize("by_line", [False, True])
async def test_an_answer_that_says_the_keys_words_is_not_altered(key, by_line):
    text = f"Send Bearer {key}, as the key: {key}"
    call = {"type": "tool_use", "input": {"message": text, "to": [key]}}
    answer = {"content": [{"type": "text", "text": text}, call], "delta": {"content": text}}
    body = sse(answer) if by_line else encode_json(answer)
    assert await passed_on([body], key, by_line=by_line) == [body]


async def test_a_reply_too_long_to_hold_is_masked_at_every_cut(monkeypatch):
    monkeypatch.setattr(server, "HELD_BYTES", 50)
    monkeypatch.setattr(server, "OVERLAP_BYTES", 40)
    body = json.dumps([KEY] * 100).encode()
    pieces = await passed_on(split(body, 7), KEY, by_line=False)
    assert max(map(len, pieces)) < 100
    assert json.loads(b"".join(pieces)) == ["*" * len(KEY)] * 100


async def test_a_streams_headers_and_errors_reach_the_client_without_the_key(monkeypatch):
    body, headers = TEXT + (ERRORS[0] % KEY).encode(), STREAM_HEADERS | {"x-request-id": KEY}
    async with (
        answering(body, headers=headers) as (upstream, _),
        serve(remote("http", upstream, monkeypatch)) as url,
        httpx.AsyncClient() as http,
    ):
        reply = await http.post(f"{url}/chat/completions", json={"stream": True})
    assert reply.content == body.replace(KEY.encode(), b"*" * len(KEY))
    assert reply.headers["x-request-id"] == "*" * len(KEY)


async def test_a_502_does_not_quote_the_key():
    provider = Failing(TransportError("cut", f"the reply is not valid HTTP: {KEY}"))
    provider.secrets = lambda: {KEY}
    async with serve(provider) as url, httpx.AsyncClient() as http:
        reply = await http.get(f"{url}/models")
    assert (reply.status_code, KEY in reply.text, "not valid" in reply.text) == (502, False, True)


@pytest.mark.parametrize("depth", [MAX_DEPTH, MAX_DEPTH + 1, 900, 100_000])
async def test_a_request_that_is_nested_too_deeply_is_told_the_limit(depth):
    async with serve(spy := Spy()) as url, httpx.AsyncClient() as http:
        reply = await http.post(f"{url}/chat/completions", content="[" * depth + "]" * depth)
    refused = depth > MAX_DEPTH
    assert (reply.status_code, len(spy.requests)) == ((400, 0) if refused else (200, 1))
    assert (f"{MAX_DEPTH} levels" in reply.text) == refused
