"""What counts as a credential, and where one is found."""

import base64
import json
import random
import string
import time

import pytest

from llmconform.providers import Exchange, ProviderConfig, Request, create_provider
from llmconform.providers.config.credentials import is_credential, looks_random
from llmconform.providers.core.exchange import Read, dump_exchange, encode_json
from llmconform.providers.redaction import masked, redact
from tests.providers.config.credential_places import PLACES, mcp
from tests.providers.fakes import KEY, answering, chat, sse

VALUES = [KEY, "hunter2", "swordfish", "my-own-words"]
LOGIN = {"password": {"type": "string", "default": "changeme"}, "api_key": {"enum": ["first-key"]}}
SCHEMA = {"type": "object", "properties": LOGIN, "required": ["password", "api_key"]}
ARGUMENTS = {"password": "hunter2", "api_key": KEY, "url": "https://me:pw@x.test/?token=abc"}
CALL = {"id": "1", "function": {"name": "log_in", "arguments": json.dumps(ARGUMENTS)}}
HARMLESS = [
    {"tools": [{"type": "function", "function": {"name": "f", "parameters": SCHEMA}}]},
    {"tools": [{"name": "f", "input_schema": SCHEMA, "input_examples": [ARGUMENTS]}]},
    {"text": {"format": {"type": "json_schema", "schema": SCHEMA}}, "guided_json": SCHEMA},
    {"max_tokens": 5, "prompt_cache_key": KEY, "logit_bias": {"token": 1}, "user": KEY},
    {"eos_token": "<|im_end|>", "stop_tokens": ["</s>"], "metadata": {"author": "Ann Lee"}},
    {"tools": [{"type": "file_search", "filters": {"key": "created_at", "value": "2020"}}]},
    {"messages": [{"role": "user", "content": json.dumps(ARGUMENTS)}]},
    {"messages": [{"role": "assistant", "tool_calls": [CALL]}]},
    {"messages": [{"content": [{"type": "tool_use", "input": ARGUMENTS}, {"signature": KEY}]}]},
    {"input": "https://x.test/?code=python", "previous_response_id": f"resp_{KEY[8:] * 2}"},
]


def stored(request, reply=b"", status=200, secrets=()):
    exchange = redact(Exchange(request, status, reads=[Read(0, reply)]), secrets)
    return json.dumps(dump_exchange(exchange)) + repr(exchange.request.raw)


@pytest.mark.parametrize("key", VALUES)
@pytest.mark.parametrize("place", PLACES)
def test_a_credential_is_masked_in_the_request_and_where_the_reply_repeats_it(place, key):
    body = PLACES[place](key)
    echoes = [encode_json(body), sse({"type": "response.created", "response": body})]
    for status, echo in [(200, echoes[0]), (200, echoes[1]), (422, echoes[0])]:
        assert key not in stored(Request("/responses", body), echo, status)
    assert body == PLACES[place](key)  # the caller may send it again
    assert masked(masked(body, ()), ()) == masked(body, ())


@pytest.mark.parametrize("damage", [lambda text: text.rstrip('"]}'), "{},".format, "x{}".format])
@pytest.mark.parametrize("spell", [json.dumps, repr])
@pytest.mark.parametrize("place", PLACES)
def test_a_credential_is_masked_in_a_body_that_is_not_json(place, spell, damage):
    raw = damage(spell(PLACES[place]("hunter2"))).encode()
    assert "hunter2" not in stored(Request("/responses", raw=raw), raw, 400)


@pytest.mark.parametrize("key", [*VALUES, "a%2Fb%2B12345"])
@pytest.mark.parametrize("name", ["code", "password", "jwt", "api-key", "sig", "auth%5Btoken%5D"])
def test_a_credential_in_the_query_is_masked(name, key):
    path = f"/chat/completions?api-version=1&{name}={key}&beta=true"
    text = stored(Request(path, {}), encode_json({"error": f"No route {path}"}), 404)
    assert key not in text
    assert text.count(f"?api-version=1&{name}={'*' * len(key)}&beta=true") == 2


def test_a_stored_response_is_masked_though_its_request_held_nothing():
    reply = encode_json(mcp(authorization=KEY, headers={"X-Wiki": "hunter2"}))
    text = stored(Request("/responses/resp_1", method="GET"), reply)
    assert (KEY in text, "hunter2" in text, "wiki" in text) == (False, False, True)


@pytest.mark.parametrize("body", HARMLESS)
def test_what_only_sounds_like_a_credential_is_kept(body):
    echo = encode_json(body)
    exchange = redact(Exchange(Request("/responses", body), 200, reads=[Read(0, echo)]), ())
    assert (exchange.request.body, exchange.body) == (body, echo)


@pytest.mark.parametrize("words", ["acme-research", "assistant", "scripted"])
def test_a_headers_words_are_masked_in_the_header_alone(words):
    request = chat(f"Say {words}.", extra_headers={"X-Team": words})
    reply = encode_json({"model": "scripted", "role": "assistant", "content": words})
    exchange = redact(Exchange(request, 200, reads=[Read(0, reply)]), ())
    assert exchange.request.body == request.body | {"extra_headers": {"X-Team": "*" * len(words)}}
    assert exchange.body == reply


