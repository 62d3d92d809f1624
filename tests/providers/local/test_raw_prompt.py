import pytest
from aiohttp import web

from llmconform.harness.reply import Reply
from llmconform.providers import ProviderConfig, Request, create_provider
from tests.providers.local.driving import ask, function, local
from tests.support.loopback import served, served_app

TIME = function("get_time", strict=False, zone={"type": "string"})
CALL = '{"name": "get_time", "parameters": {"zone": "a"}}'


def raw(url, folder, **options):
    options = {"raw_prompt": folder, **options}
    return create_provider(ProviderConfig(url=url, model=folder, options=options))


@pytest.fixture
def url(folder, scripted_runner):
    with served(local(folder)) as url:
        yield url


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("prompt_as", ["tokens", "text"])
async def test_it_gives_what_the_chat_endpoint_gives(
    url, folder, scripted_runner, stream, prompt_as
):
    scripted_runner.script = f"Wait. {CALL}; {CALL}"
    body = {"tools": [TIME], "temperature": 0, "stream": stream, "stop": "zone"}
    async with create_provider(ProviderConfig(url=url, model=folder)) as direct:
        await ask(direct, **body)
    prompt, scripted_runner.prompt = scripted_runner.prompt, []
    async with raw(url, folder, prompt_as=prompt_as) as provider:
        reply = await ask(provider, **body)
    assert scripted_runner.prompt == prompt
    assert (reply.text, reply.finish_reason) == ("Wait.", "tool_calls")
    assert [call.parsed for call in reply.calls] == [{"zone": "a"}] * 2
    assert reply.exchange.native.request.path == "/completions"


async def test_the_prompt_begins_a_forced_call(url, folder, scripted_runner, tokenizer):
    scripted_runner.script = ' {"zone": "a"}}'
    async with raw(url, folder) as provider:
        reply = await ask(provider, tools=[TIME], tool_choice="required", temperature=0)
    assert tokenizer.decode(scripted_runner.prompt).endswith('{"name": "get_time", "parameters":')
    assert (reply.calls[0].name, reply.calls[0].parsed) == ("get_time", {"zone": "a"})


@pytest.mark.parametrize(
    ("body", "status"),
    [
        ({"tools": [function("f")]}, 400),
        ({"response_format": {"type": "json_object"}}, 400),
        ({"logprobs": True}, 400),
        ({"model": "other"}, 404),
    ],
)
async def test_nothing_is_dropped_silently(url, folder, body, status):
    async with raw(url, folder) as provider:
        assert (await ask(provider, **body)).status == status


@pytest.mark.parametrize(
    "text",
    ["<html>", '{"choices": [{"text": "a"}]}', '{"error": {}}', "[" * 100_000],
    ids=lambda text: text[:32],
)
async def test_a_broken_completion_is_not_served(folder, text):
    async def answer(request):
        return web.Response(text=text)

    app = web.Application()
    app.router.add_post("/v1/completions", answer)
    body = {"model": folder, "messages": [{"role": "user", "content": "Hi"}]}
    with served_app(app) as url:
        async with raw(url + "/v1", folder) as provider:
            assert Reply(await provider.send(Request("/chat/completions", body))).status == 502
