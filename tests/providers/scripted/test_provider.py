import json
import subprocess
import sys
from dataclasses import replace

import pytest

from llmconform.harness.reply import Reply
from llmconform.harness.rules import judge
from llmconform.providers import ProviderConfig, Request, SetupError, create_provider
from llmconform.providers.core.exchange import Endpoint, load_exchange
from llmconform.providers.scripted.faults import FAULTS, MODES
from tests.support.commands import REPOSITORY
from tests.support.loopback import scripted


def tool(name, **properties):
    parameters = {"type": "object", "properties": properties, "required": list(properties)}
    return {"type": "function", "function": {"name": name, "parameters": parameters}}


TOOLS = [tool("get_tide", harbour={"type": "string"}), tool("get_wind")]


@pytest.fixture(params=[False, True], ids=["plain", "stream"])
def ask(request):
    """Sends to one provider, and holds every reply to every rule."""
    provider = create_provider(scripted())

    async def send(prompt, endpoint=Endpoint.CHAT, **params):
        messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
        body = {"messages": messages} if endpoint is Endpoint.CHAT else {"prompt": prompt}
        if request.param:
            body |= {"stream": True, "stream_options": {"include_usage": True}}
        reply = Reply(await provider.send(Request(endpoint, {"model": "scripted"} | body | params)))
        assert judge(reply) == []
        return reply

    return send


def calls_of(reply):
    return [(call.name, call.parsed) for call in reply.calls]


@pytest.mark.parametrize(
    ("prompt", "text"),
    [
        ('Repeat exactly: "a" 潮\n🌊', '"a" 潮\n🌊'),
        ('Please say "low water".', "low water"),
        ("Count from 8 to 11.", "8, 9, 10, 11"),
        ([{"role": "system", "content": 'It is "ebb".'}, {"role": "user", "content": "?"}], "ebb"),
    ],
)
async def test_it_says_what_it_is_asked_to(ask, prompt, text):
    reply = await ask(prompt, logprobs=True, top_logprobs=3)
    assert (reply.text, reply.finish_reason) == (text, "stop")
    assert len(reply.choices[0].logprobs) == reply.usage.completion_tokens


async def test_sampling_follows_temperature_and_seed(ask):
    async def distinct(*variants):
        return len({(await ask("Hello", **params)).text for params in variants})

    assert await distinct({"temperature": 0}, {"temperature": 0, "seed": 1}, {"top_p": 0}) == 1
    assert await distinct({"seed": 1}, {"seed": 1}) == 1
    assert await distinct({"seed": 1}, {"seed": 2}, {}, {}) == 4
    assert len({choice.text for choice in (await ask("Hello", n=3)).choices}) == 3


def test_a_fresh_process_gives_the_same_text_without_torch():
    program = """
import asyncio, json, sys
from llmconform.providers import ProviderConfig, Request, create_provider
request = Request("/completions", {"model": "scripted", "prompt": "Hello"})
exchange = asyncio.run(create_provider(ProviderConfig("scripted")).send(request))
print(json.loads(exchange.body)["choices"][0]["text"], "torch" in sys.modules)
"""
    first, second = (subprocess.check_output([sys.executable, "-c", program]) for _ in range(2))
    assert first == second
    assert first.split()[-1] == b"False"


async def test_the_earliest_stop_string_ends_the_text(ask):
    reply = await ask("Count from 1 to 9", stop=["7", "3, 4"])
    assert (reply.text, reply.finish_reason) == ("1, 2, ", "stop")


async def test_a_limit_inside_a_character_drops_the_whole_character(ask):
    reply = await ask("Repeat exactly: 潮汐", max_tokens=3)
    assert (reply.text, reply.finish_reason, reply.usage.completion_tokens) == ("潮", "length", 3)


async def test_ignore_eos_runs_to_the_limit(ask):
    assert (await ask("Hi", max_tokens=300, ignore_eos=True)).usage.completion_tokens == 300


async def test_reasoning_comes_first_and_is_counted(ask):
    reply = await ask('Say "ebb"', reasoning_effort="low")
    assert reply.choices[0].reasoning
    assert reply.usage.completion_tokens - reply.usage.reasoning_tokens == 1


