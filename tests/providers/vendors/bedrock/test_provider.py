import asyncio
import base64
from dataclasses import replace

import aiohttp
import pytest
from aiohttp import web

from llmconform.harness.reply import Reply
from llmconform.providers import ApiError, Exchange, Request, SetupError, create_provider, preset
from llmconform.providers.core.exchange import FailureKind, Read
from llmconform.providers.http.aws_frames import FrameParser
from tests.providers.fakes import AWS_ENVIRONMENT, KEY, answering, chat
from tests.providers.vendors.bedrock.fake import COHERE, MODEL, OPENING, TITAN, bedrock, delta

pytestmark = pytest.mark.slow  # boto3 loads its service model for each client


@pytest.fixture(autouse=True)
def aws(monkeypatch):
    for name, value in AWS_ENVIRONMENT.items():
        monkeypatch.setenv(name, value)


@pytest.fixture
async def server():
    async with answering(handle=bedrock()) as (url, seen):
        yield url, seen


def provider_at(url, **options):
    return create_provider(preset("bedrock", url=url, options=options))


async def ask(url, request=None, **options):
    async with provider_at(url, **options) as provider:
        return Reply(await provider.send(request or chat(model=MODEL)))


def prepared(name="bedrock", **options):
    """Signs a request and sends nothing."""
    config = preset(name)
    return create_provider(replace(config, options=config.options | options)).prepare(
        chat(model=MODEL)
    )


async def test_the_native_request_and_events_are_kept_as_evidence(server):
    url, seen = server
    image = {"type": "image_url", "image_url": {"url": "data:image/png;base64,iVBORw0KGgoAAAAN"}}
    messages = [{"role": "user", "content": [image, {"type": "text", "text": 'Repeat "héllo".'}]}]
    reply = await ask(url, chat(messages, model=MODEL, stream=True, temperature=0))
    native = reply.exchange.native
    assert reply.text == "héllo", reply.error
    assert (native.request.path, native.request.body) == (seen[0].path, seen[0].json)
    assert [frame.name for frame in FrameParser().feed(native.body)][-2:] == [
        "messageStop",
        "metadata",
    ]


async def test_a_prepared_request_works_in_any_client_and_translates_afterwards(server):
    provider, request = provider_at(server[0]), chat('Repeat "hello".', model=MODEL, stream=True)
    ready = provider.prepare(request)
    url = aiohttp.client.URL(ready.url, encoded=True)
    async with aiohttp.request(ready.method, url, headers=ready.headers, data=ready.body) as sent:
        native = Exchange(request, sent.status, reads=[Read(0.25, await sent.read())])
    reply = Reply(provider.translate(request, native))
    assert (reply.text, set(reply.output_times)) == ("hello", {0.25})


async def test_a_stored_response_belongs_to_one_provider(server):
    async with provider_at(server[0]) as owner, provider_at(server[0]) as other:
        body = {"model": MODEL, "input": "Hello."}
        first = Reply(await owner.send(Request("/responses", body)))
        again = Request("/responses", body | {"previous_response_id": first.id})
        assert [(await one.send(again)).status for one in (owner, other)] == [200, 400]


async def test_a_wrong_secret_key_is_a_401(server, monkeypatch):
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "wrong")
    assert (await ask(server[0])).status == 401


async def test_a_bearer_token_comes_before_keys(server, monkeypatch):
    monkeypatch.setenv("AWS_BEARER_TOKEN_BEDROCK", f"{KEY}\n")
    assert (await ask(server[0])).served
    assert server[1][0].headers["authorization"] == f"Bearer {KEY}"


def test_a_bearer_token_needs_https_beyond_this_machine(monkeypatch):
    monkeypatch.setenv("AWS_BEARER_TOKEN_BEDROCK", KEY)
    with pytest.raises(SetupError, match="HTTPS"):
        prepared("bedrock:http://bedrock.test")


async def test_a_calls_own_key_replaces_every_aws_credential(server, monkeypatch):
    monkeypatch.setenv("AWS_SESSION_TOKEN", "session-token-0123")
    async with provider_at(server[0]) as provider:
        await provider.send(chat(model=MODEL))
        await provider.send(replace(chat(model=MODEL), api_key=KEY))
    assert [r.headers.get("x-amz-security-token") for r in server[1]] == [
        "session-token-0123",
        None,
    ]