async def test_a_header_that_is_no_credential_leaves_the_answer_to_be_judged():
    settings = {"headers": {"X-Team": "acme-research"}, "query": {"tenant": "north-europe"}}
    async with (
        answering({"content": "acme-research, north-europe"}) as (url, _),
        create_provider(ProviderConfig(url=f"{url}/v1", **settings)) as provider,
    ):
        assert b"acme-research, north-europe" in (await provider.send(chat())).body
        assert not provider.has_credentials()


@pytest.mark.parametrize(
    ("name", "value"),
    [("X-Team", "${TEAM}"), ("X-Team", KEY), ("X-Team", "Bearer abc"), ("Helicone-Auth", "abc")],
)
def test_a_header_is_a_credential_by_its_name_its_source_or_its_look(name, value):
    assert is_credential(name, value)


def test_generated_tokens_look_random_and_names_do_not():
    draw = random.Random(0)
    for letters in ("0123456789abcdef", string.ascii_letters + string.digits + "-_"):
        assert all(looks_random("".join(draw.choices(letters, k=32))) for _ in range(200))
    names = "Llama-4-Maverick-17B-128E-Instruct-FP8 gpt-4o-mini-2024-07-18 MyResearchTeamInEurope"
    assert not looks_random(f"{names} runs/20270102-080443 productiondeployment01")


@pytest.mark.parametrize("before", ["", "a", "me:", "Bearer", "user:"])
@pytest.mark.parametrize("encode", [base64.b64encode, base64.urlsafe_b64encode])
def test_a_key_in_base64_is_masked(before, encode):
    encoded = encode(f"{before}{KEY}??>>".encode())
    assert encoded[10:26].decode() not in stored(chat(), b'"%b"' % encoded, secrets=[KEY])


def test_any_text_keeps_its_length_and_any_json_stays_json():
    draw = random.Random(0)
    pieces = [*"\"'\\{}[]:,=&?@/ é", "://", "api_key", "headers", "token", "Bearer ", KEY, "x"]
    for _ in range(1500):
        text = "".join(draw.choices(pieces, k=draw.randrange(25)))
        raw, reply = text.encode(), encode_json({"echo": text, "api_key": text})
        sent = redact(Exchange(Request("/responses", raw=raw)), ()).request
        assert len(sent.raw) == len(raw)
        request = Request("/responses", {"note": text, "api_key": text})
        exchange = redact(Exchange(request, 400, reads=[Read(0, reply)]), ())
        assert len(json.loads(exchange.body)) == 2


@pytest.mark.slow
@pytest.mark.parametrize("piece", ["a", "\\", '"key":[', "?key=", "://", "key: '", '{"'])
def test_a_long_odd_body_is_scanned_quickly(piece):
    began = time.perf_counter()
    stored(Request("/responses", raw=(" " + piece * (200_000 // len(piece))).encode()))
    assert time.perf_counter() - began < 5


HIDING_PLACES = {
    "a list": lambda key: {"fallbacks": [{"model": "other", "api_key": key}]},
    "lists in lists": lambda key: {"a": [[{"b": [{"token": key}]}]]},
    "a list of keys": lambda key: {"api_keys": ["first-dummy-key", key]},
    "under a table": lambda key: {"auth": {"value": key}},
    "any header": lambda key: {"extra_headers": {"X-Team": key}},
    "after Bearer": lambda key: {"routes": [{"authorization": f"Bearer {key}"}]},
}
IN_TEXT = {
    "a URL's password": lambda key: {"api_base": f"http://me:{key}@127.0.0.1/v1"},
    "a URL's query": lambda key: {"api_base": f"http://127.0.0.1/v1?a=1&key={key}"},
    "JSON in a string": lambda key: {"config": json.dumps({"to": [{"api_key": key}]})},
}


@pytest.mark.parametrize("place", HIDING_PLACES | IN_TEXT)
async def test_a_key_anywhere_in_the_extra_body_is_sent_and_never_stored(place):
    extra = (HIDING_PLACES | IN_TEXT)[place](KEY)
    async with (
        answering({"error": f"Bad key {KEY}"}, 400) as (url, seen),
        create_provider(ProviderConfig(url=f"{url}/v1", extra_body=extra)) as provider,
    ):
        exchange = await provider.send(chat())
    assert KEY.encode() in seen[0].body
    assert KEY not in json.dumps([dump_exchange(exchange), masked(extra, provider.secrets())])


@pytest.mark.parametrize("place", HIDING_PLACES)
def test_a_short_key_is_masked_where_it_is_set_and_not_in_prompts(place):
    extra = HIDING_PLACES[place]("sk-1234") | {"note": "kept", "stop_tokens": ["</s>"]}
    secrets = create_provider(ProviderConfig(url="http://127.0.0.1", extra_body=extra)).secrets()
    shown = masked(extra, secrets)
    assert "sk-1234" not in json.dumps(shown)
    assert (shown["note"], shown["stop_tokens"]) == ("kept", ["</s>"])
    assert masked({"content": "sk-1234"}, secrets) == {"content": "sk-1234"}
