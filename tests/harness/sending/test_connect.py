import socket
from itertools import pairwise

import pytest

from llmconform.harness.config.targets import Target
from llmconform.harness.sending.capabilities import Capabilities
from llmconform.harness.sending.connect import connect
from llmconform.harness.sending.retry import retry_after
from llmconform.providers import ApiError, ProviderConfig, Response, SetupError, create_provider
from tests.support.loopback import scripted, served
from tests.support.stubs import Intercepted, in_turn, rate_limited


async def connected(url, wait=0, **settings):
    async with connect(Target("it", ProviderConfig(url=url, **settings)), wait=wait) as connection:
        return connection


def listing(*models):
    return Response.json({"object": "list", "data": [{"id": model} for model in models]})


async def test_the_only_model_needs_no_naming():
    with served(Intercepted(in_turn(listing("scripted")))) as url:
        connection = await connected(url)
    assert (connection.describe().model, connection.capabilities) == ("scripted", Capabilities())


async def test_an_embedding_model_beside_it_is_taken_for_embeddings():
    with served(Intercepted(in_turn(listing("nomic-embed-text", "scripted")))) as url:
        target = (await connected(url)).describe()
    assert (target.model, target.embedding_model) == ("scripted", "nomic-embed-text")


async def test_several_models_are_offered_to_choose_from():
    server = served(Intercepted(in_turn(listing("a", "b"))))
    with server as url, pytest.raises(SetupError, match=r"2 models \(a, b\).*--model"):
        await connected(url)


async def test_a_reasoning_models_refusals_become_habits():
    with served(scripted("reasoning-model")) as url:
        connection = await connected(url, model="scripted")
    assert connection.capabilities == Capabilities(
        "max_completion_tokens", False, reasons=True, room=4096
    )


async def test_a_wrong_key_names_its_variable(monkeypatch):
    monkeypatch.setenv("DUMMY_KEY", "the-wrong-dummy-key")
    server = served(scripted(), api_key="the-right-dummy-key")
    with server as url, pytest.raises(SetupError, match=r"401.*Check DUMMY_KEY"):
        await connected(url, model="scripted", api_key_env="DUMMY_KEY")


async def test_an_unknown_model_is_the_users_to_mend():
    with served(scripted()) as url, pytest.raises(SetupError, match="no chat with 'typo'"):
        await connected(url, model="typo")


async def test_a_refused_connection_is_the_users_to_mend():
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        with pytest.raises(SetupError, match="Cannot reach it"):
            await connected(f"http://127.0.0.1:{unused.getsockname()[1]}/v1")


async def test_a_server_error_is_left_for_the_cases_to_judge():
    with served(Intercepted(in_turn(*[ApiError("Broken.", status=500)] * 2))) as url:
        connection = await connected(url, model="scripted")
    assert [exchange.status for exchange in connection.probes] == [500, 500]


async def test_waiting_outlasts_a_server_that_is_loading():
    loading = [ApiError("Loading model.", status=503) for _ in range(2)]
    with served(Intercepted(in_turn(*loading))) as url:
        connection = await connected(url, wait=30, model="scripted")
    assert {exchange.status for exchange in connection.probes} == {200}


async def test_a_server_that_never_comes_up_is_not_judged():
    server = served(Intercepted(lambda _: Response.json({}, 503)))
    with server as url, pytest.raises(SetupError, match=r"did not come up within 0\.1 s"):
        await connected(url, wait=0.1, model="scripted")


@pytest.mark.parametrize(
    ("headers", "seconds"),
    [
        ({"retry-after": "2"}, 2),
        ({"retry-after": "2", "retry-after-ms": "1500"}, 1.5),
        ({"retry-after": "Wed, 21 Oct 2015 07:28:00 GMT"}, 0),
        ({"retry-after": "-3"}, 0),
        ({"retry-after": "soon"}, None),
        ({}, None),
    ],
)
def test_retry_after(headers, seconds):
    assert retry_after(headers) == seconds


async def test_waiting_goes_on_until_chat_is_served_too():
    with served(scripted("model-still-loading")) as url:
        connection = await connected(url, wait=30)
    assert {exchange.status for exchange in connection.probes} == {200}


async def test_a_model_that_stays_unready_is_not_judged(monkeypatch):
    monkeypatch.setattr("llmconform.harness.sending.connect.LOADING_SECONDS", 0)
    server = served(Intercepted(lambda r: r.method == "POST" and Response.json({}, 503)))
    with server as url, pytest.raises(SetupError, match=r"not ready \(HTTP 503.*--wait"):
        await connected(url)


@pytest.mark.parametrize("status", [400, 404])
async def test_an_alias_of_a_retired_model_is_explained(status):
    def retired(request):
        if request.method == "GET":
            return listing("llama-4-scout", "whisper")
        raise ApiError("The model has been decommissioned.", status=status)

    wanted = "The alias llama stands for it.*retired.*--model: llama-4-scout, whisper"
    with served(Intercepted(retired)) as url, pytest.raises(SetupError, match=wanted):
        await connected(url, model="llama", aliases={"llama": "llama-3.3-70b-versatile"})


async def test_nothing_is_learnt_from_a_rate_limit():
    server = served(Intercepted(in_turn(None, rate_limited("86400"))))
    with server as url, pytest.raises(SetupError, match="takes no requests now"):
        await connected(url, model="scripted")


async def test_first_contact_keeps_to_the_rate_that_was_set():
    with served(scripted()) as url:
        connection = await connected(url, model="scripted", requests_per_minute=3000)
    starts = [exchange.started for exchange in connection.probes]
    assert min(later - earlier for earlier, later in pairwise(starts)) > 0.015


async def test_one_mishap_does_not_keep_the_habits_from_being_learnt_and_told():
    provider = Intercepted(in_turn(ApiError("Broken.", status=500)))
    provider.inner = create_provider(scripted("tools-need-reasoning-off"))
    with served(provider) as url:
        connection = await connected(url, model="scripted")
    assert connection.describe().asked == [
        "with max_completion_tokens",
        "without a temperature",
        "with 4,096 more tokens to think in",
        "with reasoning_effort none beside tools",
    ]