@pytest.mark.parametrize(
    ("prompt", "params", "calls"),
    [
        ("Get a joke.", {}, []),
        ("How is the wind?", {}, [("get_wind", {})]),
        ("How is the wind?", {"tool_choice": "none"}, []),
        (
            "How is the wind in Oban?",
            {"tool_choice": TOOLS[0]},
            [("get_tide", {"harbour": "Oban"})],
        ),
        ("I live in Oban.", {"tool_choice": "required"}, [("get_tide", {"harbour": "Oban"})]),
        (
            "The tide in Oban and New Quay?",
            {},
            [("get_tide", {"harbour": "Oban"}), ("get_tide", {"harbour": "New Quay"})],
        ),
        (
            'Call get_wind and call get_tide with {"harbour": "a\\n潮"}',
            {},
            [("get_wind", {}), ("get_tide", {"harbour": "a\n潮"})],
        ),
        ("The wind and the tide?", {"parallel_tool_calls": False}, [("get_wind", {})]),
    ],
)
async def test_it_calls_the_tools_that_fit(ask, prompt, params, calls):
    assert calls_of(await ask(prompt, tools=TOOLS, **params)) == calls


async def test_a_tool_loop_takes_a_step_a_turn_and_ends_with_the_results(ask):
    messages = [{"role": "user", "content": "Find the wind, then the tide."}]
    while (reply := await ask(messages, tools=TOOLS)).calls:
        (call,) = reply.calls
        function = {"name": call.name, "arguments": call.arguments}
        sent = {"id": call.id, "type": "function", "function": function}
        messages.append({"role": "assistant", "tool_calls": [sent]})
        messages.append({"role": "tool", "tool_call_id": call.id, "content": f"{call.name} done"})
    assert reply.text == "get_wind done get_tide done"


@pytest.mark.parametrize(("asked", "given"), [('{"n": 4}', 4), ('{"n": 99}', 1)])
async def test_the_schema_outranks_the_prompt(ask, asked, given):
    schema = {"type": "object", "properties": {"n": {"type": "integer", "maximum": 5}}}
    definition = {"name": "count", "schema": schema, "strict": True}
    reply = await ask(asked, response_format={"type": "json_schema", "json_schema": definition})
    assert json.loads(reply.text) == {"n": given}


@pytest.mark.parametrize("params", [{"regex": "y(es)|no"}, {"grammar": 'root ::= "yes" | "no"'}])
async def test_a_grammar_outranks_the_prompt(ask, params):
    assert (await ask('Say "no"', **params)).text == "no"
    assert (await ask('Say "maybe"', **params)).text in ("yes", "no")


async def test_legacy_completions_echo_and_multiply(ask):
    reply = await ask(['Say "a"', 'Say "b"'], Endpoint.COMPLETIONS, n=2, echo=True, logprobs=1)
    assert [choice.text for choice in reply.choices] == ['Say "a"a'] * 2 + ['Say "b"b'] * 2


async def test_refusals(ask):
    assert (await ask("Hi", model="other")).status == 404
    assert b"context_length_exceeded" in (await ask("the " * 9000)).exchange.body
    impossible = {"name": "n", "strict": True, "schema": {"not": {}}}
    reply = await ask("Hi", response_format={"type": "json_schema", "json_schema": impossible})
    assert reply.status == 400


async def test_texts_that_share_words_lie_close():
    body = {"model": "scripted", "input": ["high tide", "low tide", "red bus"]}
    reply = Reply(await create_provider(scripted()).send(Request(Endpoint.EMBEDDINGS, body)))
    _, near, far = (sum(map(float.__mul__, reply.vectors[0], other)) for other in reply.vectors)
    assert near > far + 0.2


async def test_it_answers_to_the_configured_name_at_the_configured_pace():
    config = ProviderConfig("scripted", model="org/name", options={"token_ms": "10"})
    body = {"model": "org/name", "prompt": "Hi", "max_tokens": 5, "stream": True}
    reply = Reply(await create_provider(config).send(Request(Endpoint.COMPLETIONS, body)))
    assert reply.output_times[-1] >= 0.049


@pytest.mark.parametrize(
    ("options", "hint"),
    [
        ({"argument": "sse-done-mising"}, "Did you mean 'sse-done-missing'"),
        ({"token-ms": 1}, "Did you mean 'token_ms'"),
        ({"context": "big"}, "must be a number"),
    ],
)
def test_a_mistake_in_the_options_is_named(options, hint):
    with pytest.raises(SetupError, match=hint):
        create_provider(ProviderConfig("scripted", options=options))


def test_every_reported_fault_and_legal_reply_has_a_switch():
    for folder, switches in (("reported", FAULTS), ("legal", MODES)):
        names = {path.stem for path in (REPOSITORY / "tests/data/faults" / folder).glob("*.json")}
        assert names
        assert names <= switches.keys()


@pytest.mark.slow
async def test_it_conforms_on_the_requests_of_real_programs(shared):
    provider, served = create_provider(scripted()), 0
    for line in (shared / "traffic" / "openai.jsonl").read_bytes().splitlines():
        request = load_exchange(json.loads(line)).request
        renamed = replace(request, body=request.body and request.body | {"model": "scripted"})
        reply = Reply(await provider.send(renamed))
        assert judge(reply) == []
        served += reply.served
    assert served > 1000
