"""The adapters for OpenAI, Groq and CentML, against the mistakes that such adapters have made."""

import json
from dataclasses import replace

import pytest

from llmconform.harness.reply import Reply
from llmconform.providers import Request, create_provider, preset
from llmconform.providers.core.exchange import FailureKind
from tests.providers.fakes import (
    KEY,
    answering,
    chat,
    openai_like,
    refuse_as_centml,
    remote,
    sse,
)
from tests.support.bad_servers import then_close
from tests.support.raw_server import STREAM_HEAD, chunk, raw_server

CALL = {"id": "a", "type": "function", "function": {"name": "f", "arguments": "{}"}}
USAGE = {"prompt_tokens": 3, "completion_tokens": 2, "total_tokens": 5}
SCHEMA = {"type": "object", "properties": {"ok": {"const": True}}, "required": ["ok"]}
FORMAT = {"type": "json_schema", "json_schema": {"name": "answer", "schema": SCHEMA}}


@pytest.fixture
def send(monkeypatch):
    async def send(kind, request, **server):
        async with answering(**server) as (url, seen), remote(kind, url, monkeypatch) as provider:
            return Reply(await provider.send(request)), seen

    return send


def completion(**params):
    return Request("/completions", {"model": "scripted", "prompt": "JSON:", **params})


def answer(finish_reason="stop", **message):
    choice = {
        "index": 0,
        "message": {"role": "assistant", **message},
        "finish_reason": finish_reason,
    }
    return {"id": "x", "object": "chat.completion", "choices": [choice], "usage": USAGE}


@pytest.mark.parametrize(
    ("kind", "prefix"), [("openai", "/v1"), ("groq", "/openai/v1"), ("centml", "/openai/v1")]
)
async def test_every_parameter_and_role_is_sent_as_given(send, kind, prefix):
    request = chat(
        [
            {"role": "assistant", "tool_calls": [CALL]},
            {"role": "tool", "tool_call_id": "a", "content": "é"},
        ],
        tools=[{"type": "function", "function": {"name": "f"}}],
        stream=True,
        stream_options={"include_usage": True},
        temperature=0,
        not_in_any_sdk=1,
    )
    _, [seen] = await send(kind, request)
    assert (seen.path, seen.body) == (f"{prefix}/chat/completions", request.encode())
    assert seen.headers["content-type"] == "application/json"


REPLIES = {
    "length": json.dumps(answer("length", content="A")).encode(),
    "calls and null content": json.dumps(
        answer("tool_calls", content=None, tool_calls=[CALL])
    ).encode(),
    "content as tokens": json.dumps(answer(content=["A", "B"])).encode(),
    "empty choices, usage under x_groq": sse({"choices": [], "x_groq": {"usage": USAGE}}, "[DONE]"),
    "no end and an empty reason": sse({"choices": [{"delta": {}, "finish_reason": ""}]}),
    "an error event": b'event: error\ndata: {"error": {"code": "tool_use_failed"}}\n\n',
    "not JSON": b"\xff<html>",
}


@pytest.mark.parametrize("kind", ["openai", "groq", "centml"])
@pytest.mark.parametrize("name", REPLIES)
async def test_a_reply_arrives_byte_for_byte(send, kind, name):
    reply, _ = await send(kind, chat(stream=REPLIES[name].endswith(b"\n")), body=REPLIES[name])
    assert (reply.exchange.body, reply.exchange.failure) == (REPLIES[name], None)


async def test_a_groq_stream_cut_short_keeps_its_text(monkeypatch):
    event = sse({"choices": [{"index": 0, "delta": {"content": "A"}}]})

    with raw_server(then_close(STREAM_HEAD + chunk(event))) as server:
        async with remote("groq", server.origin, monkeypatch) as provider:
            reply = Reply(await provider.send(chat(stream=True)))
    assert (reply.text, reply.exchange.failure.kind) == ("A", FailureKind.CUT)


