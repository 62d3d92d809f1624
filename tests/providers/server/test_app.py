import asyncio
import json

import aiohttp
import openai
import pytest
from aiohttp import web

from llmconform.providers import ProviderConfig, SetupError, create_provider
from llmconform.providers.config.urls import is_loopback
from llmconform.providers.core.errors import TransportError
from llmconform.providers.server import app as server_module
from llmconform.providers.server.app import serve
from llmconform.providers.server.listener import listen
from tests.providers.fakes import Failing, Spy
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
    monkeypatch.setattr(server_module, "listen", lambda *_: pytest.fail("it tried to listen"))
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
