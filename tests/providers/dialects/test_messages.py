import json

import anthropic
import pytest
from hypothesis import given, settings

from llmconform.harness.reply import Reply
from llmconform.harness.rules import judge
from llmconform.providers import ApiError, ProviderConfig, Request, create_provider
from llmconform.providers.apis import DIALECTS
from llmconform.providers.dialects.base import InexpressibleError
from llmconform.providers.dialects.store import ResponseStore
from llmconform.providers.redaction import redact
from llmconform.suites.checks.generated import conversations, schema_requests, tool_requests
from llmconform.suites.inputs import builders as b
from llmconform.suites.inputs.builders import cached, result_block, use_block
from llmconform.suites.inputs.prompts import TIME, WITH_IMAGE, after_time_call
from llmconform.suites.inputs.schemas import STRING, json_schema, record
from tests.harness.rules.fuzz import ODD_VALUES, mutants
from tests.harness.rules.messages import build
from tests.support.loopback import scripted, served

MESSAGES = DIALECTS["messages"]
KEY = "sk-ant-dummy-0123456789"
HELLO = {"model": "scripted", "max_tokens": 200, "messages": [b.user("Hello.")]}
TIDE = {"name": "tide", "input_schema": record(harbour=STRING)}
PICTURE = {"type": "image", "source": {"type": "url", "url": "https://example.invalid/a.png"}}
EVERYTHING = {
    "model": "scripted",
    "max_tokens": 32000,
    "system": [cached("Be brief.")],
    "messages": [
        b.user("Call tide."),
        b.assistant([build.thinking(), build.text(), use_block("a", "tide", {})]),
        b.user([result_block("a", [build.text(), PICTURE]) | {"is_error": True}, cached("Again.")]),
        b.system("Hurry."),
    ],
    "tools": [TIDE | {"strict": True}],
    "tool_choice": {"type": "tool", "name": "tide", "disable_parallel_tool_use": True},
    "thinking": {"type": "adaptive", "display": "omitted"},
    "output_config": {"effort": "low", "format": {"type": "json_schema", "schema": {}}},
    "context_management": {"edits": []},
    "metadata": {"user_id": "u"},
    "stop_sequences": ["§"],
    "stream": True,
}


def round_trip(chat):
    request = MESSAGES.request(chat)
    MESSAGES.validate(request)
    body, untranslated = MESSAGES.as_chat(request)
    assert untranslated == []
    return body


@settings(max_examples=40)
@given(conversations() | tool_requests() | schema_requests)
def test_a_generated_request_is_the_same_after_a_trip_through_chat(fields):
    def normalised(chat):
        """Makes text equal whether it is in one part, in several or in none."""
        body = MESSAGES.request(chat).body
        for turn in body["messages"]:
            if turn["role"] == "assistant" and isinstance(turn["content"], list):
                texts = [block.get("text", "") for block in turn["content"]]
                calls = [block for block in turn["content"] if "text" not in block]
                turn["content"] = ["".join(texts), *calls] if calls else "".join(texts)
        return body

    assert normalised(round_trip(HELLO | fields)) == normalised(HELLO | fields)


@pytest.mark.parametrize(
    "fields",
    [
        {"messages": after_time_call(), "tools": [TIME], "tool_choice": b.named("get_time")},
        {"tools": [TIME], "tool_choice": "required", "parallel_tool_calls": False},
        {"messages": [b.system("Be brief."), *WITH_IMAGE], "top_k": 3, "stop": ["."], "user": "u"},
        {"reasoning_effort": "low", "response_format": json_schema(record())},
        {"reasoning_effort": "none"},
    ],
)
def test_a_request_survives_the_round_trip(fields):
    assert round_trip(HELLO | fields) == HELLO | fields


@pytest.mark.parametrize(
    "fields",
    [
        {"n": 2},
        {"seed": 0},
        {"temperature": 1.5},
        {"response_format": {"type": "json_object"}},
        {"messages": [{"role": "developer", "content": "Be brief."}]},
    ],
)
def test_what_it_cannot_say_is_not_dropped(fields):
    with pytest.raises(InexpressibleError):
        MESSAGES.request(HELLO | fields)