AMBIENT = {
    "OPENAI_API_KEY": "ambient-openai-key",
    "OPENAI_ADMIN_KEY": "ambient-admin-key",
    "OPENAI_ORG_ID": "ambient-org",
    "OPENAI_PROJECT_ID": "ambient-project",
    "OPENAI_CUSTOM_HEADERS": "Authorization: Bearer ambient-1\nX-Extra: ambient-2",
    "GROQ_API_KEY": "ambient-groq-key",
    "GROQ_CUSTOM_HEADERS": "Authorization: Bearer ambient-3\nX-Extra: ambient-4",
}


@pytest.mark.parametrize("kind", ["http", "openai", "groq", "centml"])
@pytest.mark.parametrize("variable", ["TEST_KEY", None])
async def test_only_the_named_key_is_sent(kind, variable, monkeypatch):
    for name, value in AMBIENT.items():
        monkeypatch.setenv(name, value)
    async with (
        answering() as (url, seen),
        remote(kind, url, monkeypatch, api_key_env=variable) as provider,
    ):
        await provider.send(chat())
    assert "ambient" not in repr(seen[0].headers)
    assert seen[0].headers.getall("authorization", []) == ([f"Bearer {KEY}"] if variable else [])


async def test_openais_account_headers_go_with_its_own_key(monkeypatch):
    for name, value in AMBIENT.items():
        monkeypatch.setenv(name, value)
    async with answering() as (url, seen), create_provider(preset("openai", url=url)) as provider:
        await provider.send(chat())
    assert sorted(value for value in seen[0].headers.values() if "ambient" in value) == [
        "Bearer ambient-openai-key",
        "ambient-org",
        "ambient-project",
    ]


@pytest.mark.parametrize("stream", [False, True])
async def test_centml_serves_a_structured_completion_by_way_of_chat(send, stream):
    request = completion(response_format=FORMAT, stream=stream, logprobs=2, max_tokens=50)
    reply, [seen] = await send(
        "centml", request, handle=openai_like("/openai/v1", refuse_as_centml)
    )
    assert seen.path == "/openai/v1/chat/completions"
    assert (seen.json["logprobs"], seen.json["top_logprobs"]) == (True, 2)
    assert (json.loads(reply.text), reply.finish_reason) == ({"ok": True}, "stop")
    assert "".join(entry["token"] for entry in reply.choices[0].logprobs) == reply.text
    assert (reply.events[0].json if stream else reply.json)["object"] == "text_completion"
    assert reply.exchange.native.request.body == seen.json


async def test_centml_keeps_the_stop_reason_and_joins_a_list_of_tokens(send):
    reply, _ = await send(
        "centml", completion(response_format=FORMAT), body=answer("length", content=["{", '"'])
    )
    assert reply.json["choices"] == [
        {"index": 0, "text": '{"', "logprobs": None, "finish_reason": "length"}
    ]
    assert reply.json["usage"] == USAGE


async def test_centml_sends_a_plain_completion_as_it_is(send):
    _, [seen] = await send("centml", completion(logprobs=2))
    assert (seen.path, seen.json["logprobs"]) == ("/openai/v1/completions", 2)


async def test_centml_passes_an_error_on_and_keeps_a_calls_own_key(send):
    request = replace(completion(response_format=FORMAT), api_key="sk-wrong-0123456")
    reply, _ = await send("centml", request, handle=openai_like("/openai/v1"))
    assert (reply.status, reply.error) == (401, "Invalid API Key")


@pytest.mark.parametrize("params", [{"echo": True}, {"suffix": "}"}, {"prompt": ["a", "b"]}])
async def test_centml_refuses_what_chat_cannot_express(send, params):
    reply, seen = await send("centml", completion(response_format=FORMAT, **params))
    assert (reply.status, [reply.json["error"]["param"]], seen) == (400, list(params), [])
