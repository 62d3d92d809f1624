import base64
import json

import openai
import pytest
from hypothesis import given, settings
from pydantic import BaseModel

from llmconform.harness.reply import Reply
from llmconform.harness.rules import judge
from llmconform.providers import ApiError, Request, create_provider
from llmconform.providers.apis import DIALECTS
from llmconform.providers.dialects.base import InexpressibleError
from llmconform.providers.dialects.store import ResponseStore
from llmconform.suites.checks.generated import conversations, schema_requests, tool_requests
from llmconform.suites.checks.tool_search import DEFERRED, SEARCH, search_output
from llmconform.suites.inputs import builders as b
from llmconform.suites.inputs.prompts import TIME, WITH_IMAGE, after_time_call
from llmconform.suites.inputs.schemas import STRING, record
from tests.harness.rules.fuzz import ODD_VALUES, mutants
from tests.support.loopback import scripted, served

RESPONSES = DIALECTS["responses"]
HELLO = {"model": "scripted", "messages": [b.user("Hello.")]}
TIDE = {"type": "function", "name": "tide", "parameters": record(harbour=STRING)}
LOG = {"type": "custom", "name": "log"}
COAST = {"type": "namespace", "name": "coast", "description": "Data.", "tools": [TIDE, LOG]}
EVERYTHING = {
    "model": "scripted",
    "instructions": "Be brief.",
    "input": [
        {"type": "additional_tools", "role": "developer", "tools": [TIDE]},
        {"role": "user", "content": [{"type": "input_text", "text": "Call log."}]},
        {"type": "reasoning", "summary": [{"text": "Hm."}], "encrypted_content": "c2ln"},
        {"type": "custom_tool_call", "call_id": "a", "name": "log", "input": "x"},
        {"type": "custom_tool_call_output", "call_id": "a", "output": "Done."},
    ],
    "tools": [COAST, LOG | {"format": {"type": "grammar", "syntax": "regex", "definition": "a"}}],
    "tool_choice": {"type": "allowed_tools", "mode": "required", "tools": [LOG]},
    "text": {"format": {"type": "json_schema", "name": "n", "schema": {}}},
    "reasoning": {"effort": "low"},
    "include": ["message.output_text.logprobs"],
    "stream": True,
}


def round_trip(chat):
    request = RESPONSES.request(chat)
    RESPONSES.validate(request)
    body, untranslated = RESPONSES.as_chat(request)
    assert untranslated == []
    return body


def loosely(chat):
    """`strict: false` and no `strict` mean the same in Chat."""
    return json.loads(
        json.dumps(chat),
        object_hook=lambda o: {k: v for k, v in o.items() if (k, v) != ("strict", False)},
    )


@settings(max_examples=40)
@given(conversations() | tool_requests() | schema_requests)
def test_a_generated_request_survives_the_round_trip(fields):
    assert loosely(round_trip(HELLO | fields)) == loosely(HELLO | fields)


@pytest.mark.parametrize(
    "fields",
    [
        {"messages": after_time_call(), "tools": [TIME], "tool_choice": b.named("get_time")},
        {"messages": WITH_IMAGE, "max_tokens": 20, "top_k": 3},
        {"reasoning_effort": "low", "verbosity": "low", "response_format": {"type": "json_object"}},
        {"logprobs": True, "top_logprobs": 2},
    ],
)
def test_a_request_survives_the_round_trip(fields):
    assert round_trip(HELLO | fields) == HELLO | fields


@pytest.mark.parametrize("fields", [{"n": 2}, {"stop": "."}, {"seed": 0}, {"presence_penalty": 1}])
def test_what_it_cannot_say_is_not_dropped(fields):
    with pytest.raises(InexpressibleError, match=next(iter(fields))):
        RESPONSES.request(HELLO | fields)


@pytest.mark.slow
def test_we_take_every_recorded_request_that_openai_took(shared):
    rows = map(json.loads, (shared / "traffic/responses.jsonl").read_bytes().splitlines())
    served = [Request(**row["request"]) for row in rows if row["response"]["status"] == 200]
    assert len(served) > 600
    for request in served:
        RESPONSES.validate(request)


async def ask(provider=None, **body):
    provider = provider or create_provider(scripted())
    return Reply(await provider.send(Request("/responses", {"model": "scripted", **body})))


@pytest.mark.slow
@pytest.mark.parametrize(
    "value", [*ODD_VALUES, "message", "function_call"], ids=lambda v: ascii(v)[:9]
)
async def test_any_value_in_any_field_is_served_or_refused(value):
    provider = create_provider(scripted())
    for body in mutants(EVERYTHING, value):
        reply = Reply(await provider.send(Request("/responses", body)))
        assert reply.status in (200, 400, 404)
        judge(reply, sdk=False)


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"background": True}, "background"),
        ({"max_tokens": 5}, "max_tokens"),
        ({"n": 2}, "n"),
        ({"input": [{"type": "web_search_call"}]}, "input[0].type"),
        ({"tools": [{"type": "web_search"}], "tool_choice": "required"}, "tool_choice"),
    ],
)
async def test_what_our_providers_cannot_do_is_refused(fields, param):
    reply = await ask(**{"input": "Hi.", **fields})
    assert (reply.status, reply.json["error"]["param"]) == (400, param)


