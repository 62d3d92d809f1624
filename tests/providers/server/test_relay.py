"""What a client of `serve` gets: the answer as it was, and never the provider's key."""

import json

import httpx
import pytest

from llmconform.providers.core.errors import TransportError
from llmconform.providers.core.exchange import STREAM_HEADERS, encode_json
from llmconform.providers.core.jsonvalues import MAX_DEPTH
from llmconform.providers.server import app
from llmconform.providers.server.app import serve
from tests.providers.fakes import KEY, Failing, Spy, answering, remote, sse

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

    masked = app.masked_reads(reads(), frozenset([key]), status, by_line=by_line)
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
    monkeypatch.setattr(app, "HELD_BYTES", 50)
    monkeypatch.setattr(app, "OVERLAP_BYTES", 40)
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
