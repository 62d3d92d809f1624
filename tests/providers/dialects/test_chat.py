import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from llmconform.providers import ApiError, Request
from llmconform.providers.apis import CHAT
from llmconform.providers.core.exchange import Endpoint, load_exchange

USER = {"role": "user", "content": "Hi"}
CALL = {"id": "a", "type": "function", "function": {"name": "tide", "arguments": "{}"}}
ASKED = {"role": "assistant", "tool_calls": [CALL]}
RESULT = {"role": "tool", "tool_call_id": "a", "content": "4 m"}
TIDE = {"type": "function", "function": {"name": "tide"}}
VALID = {
    Endpoint.CHAT: {
        "model": "m",
        "messages": [{"role": "user", "content": [{"type": "text", "text": "Hi"}]}, ASKED, RESULT],
        "tools": [TIDE],
        "tool_choice": TIDE,
        "response_format": {"type": "json_schema", "json_schema": {"name": "n", "schema": {}}},
        "logit_bias": {"5": 1},
        "stop": ["x"],
    },
    Endpoint.COMPLETIONS: {"model": "m", "prompt": [[1, 2]], "max_tokens": 0},
    Endpoint.EMBEDDINGS: {"model": "m", "input": ["a", ""], "dimensions": 4},
}
JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=5),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.text(max_size=3), inner),
    max_leaves=4,
)


def tool(**function):
    return {"tools": [{"type": "function", "function": function}], "tool_choice": None}


def refusal(request):
    with pytest.raises(ApiError) as caught:
        CHAT.validate(request)
    assert caught.value.status == 400
    return caught.value


@pytest.mark.parametrize(
    ("change", "param"),
    [
        ({"model": None}, "model"),
        ({"messages": None}, "messages"),
        ({"messages": []}, "messages"),
        ({"messages": "Hi"}, "messages"),
        ({"messages": [{"role": "wizard", "content": "Hi"}]}, "messages[0].role"),
        ({"messages": [{"role": "user"}]}, "messages[0].content"),
        ({"messages": [USER | {"content": [{"type": "text"}]}]}, "messages[0].content[0].text"),
        ({"messages": [USER, {"role": "assistant"}]}, "messages[1].content"),
        ({"messages": [USER, RESULT]}, "messages[1].tool_call_id"),
        ({"messages": [USER, ASKED, RESULT, USER, RESULT]}, "messages[4].tool_call_id"),
        ({"messages": [USER, ASKED]}, "messages"),
        ({"messages": [USER, ASKED, USER, RESULT]}, "messages"),
        ({"temperature": 5}, "temperature"),
        ({"temperature": "hot"}, "temperature"),
        ({"temperature": float("nan")}, "temperature"),
        ({"max_tokens": 0}, "max_tokens"),
        ({"n": True}, "n"),
        ({"n": 1.5}, "n"),
        ({"stream": "yes"}, "stream"),
        ({"stream_options": {"include_usage": True}}, "stream_options"),
        ({"top_logprobs": 2}, "top_logprobs"),
        ({"logit_bias": {"cat": 1}}, "logit_bias"),
        ({"reasoning_effort": "ferocious"}, "reasoning_effort"),
        ({"tools": None}, "tool_choice"),
        ({"tool_choice": "any"}, "tool_choice"),
        ({"tool_choice": {"type": "function", "function": {"name": "wind"}}}, "tool_choice"),
        (tool(name="two words"), "tools[0].function.name"),
        (tool(name="f", parameters={"type": "thing"}), "tools[0].function.parameters"),
        ({"response_format": {"type": "json_schema"}}, "response_format.json_schema"),
    ],
)
def test_an_invalid_chat_request_is_refused_by_the_name_of_its_parameter(change, param):
    assert refusal(Request(Endpoint.CHAT, VALID[Endpoint.CHAT] | change)).param == param


@pytest.mark.parametrize(
    ("endpoint", "change", "param"),
    [
        (Endpoint.COMPLETIONS, {"prompt": ["a", 1]}, "prompt[1]"),
        (Endpoint.COMPLETIONS, {"logprobs": True}, "logprobs"),
        (Endpoint.EMBEDDINGS, {"input": []}, "input"),
        (Endpoint.EMBEDDINGS, {"encoding_format": "hex"}, "encoding_format"),
    ],
)
def test_the_other_endpoints_are_checked_too(endpoint, change, param):
    assert refusal(Request(endpoint, VALID[endpoint] | change)).param == param


def test_the_body_must_be_a_json_object():
    assert "not valid JSON" in str(refusal(Request(Endpoint.CHAT, raw=b"{")))
    assert "JSON object" in str(refusal(Request(Endpoint.CHAT, [])))


@pytest.mark.parametrize("endpoint", VALID)
def test_unknown_fields_and_nulls_pass(endpoint):
    assert CHAT.validate(Request(endpoint, VALID[endpoint] | {"top_k": 4, "user": None})) is None


@given(st.sampled_from(list(VALID)), st.data())
def test_any_value_anywhere_is_accepted_or_refused_and_never_crashes(endpoint, data):
    body = holder = json.loads(json.dumps(VALID[endpoint]))
    while True:
        key = data.draw(
            st.sampled_from(list(holder if type(holder) is dict else range(len(holder))))
        )
        if not (holder[key] and isinstance(holder[key], dict | list) and data.draw(st.booleans())):
            break
        holder = holder[key]
    holder[key] = data.draw(JSON)
    named = None
    try:
        CHAT.validate(Request(endpoint, body))
    except ApiError as error:
        named = error.param in str(error)
    assert named is not False


def test_nothing_that_openai_served_is_refused(shared):
    lines = (shared / "traffic" / "openai.jsonl").read_bytes().splitlines()
    served = [e for e in (load_exchange(json.loads(line)) for line in lines) if e.status == 200]
    assert len(served) > 1000
    for exchange in served:
        CHAT.validate(exchange.request)
