import json

import pytest

from llmconform.providers import ProviderConfig, create_provider
from llmconform.providers.core.exchange import dump_exchange
from llmconform.providers.redaction import masked
from tests.providers.fakes import KEY, answering, chat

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
