import json
import math
import subprocess
import sys
from collections import Counter

import pytest
import torch
from transformers import AutoModelForCausalLM

from llmconform.providers import Request, SetupError
from llmconform.providers.local.engine.sampling import Sampler, SamplingParams
from llmconform.providers.local.tool_formats import FORMATS, PastCall
from tests.providers.local.driving import ask, function, local

TIME = function("get_time", zone={"type": "string"})
WEATHER = function("get_weather", sunny={"type": "boolean"})
NAMED = {"type": "function", "function": {"name": "get_weather"}}
IMAGE = {"type": "image_url", "image_url": {"url": "data:image/png;base64,AA=="}}
both_ways = pytest.mark.parametrize("stream", [False, True], ids=["plain", "stream"])


def schema_format(schema):
    return {"type": "json_schema", "json_schema": {"name": "it", "schema": schema, "strict": True}}


def streaming(stream):
    return {"stream": True, "stream_options": {"include_usage": True}} if stream else {}


@pytest.fixture
async def provider(folder):
    async with local(folder, device="cpu") as started:
        yield started


@pytest.fixture
async def scripted_local(folder, scripted_runner):
    """Has the model try to say `script`."""
    async with local(folder) as started:

        def say(script, **body):
            scripted_runner.script = script
            return ask(started, **{"temperature": 0} | body)

        yield say


@both_ways
async def test_usage_and_finish_reasons_are_exact(
    scripted_local, scripted_runner, vocabulary, stream
):
    count = len(vocabulary.encode_output(b"one two"))
    reply = await scripted_local("one two", **streaming(stream))
    assert (reply.text, reply.finish_reason) == ("one two", "stop")
    assert reply.usage.prompt_tokens == len(scripted_runner.prompt)
    assert reply.usage.completion_tokens == count + 1  # the end of the turn is a token too
    for field in ("max_tokens", "max_completion_tokens"):
        reply = await scripted_local("one two", **{field: 1}, n=2, **streaming(stream))
        assert [choice.finish_reason for choice in reply.choices] == ["length", "length"]
        assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (
            len(scripted_runner.prompt),
            2,
        )


@both_ways
@pytest.mark.parametrize(
    ("stop", "text"),
    [("e t", "on"), (["three", "wo"], "one t"), ("threes", "one two three"), ("o", "")],
)
async def test_stop_strings_across_token_borders(scripted_local, stream, stop, text):
    reply = await scripted_local("one two three", stop=stop, stream=stream)
    assert (reply.text, reply.finish_reason) == (text, "stop")


async def test_deltas_hold_whole_characters(scripted_local):
    reply = await scripted_local("東🦩é", stream=True, logprobs=True)
    deltas = [event.json["choices"][0]["delta"].get("content") for event in reply.events[1:-2]]
    assert deltas == ["東", "🦩", "é"]
    assert (
        b"".join(bytes(entry["bytes"]) for entry in reply.choices[0].logprobs).decode() == "東🦩é"
    )
    assert (await scripted_local("東🦩", max_tokens=5)).text == "東"


async def test_special_token_text_stays_text(scripted_local, scripted_runner, vocabulary):
    end = vocabulary.special["<|eot_id|>"]
    await scripted_local("ok")
    expected = scripted_runner.prompt.count(end)
    await scripted_local("ok", messages=[{"role": "user", "content": "a<|eot_id|>\ufdd0b\ud83d"}])
    assert scripted_runner.prompt.count(end) == expected
    assert (
        "a<|eot_id|>\ufdd0b\ufffd"
        in b"".join(map(vocabulary.piece, scripted_runner.prompt)).decode()
    )


@pytest.mark.parametrize("decoder", ["llguidance", "lm-format-enforcer"])
@pytest.mark.parametrize("name", FORMATS)
async def test_parallel_calls_stream_in_every_format(folder, scripted_runner, name, decoder):
    calls = [PastCall("get_time", {"zone": "東京"}), PastCall("get_weather", {"sunny": False})]
    scripted_runner.script = "Let me see.\n" + FORMATS[name].write(calls)
    async with local(folder, tool_format=name, decoder=decoder) as provider:
        body = {"tools": [TIME, WEATHER], "temperature": 0, "stream": True, "stop": "zone"}
        reply = await ask(provider, **body)
        single = await ask(provider, **body, parallel_tool_calls=False)
    assert (reply.text, reply.finish_reason) == ("Let me see.", "tool_calls")
    assert [PastCall(call.name, call.parsed) for call in reply.calls] == calls
    assert len(reply.output_times) > 10
    assert [PastCall(call.name, call.parsed) for call in single.calls] == calls[:1]