def test_region_and_endpoint_follow_aws(monkeypatch):
    assert prepared().url.startswith("https://bedrock-runtime.us-east-1.amazonaws.com/model/")
    assert "/eu-west-3/bedrock/" in prepared("bedrock:eu-west-3").headers["authorization"]
    monkeypatch.setenv("AWS_ENDPOINT_URL", "http://127.0.0.1:9")
    assert prepared().url.startswith("http://127.0.0.1:9/model/")


def test_a_profile_gives_the_keys_and_the_region(monkeypatch, tmp_path):
    config = tmp_path / "config"
    config.write_text(
        "[profile work]\nregion=ap-south-1\naws_access_key_id=AKIAWORK\naws_secret_access_key=s"
    )
    monkeypatch.setenv("AWS_CONFIG_FILE", str(config))
    monkeypatch.delenv("AWS_REGION")
    authorization = prepared(profile="work").headers["authorization"]
    assert "Credential=AKIAWORK/" in authorization
    assert "/ap-south-1/" in authorization


@pytest.mark.parametrize(
    ("unset", "options", "message"),
    [
        ("AWS_REGION", {}, "needs a region"),
        ("AWS_ACCESS_KEY_ID", {}, "No AWS credentials"),
        ("AWS_SECRET_ACCESS_KEY", {}, "AWS_SECRET_ACCESS_KEY"),
        ("NOTHING", {"profile": "nobody"}, "nobody"),
        ("NOTHING", {"regoin": "us-east-1"}, "Did you mean 'region'"),
        ("NOTHING", {"max_attempts": "many"}, "must be a number"),
        ("NOTHING", {"retry_mode": "eager"}, "eager"),
    ],
)
def test_a_wrong_setup_is_explained(monkeypatch, unset, options, message):
    monkeypatch.delenv(unset, raising=False)
    with pytest.raises(SetupError, match=message):
        prepared(**options)


@pytest.mark.parametrize("mode", ["standard", "legacy"])
async def test_retries_happen_once_aws_settings_ask_for_them(mode, monkeypatch):
    monkeypatch.setenv("AWS_RETRY_MODE", mode)
    monkeypatch.setenv("AWS_MAX_ATTEMPTS", "2")
    sleep = asyncio.sleep
    monkeypatch.setattr(asyncio, "sleep", lambda _seconds: sleep(0))
    async with answering({"message": "Busy."}, 503) as (url, seen):
        assert ((await ask(url)).status, len(seen)) == (503, 2)
    async with answering({"message": "No."}, 400) as (url, seen):
        assert ((await ask(url)).status, len(seen)) == (400, 1)


async def test_silence_ends_a_stream_at_the_read_timeout():
    async def stall(incoming):
        outgoing = web.StreamResponse()
        await outgoing.prepare(incoming)
        await outgoing.write(OPENING + delta(0, text="A"))
        await asyncio.Event().wait()

    async with answering(handle=stall) as (url, _):
        failure = (await ask(url, chat(stream=True), read_timeout="0.2")).exchange.failure
    assert (failure.kind, failure.message) == (FailureKind.TIMEOUT, "silence for 0.2 s")


@pytest.mark.parametrize(("model", "calls"), [(TITAN, 2), (COHERE, 1)])
async def test_embeddings_come_back_in_order_with_usage(server, model, calls):
    async with provider_at(server[0]) as provider:

        async def embed(texts, **params):
            return Reply(
                await provider.send(
                    Request("/embeddings", {"model": model, "input": texts, **params})
                )
            )

        both = await embed(["red fox", "tax law"])
        assert len(server[1]) == calls
        second = await embed("tax law", encoding_format="base64")
    assert base64.b64decode(second.json["data"][0]["embedding"])
    assert second.vectors[0] == pytest.approx(both.vectors[1])
    assert both.vectors[0] != both.vectors[1]
    assert both.usage.prompt_tokens > second.usage.prompt_tokens > 0


@pytest.mark.parametrize(
    ("request_", "status"),
    [
        (Request("/models", method="GET"), 404),
        (Request("/completions", {"model": MODEL, "prompt": "A"}), 404),
        (Request("/chat/completions", raw=b"{"), 400),
        (chat([{"role": "wizard", "content": "Hi"}]), 400),
        (Request("/messages", chat(model=MODEL, max_tokens=8, inference_geo="us").body), 400),
        (Request("/embeddings", {"model": TITAN, "input": [1, 2]}), 400),
        (Request("/embeddings", {"model": "other", "input": "A"}), 404),
    ],
)
def test_what_cannot_be_sent_is_refused(request_, status):
    with pytest.raises(ApiError) as refusal:
        provider_at("http://127.0.0.1:9").prepare(request_)
    assert refusal.value.status == status