@pytest.mark.slow
def test_we_take_every_recorded_request_that_anthropic_took(shared):
    rows = map(json.loads, (shared / "traffic/messages.jsonl").read_bytes().splitlines())
    # Two old ones answer a call that was never made, which newer recordings show refused.
    served = [
        Request(**row["request"])
        for row in rows
        if row["response"]["status"] == 200 and "call_with_tool_result_stream" not in row["id"]
    ]
    from_claude_code = [r for r in served if "billing-header" in json.dumps(r.body.get("system"))]
    assert len(served) > 800
    assert len(from_claude_code) > 10
    for request in served:
        MESSAGES.validate(request)
    for request in from_claude_code:
        MESSAGES.accept(request, ResponseStore())


@pytest.mark.slow
@pytest.mark.parametrize("value", [*ODD_VALUES, "text", "tool_use"], ids=lambda v: ascii(v)[:9])
async def test_any_value_in_any_field_is_served_or_refused(value):
    provider = create_provider(scripted())
    for body in mutants(EVERYTHING, value):
        reply = Reply(await provider.send(Request("/messages", body)))
        assert reply.status in (200, 400, 404)
        judge(reply, sdk=False)


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"n": 2}, "n"),
        ({"tools": [{"type": "web_search_20250305", "name": "web_search"}]}, "tools[0].type"),
        ({"messages": [b.user("Hello."), b.assistant("Well,")]}, "messages[1].role"),
        ({"messages": [b.user([{"type": "search_result"}])]}, "messages[0].content[0].type"),
    ],
)
def test_what_our_providers_cannot_do_is_refused(fields, param):
    with pytest.raises(ApiError) as refusal:
        MESSAGES.accept(Request("/messages", HELLO | fields), ResponseStore())
    assert refusal.value.param == param


def test_a_request_carries_the_key_the_version_and_its_betas(monkeypatch):
    monkeypatch.setenv("KEY", KEY)
    provider = create_provider(ProviderConfig(url="http://127.0.0.1:1/v1", api_key_env="KEY"))
    assert provider.prepare(Request("/messages", EVERYTHING)).headers == {
        "content-type": "application/json",
        "x-api-key": KEY,
        "anthropic-version": "2023-06-01",
        "anthropic-beta": "context-management-2025-06-27",
    }


@pytest.mark.parametrize(
    ("kind", "key"), [("thinking_delta", "thinking"), ("input_json_delta", "partial_json")]
)
def test_a_key_that_is_spelled_out_across_deltas_is_masked(kind, key):
    exchange = build.stream(*(build.delta(kind, **{key: part}) for part in (KEY[:9], KEY[9:])))
    assert KEY[9:].encode() not in redact(exchange, [KEY]).body


@pytest.fixture(scope="module")
def sdk():
    with (
        served(scripted(), KEY) as url,
        anthropic.Anthropic(base_url=url.removesuffix("/v1"), api_key=KEY) as client,
    ):
        yield client.messages


def test_the_sdks_stream_helper_closes_a_loop_with_thinking(sdk):
    asked = HELLO | {"tools": [TIDE], "thinking": {"type": "adaptive"}}
    messages = [b.user('Call tide for "Oban".')]
    with sdk.stream(**asked | {"messages": messages}) as stream:
        first = stream.get_final_message()
    thought, call = first.content
    assert (first.stop_reason, call.input) == ("tool_use", {"harbour": "Oban"})
    assert thought.thinking
    assert thought.signature
    messages += [b.assistant(first.content), b.user([result_block(call.id, "High.")])]
    with sdk.stream(**asked | {"messages": messages}) as stream:
        assert "".join(stream.text_stream) == "High."


def test_the_sdk_counts_what_it_is_then_charged(sdk):
    count = sdk.count_tokens(model="scripted", messages=HELLO["messages"], tools=[TIDE])
    assert count.input_tokens == sdk.create(**HELLO, tools=[TIDE]).usage.input_tokens


def test_the_sdk_knows_a_refusal(sdk):
    with pytest.raises(anthropic.NotFoundError) as refusal:
        sdk.create(**HELLO | {"model": "absent"})
    assert refusal.value.body["error"]["type"] == "not_found_error"
    with pytest.raises(anthropic.BadRequestError, match="prompt is too long"):
        sdk.create(**HELLO | {"messages": [b.user("the " * 9000)]})