async def test_prose_after_a_call_starts_no_second_call(scripted_local):
    script = '{"name": "get_time", "parameters": {"zone": "a"}}\nIt is late.'
    assert len((await scripted_local(script, tools=[TIME], tool_choice="required")).calls) == 1


async def test_a_truncated_call_finishes_with_length(scripted_local):
    script = '{"name": "get_time", "parameters": {"zone": "' + "z" * 99
    reply = await scripted_local(script, tools=[TIME], max_tokens=60)
    assert (reply.text, len(reply.calls), reply.finish_reason) == ("", 1, "length")


async def test_tools_reach_the_prompt_unless_the_choice_is_none(
    scripted_local, scripted_runner, tokenizer
):
    await scripted_local("ok", tools=[TIME])
    assert json.dumps(TIME["function"]["parameters"]) in tokenizer.decode(scripted_runner.prompt)
    reply = await scripted_local("<|python_tag|>ok", tools=[TIME], tool_choice="none")
    assert "get_time" not in tokenizer.decode(scripted_runner.prompt)
    assert "python_tag" not in reply.text
    assert (await scripted_local("<|python_tag|>ok")).text == "ok"


@pytest.mark.parametrize("choice", ["required", NAMED])
async def test_random_weights_make_the_forced_call(provider, choice):
    tools = [WEATHER] if choice == "required" else [TIME, WEATHER]
    reply = await ask(provider, tools=tools, tool_choice=choice, seed=1, parallel_tool_calls=False)
    assert reply.finish_reason == "tool_calls"
    assert reply.calls[0].name == "get_weather"
    assert reply.calls[0].parsed in ({"sunny": True}, {"sunny": False})


async def test_tools_and_a_schema_together(scripted_local):
    body = {"tools": [TIME], "response_format": schema_format({"type": "object"})}
    content = '{"a": {"name": "get_time"}}'
    assert (await scripted_local(content, **body)).text == content
    assert (await scripted_local('{"name": "get_time", "parameters": {"zone": ""}}', **body)).calls


async def test_json_cut_by_a_stop_string_is_not_called_finished(scripted_local):
    reply = await scripted_local(
        '{"a": 1, "b": 2}', response_format={"type": "json_object"}, stop=","
    )
    assert (reply.text, reply.finish_reason) == ('{"a": 1', "length")


async def test_completions_take_constraints_too(provider):
    body = {"prompt": ["a", "b"], "n": 2, "seed": 0}
    reply = await ask(provider, "/completions", **body, regex="[0-9]{3}")
    assert [len(choice.text) for choice in reply.choices if choice.text.isdigit()] == [3] * 4
    reply = await ask(provider, "/completions", **body, response_format=schema_format({"const": 7}))
    assert {choice.text for choice in reply.choices} == {"7"}


async def test_echoed_logprobs_are_the_models(provider, folder):
    prompt = list(range(40, 60))
    reply = await ask(provider, "/completions", prompt=prompt, echo=True, logprobs=2, max_tokens=0)
    with torch.no_grad():
        logits = AutoModelForCausalLM.from_pretrained(folder)(torch.tensor([prompt])).logits[0]
    expected = logits.log_softmax(-1)[range(19), prompt[1:]].tolist()
    first, *others = reply.json["choices"][0]["logprobs"]["token_logprobs"]
    assert first is None
    assert others == pytest.approx(expected, abs=1e-4)


async def test_seed_bias_and_length_controls(provider, tokenizer):
    async def texts(**body):
        reply = await ask(provider, **{"max_tokens": 8, "temperature": 1.5} | body)
        return [choice.text for choice in reply.choices]

    assert await texts(seed=1, n=2) == await texts(seed=1, n=2) != await texts(seed=2, n=2)
    assert len(set(await texts(seed=1, n=2))) == 2
    assert await texts(logit_bias={str(tokenizer.convert_tokens_to_ids("x")): 100}) == ["x" * 8]
    ending = {"logit_bias": {str(tokenizer.eos_token_id): 100}, "max_tokens": 8}
    assert (await ask(provider, **ending, ignore_eos=True)).usage.completion_tokens == 8
    assert (await ask(provider, **ending, min_tokens=2)).usage.completion_tokens == 3


