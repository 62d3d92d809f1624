import pytest
from aiohttp import web

from llmconform.providers import ProviderConfig, SetupError, create_provider
from tests.providers.fakes import KEY, answering, chat, openai_like


def at(url, **settings):
    return create_provider(ProviderConfig(url=url, **settings))


@pytest.fixture(autouse=True)
def key(monkeypatch):
    monkeypatch.setenv("MY_KEY", KEY)


@pytest.mark.parametrize("prefix", ["/v1", "", "/api/v1", "/api"])
async def test_the_api_is_found_under_v1_or_at_the_address_itself(prefix):
    async with answering(handle=openai_like(prefix)) as (url, _):
        async with at(url + prefix.removesuffix("/v1"), api_key_env="MY_KEY") as provider:
            assert (await provider.send(chat())).status == 200
        assert provider.config.url == url + prefix


async def test_v1_wins_when_both_answer():
    async with answering({"data": []}) as (url, _), at(url) as provider:
        assert provider.config.url == f"{url}/v1"


@pytest.mark.parametrize("otherwise", [web.HTTPNotFound, web.HTTPForbidden, web.HTTPOk])
async def test_chat_alone_at_the_root_is_found(otherwise):
    async def handle(incoming):
        if incoming.path == "/chat/completions":
            return web.json_response({"error": {}}, status=400)
        raise otherwise(text="<html>", content_type="text/html")

    async with answering(handle=handle) as (url, _), at(url) as provider:
        assert provider.config.url == url


async def test_a_url_with_a_version_is_taken_at_its_word():
    async with answering() as (url, seen), at(f"{url}/v1beta/openai") as provider:
        assert (provider.config.url, seen) == (f"{url}/v1beta/openai", [])


def test_the_query_follows_the_path():
    prepared = at("https://a.test/v1/chat/completions?api-version=2025-01-01").prepare(chat())
    assert prepared.url == "https://a.test/v1/chat/completions?api-version=2025-01-01"


@pytest.mark.parametrize("pasted", ["{}\n", " {}\r\n", '"{}"', "Bearer {}", "\ufeff{}"])
def test_a_key_is_sent_without_what_was_pasted_around_it(pasted, monkeypatch):
    monkeypatch.setenv("MY_KEY", pasted.format(KEY))
    provider = at("https://a.test/v1", api_key_env="MY_KEY")
    assert provider.prepare(chat()).headers["authorization"] == f"Bearer {KEY}"
    assert KEY in provider.secrets()


@pytest.mark.parametrize(
    ("value", "message"), [(" ", "not set"), ("sk-12\n34", "line break"), ("sk-12…34", "not ASCII")]
)
async def test_an_unusable_key_stops_the_start_and_is_not_shown(value, message, monkeypatch):
    monkeypatch.setenv("MY_KEY", value)
    with pytest.raises(SetupError, match=f"MY_KEY.*{message}") as error:
        await at("http://127.0.0.1:9/v1", api_key_env="MY_KEY").start()
    assert "sk-12" not in str(error.value)


async def test_a_header_whose_variable_is_unset_stops_the_start():
    with pytest.raises(SetupError, match="NO_SUCH_TOKEN"):
        await at("http://127.0.0.1:9/v1", headers={"x-token": "${NO_SUCH_TOKEN}"}).start()
