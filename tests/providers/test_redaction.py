import json
import os
from dataclasses import replace
from urllib.parse import quote

import pytest
from aiohttp import web
from hypothesis import given
from hypothesis import strategies as st

from llmconform.harness.reply import Reply
from llmconform.providers import Exchange, ProviderConfig, create_provider, preset
from llmconform.providers.core.exchange import Failure, FailureKind, Read, dump_exchange
from llmconform.providers.http.aws_frames import FrameParser
from llmconform.providers.redaction import redact
from tests.providers.fakes import (
    AWS_ENVIRONMENT,
    KEY,
    answering,
    application,
    chat,
    openai_like,
    remote,
    sse,
)
from tests.providers.vendors.bedrock.fake import CONTENT_TYPE, OPENING, delta, ending
from tests.support.commands import llmconform
from tests.support.loopback import served_app

ODD_KEY = 'ab/cd+ef=gh&ij"kl\\mn'


def redacted(*pieces, secret=KEY, stream=False, **fields):
    reads = [Read(at, piece) for at, piece in enumerate(pieces)]
    return redact(Exchange(chat(stream=stream), reads=reads, **{"status": 200, **fields}), {secret})


def stored(exchange):
    return json.dumps(dump_exchange(exchange)) + repr(exchange)


def text_event(text):
    return {"choices": [{"index": 0, "delta": {"content": text}}]}


async def echo(incoming):
    everything = f"{incoming.path_qs} {' '.join(incoming.headers.values())} {await incoming.text()}"
    headers = {"x-echo": everything, "set-cookie": "session=abc123"}
    return web.json_response({"message": everything}, status=400, headers=headers)


@given(st.integers(1, 40))
def test_a_key_split_across_reads_is_masked_and_the_reads_keep_their_shape(size):
    body = f'{{"a": "{KEY}"}}'.encode()
    pieces = [body[at : at + size] for at in range(0, len(body), size)]
    exchange = redacted(*pieces)
    assert json.loads(exchange.body) == {"a": "*" * len(KEY)}
    assert [(at, len(data)) for at, data in exchange.reads] == list(enumerate(map(len, pieces)))


@pytest.mark.parametrize(
    "spell",
    [
        json.dumps,
        lambda key: (
            json.dumps(key).replace("/", "\\/").replace("+", "\\u002B").replace("&", "\\u0026")
        ),
        lambda key: '"' + "".join(f"\\u{ord(c):04x}" for c in key) + '"',
        lambda key: json.dumps(json.dumps(key)[1:-1].replace("/", "\\/")),
        lambda key: json.dumps(quote(key, safe="")),
        lambda key: json.dumps(key.replace("&", "&amp;").replace('"', "&quot;")),
    ],
    ids=["JSON", "optional escapes", "all escaped", "JSON in JSON", "URL", "HTML"],
)
def test_an_escaped_key_is_masked_and_the_json_stays_valid(spell):
    assert set(json.loads(redacted(spell(ODD_KEY).encode(), secret=ODD_KEY).body)) == {"*"}


@given(st.integers(1, 12))
def test_a_key_spelled_out_across_deltas_is_masked(size):
    text = f"It is {KEY}, I think."
    events = [text_event(text[at : at + size]) for at in range(0, len(text), size)]
    reply = Reply(redacted(sse(*events, "[DONE]"), stream=True))
    assert reply.text == f"It is {'*' * len(KEY)}, I think."


def test_a_key_that_was_cut_off_is_masked():
    assert redacted(f'"{KEY[:-2]}..."'.encode()).body == b'"%b..."' % (b"*" * (len(KEY) - 2))


def test_a_failure_message_is_masked():
    exchange = redacted(failure=Failure(FailureKind.CUT, f"bad status line b'{KEY}'"))
    assert KEY not in exchange.failure.message


@pytest.mark.parametrize(
    "key", ["x", "1", "EMPTY", "null", "content", "assistant", "completion", "12345678"]
)
def test_a_dummy_key_leaves_replies_alone(key):
    body = b'{"object": "chat.completion", "role": "assistant", "content": "x 1 EMPTY", '
    body += b'"token": "x", "key": null, "v": 0.12345678}'
    assert redacted(body, secret=key).body == body


def test_a_short_key_is_masked_where_it_is_quoted_as_one():
    error = redacted(
        b'{"error": "Incorrect API key provided: hunter2."}', secret="hunter2", status=401
    )
    assert error.body == b'{"error": "Incorrect API key provided: *******."}'
    assert redacted(b"Bearer hunter2", secret="hunter2").body == b"Bearer *******"