async def test_tools_that_share_a_name_are_told_apart_by_their_namespace():
    for prompt, namespace in (("Call coast__tide.", "coast"), ("Call tide.", None)):
        [call] = (await ask(input=prompt, tools=[TIDE, COAST])).json["output"]
        assert (call["name"], call.get("namespace")) == ("tide", namespace)


async def test_a_custom_call_that_is_cut_short_has_its_text_so_far():
    prompt = 'Call log with "one two three four five six".'
    [call] = (await ask(input=prompt, tools=[LOG], max_output_tokens=7)).json["output"]
    assert call["status"] == "incomplete"
    assert call["input"].startswith("one two")


def test_the_store_forgets_the_oldest_first():
    store = ResponseStore(max_bytes=250)
    for name in "abc":
        store.save([b.user("x" * 40)], {"id": name, "output": [{"id": f"item-{name}"}]})
    assert store.with_history({"input": [{"id": "item-c"}]})["input"] == [{"id": "item-c"}]
    assert store.response("b")["id"] == "b"
    for body in ({"previous_response_id": "a"}, {"input": [{"id": "item-a"}]}):
        with pytest.raises(ApiError, match="not found"):
            store.with_history(body)


def test_a_response_too_large_to_keep_pushes_no_other_out():
    store = ResponseStore(max_bytes=250)
    for name, length in {"small": 1, "large": 300}.items():
        store.save([b.user("x" * length)], {"id": name, "output": []})
    assert store.response("small")["id"] == "small"


async def test_only_the_provider_that_stored_a_response_finds_it():
    owner, other = create_provider(scripted()), create_provider(scripted())
    first = (await ask(owner, input="Hello.")).json

    async def uses(provider):
        return [
            Reply(await provider.send(Request(f"/responses/{first['id']}", method="GET"))),
            await ask(provider, input="Again.", previous_response_id=first["id"]),
            await ask(provider, input=[{"type": "item_reference", "id": first["output"][0]["id"]}]),
        ]

    refused = await uses(other)
    assert [reply.status for reply in refused] == [404, 400, 404]
    assert refused[1].json["error"]["code"] == "previous_response_not_found"
    assert [reply.status for reply in await uses(owner)] == [200, 200, 200]


def test_dialects_hold_no_state():
    assert [vars(dialect) for dialect in DIALECTS.values()] == [{}] * len(DIALECTS)


class Boat(BaseModel):
    name: str


@pytest.mark.slow
def test_the_sdk_and_its_stream_helper_work_against_serve():
    with served(scripted(), "key") as url, openai.OpenAI(base_url=url, api_key="key") as client:
        responses, model = client.responses, {"model": "scripted"}
        asked = {"input": 'Call tide for "Oban".', "tools": [TIDE], "reasoning": {"effort": "low"}}
        with responses.stream(**model, **asked) as stream:
            first = stream.get_final_response()
        thought, call = first.output
        assert (thought.type, json.loads(call.arguments)) == ("reasoning", {"harbour": "Oban"})

        result = {"type": "function_call_output", "call_id": call.call_id, "output": "3.1 m"}
        with responses.stream(**model, input=[result], previous_response_id=first.id) as stream:
            deltas = [event for event in stream if event.type == "response.output_text.delta"]
            second = stream.get_final_response()
        assert deltas[-1].snapshot == second.output_text == "3.1 m"
        assert responses.retrieve(second.id).output_text == "3.1 m"

        parsed = responses.parse(**model, input='Name it "Gull".', text_format=Boat)
        assert parsed.output_parsed == Boat(name="Gull")
        count = responses.input_tokens.count(**model, input='Name it "Gull".')
        assert count.input_tokens == parsed.usage.input_tokens


async def test_a_deferred_tool_is_called_only_once_a_search_has_found_it():
    tools, prompt = [SEARCH, DEFERRED], b.user("Call tool_search then call moon_phase.")
    assert not (await ask(input="Call moon_phase.", tools=tools)).calls
    [search] = (await ask(input=[prompt], tools=tools)).json["output"]
    assert (search["type"], type(search["arguments"])) == ("tool_search_call", dict)
    assert (await ask(input=[prompt, search], tools=tools)).status == 400
    found = await ask(
        input=[prompt, search, search_output(search["call_id"], DEFERRED)], tools=tools
    )
    assert [call.name for call in found.calls] == ["moon_phase"]


async def test_a_message_before_a_call_is_commentary():
    phases = [
        (await ask(input=prompt, tools=[TIDE])).json["output"][0]["phase"]
        for prompt in ('Say "Looking." and call tide.', "Hello.")
    ]
    assert phases == ["commentary", "final_answer"]


async def test_a_compaction_carries_its_conversation_to_another_provider_however_often():
    items = [b.user("Choose."), {"role": "assistant", "content": 'It is "walrus".'}]
    for _ in range(3):
        request = Request("/responses/compact", {"model": "scripted", "input": items})
        items = Reply(await create_provider(scripted()).send(request)).json["output"]
    assert (await ask(input=[*items, b.user("Which?")])).text == "walrus"


@pytest.mark.parametrize("held", [b"\xff", b"{}", b"[1]", b'[{"role": 7}]', b"[" * 5000])
async def test_a_made_up_compaction_is_refused(held):
    for content in (base64.b64encode(held).decode(), "é"):
        item = {"type": "compaction", "encrypted_content": content}
        assert (await ask(input=[item, b.user("Hello.")])).status == 400