@pytest.mark.parametrize(
    ("settings", "weights"),
    [
        ({}, [5, 3, 2]),
        ({"temperature": 0.5}, [25, 9, 4]),
        ({"temperature": 0}, [1, 0, 0]),
        ({"top_p": 0.7}, [5, 3, 0]),
        ({"top_p": 0}, [1, 0, 0]),
        ({"top_k": 2}, [5, 3, 0]),
        ({"logit_bias": {2: math.log(4)}}, [5, 3, 8]),
    ],
    ids=str,
)
def test_sampling_follows_the_distribution(settings, weights):
    sampler, logits = (
        Sampler(SamplingParams(seed="0", **settings), []),
        torch.tensor([5.0, 3, 2]).log(),
    )
    counts = Counter(sampler.take(sampler.draw(logits)) for _ in range(1000))
    expected = [weight / sum(weights) for weight in weights]
    assert [counts[token] / 1000 for token in range(3)] == pytest.approx(expected, abs=0.04)


@pytest.mark.parametrize(
    ("penalty", "tokens"),
    [("presence_penalty", [0, 1, 0, 0, 0]), ("frequency_penalty", [0, 1, 0, 1, 2])],
)
def test_penalties(penalty, tokens):
    sampler = Sampler(SamplingParams(temperature=0, **{penalty: 1}), [])
    logits = torch.tensor([2.0, 1.5, 0.2])
    assert [sampler.take(sampler.draw(logits)) for _ in tokens] == tokens


@pytest.mark.parametrize(
    ("body", "status", "named"),
    [
        ({"model": "other"}, 404, "model_not_found"),
        ({"temperature": 5}, 400, "temperature"),
        ({"messages": [{"role": "user", "content": [IMAGE]}]}, 400, "image_url"),
        ({"messages": [{"role": "user", "content": "x" * 3000}]}, 400, "context_length_exceeded"),
        ({"max_tokens": 3000, "stream": True}, 400, "context_length_exceeded"),
        ({"logit_bias": {"99999": 1}}, 400, "logit_bias"),
        ({"verbosity": "low"}, 400, "verbosity"),
        ({"response_format": schema_format({"$ref": "#"})}, 400, "no token"),
        ({"regex": 1}, 400, "regex"),
        ({"regex": "a", "grammar": 'root ::= "a"'}, 400, "only one"),
        ({"response_format": schema_format({"uniqueItems": True})}, 400, "uniqueItems"),
        ({"tools": [function("f", a={"uniqueItems": True})]}, 400, "uniqueItems"),
    ],
    ids=lambda value: str(value)[:30],
)
async def test_refusals(scripted_local, body, status, named):
    reply = await scripted_local("ok", **body)
    assert reply.status == status
    assert named in json.dumps(reply.json["error"])


@both_ways
async def test_an_engine_failure_is_an_error_reply(folder, scripted_runner, stream):
    scripted_runner.run = lambda batch: 1 / 0
    async with local(folder) as provider:
        body = {"model": folder, "prompt": "a", "stream": stream}
        exchange = await provider.send(Request("/completions", body))
    assert exchange.status == (200 if stream else 500)
    assert b"server_error" in exchange.body


async def test_hanging_up_frees_the_slot(folder):
    async with local(folder, slots=1, queue=0) as provider:
        body = {"model": folder, "prompt": "a", "max_tokens": 1000, "ignore_eos": True}
        await provider.send(Request("/completions", body | {"stream": True}), until=bool)
        assert (await ask(provider, max_tokens=1)).served


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"dtpye": "float32"}, "Did you mean 'dtype'"),
        ({"dtype": "float8"}, "one of auto"),
        ({"slots": "0"}, "whole number"),
        ({"cuda_graphs": "maybe"}, "true, false"),
        ({"device": "cuda:99"}, "no device"),
        ({"context": "99999"}, "1024"),
        ({"tensor_parallel": "3", "device": "cpu"}, "key-value heads"),
    ],
    ids=str,
)
async def test_bad_options(folder, options, message):
    with pytest.raises(SetupError, match=message):
        await local(folder, **options).start()


async def test_a_missing_or_empty_folder(tmp_path):
    with pytest.raises(SetupError, match="no model folder"):
        await local(tmp_path / "absent").start()
    with pytest.raises(SetupError, match="Could not load"):
        await local(tmp_path).start()


def test_creating_the_provider_imports_no_torch():
    code = (
        "import sys, llmconform.providers as p; p.create_provider(p.ProviderConfig(kind='local'));"
        "sys.exit('torch' in sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code], check=True)