@pytest.mark.parametrize("kind", ["http", "openai", "groq", "centml", "bedrock"])
async def test_nothing_secret_survives_a_server_that_echoes_everything(kind, monkeypatch):
    monkeypatch.setenv("TENANT", "tenant-7f3a9c")
    changes = {
        "headers": {
            "x-api-key": "header-91b2c4d7",
            "X-Odd": "v=${TENANT}",
            "x-title": "my-own-title",
        },
        "query": {"sig": "query/55e1a8f0"},
        "extra_body": {"vendor": {"api_key": "body-0c6d3e2b"}},
    }
    async with (
        answering(handle=echo) as (url, seen),
        remote(kind, url, monkeypatch, **changes) as provider,
    ):
        text = stored(await provider.send(chat()))
        text += stored(await provider.send(replace(chat(), api_key="own-key-a81f44\n")))
        text += repr(provider.config) + repr(provider.prepare(chat()))
    assert (seen[0].headers["x-odd"], "my-own-title" in text) == ("v=tenant-7f3a9c", True)
    for secret in (KEY, "7f3a9c", "91b2c4d7", "55e1a8f0", "0c6d3e2b", "a81f44", "abc123"):
        assert secret not in text


async def test_a_login_in_the_url_is_sent_and_never_stored():
    async with answering(handle=echo) as (url, seen):
        config = ProviderConfig(url=url.replace("//", "//me:p%40ss-word-77@") + "/v1")
        async with create_provider(config) as provider:
            text = stored(await provider.send(chat("p@ss-word-77"))) + repr(provider.config)
    token = seen[0].headers["authorization"].removeprefix("Basic ")
    assert token == "bWU6cEBzcy13b3JkLTc3"
    assert token not in text
    assert "ss-word-77" not in text


async def test_aws_credentials_are_masked(monkeypatch):
    credentials = AWS_ENVIRONMENT | {"AWS_SESSION_TOKEN": "FwoG/session+token=="}
    for name, value in credentials.items():
        monkeypatch.setenv(name, value)
    async with (
        answering(handle=echo) as (url, _),
        create_provider(preset("bedrock", url=url)) as provider,
    ):
        text = stored(await provider.send(chat()))
    assert "AWS4-HMAC-SHA256" in text
    assert [name for name, value in credentials.items() if value in text] == ["AWS_REGION"]


async def test_masked_event_frames_can_still_be_read(monkeypatch):
    frames = OPENING + delta(0, text=KEY[:9]) + delta(0, text=KEY[9:]) + ending()
    server = answering(frames, headers={"content-type": CONTENT_TYPE})
    async with server as (url, _), remote("bedrock", url, monkeypatch) as provider:
        exchange = await provider.send(chat(stream=True))
    texts = [
        f.payload["delta"]["text"]
        for f in FrameParser().feed(exchange.native.body)
        if "delta" in f.payload
    ]
    assert "".join(texts) == Reply(exchange).text == "*" * len(KEY)


def test_a_routing_header_that_names_the_model_is_no_secret():
    config = ProviderConfig(
        url="http://127.0.0.1:9/v1", model="org/llama-3.3-70b", headers={"x-route": "llama-3.3-70b"}
    )
    assert not any(create_provider(config).secrets())


@pytest.mark.slow
@pytest.mark.parametrize("provider", ["{}/v1?token=query-55e1a8f0", "openai:{}"])
def test_no_run_folder_report_log_or_curl_line_holds_a_secret(provider, tmp_path):
    serve = openai_like("/v1")

    async def leaky(incoming):
        return await (echo if b'"stream":true' in await incoming.read() else serve)(incoming)

    with served_app(application(leaky, [])) as url:
        result = llmconform(
            *["check", "--quick", "--provider", provider.format(url), "--api-key-env", "MY_KEY"],
            *["--header", "X-Api-Key: header-91b2c4d7", "--out", "run"],
            *["--junit", "junit.xml", "--markdown", "summary.md"],
            cwd=tmp_path,
            env=os.environ | {"MY_KEY": f"{KEY}\n", "OPENAI_LOG": "debug"},
        )
    written = [file.read_text() for file in tmp_path.rglob("*") if file.is_file()]
    everything = "".join([result.stdout, result.stderr, *written])
    assert result.returncode == 1
    assert "curl" in everything
    assert "Bearer ****" in everything
    assert [secret for secret in (KEY, "91b2c4d7", "55e1a8f0") if secret in everything] == []
