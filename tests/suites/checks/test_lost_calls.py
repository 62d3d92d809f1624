"""A missing call is the server's fault only where a witness has it."""

from dataclasses import replace
from random import Random

import pytest

from llmconform.harness.sending.capabilities import Capabilities
from llmconform.providers.apis import DIALECTS
from llmconform.suites import test_calls as calls
from llmconform.suites import test_reasoning as reasoning
from llmconform.suites import test_tools as tools
from llmconform.suites import test_values as values
from llmconform.suites.checks.lost_calls import offered_calls
from tests.support.scripted_client import scripted_client, verdict

EMPTY = "finish.stop-has-output"


def client_in(api, *switches, **hooks):
    return scripted_client(*switches, capabilities=Capabilities(dialect=api), **hooks)


def rules_at(level, client):
    return {finding.rule for finding in client.log.findings if finding.level == level}


def declining(declines):
    """Returns a hook under which the model makes no unforced call where `declines(body)`."""

    def before(body):
        is_free = body.get("tools") and "tool_choice" not in body
        return body | {"tool_choice": "none"} if is_free and declines(body) else body

    return before


@pytest.mark.parametrize("api", DIALECTS)
@pytest.mark.parametrize(
    ("switches", "case", "rule"),
    [
        ("call-lost-after-text", calls.test_after_text, "tool.call-after-text"),
        ("call-lost-after-text", tools.test_text_before_call, "tool.call-after-text"),
        ("call-lost-after-text-in-both-forms", calls.test_after_text, "tool.call-after-text"),
        ("call-lost-after-text,content-and-tool-calls", calls.test_loop, "tool.call-after-text"),
        ("call-lost-after-result", calls.test_loop, "tool.call-after-result"),
        ("call-swallowed-by-reasoning", reasoning.test_call, "tool.call-after-reasoning"),
        ("only-first-call-streamed", tools.test_parallel, "tool.call-after-call"),
        ("only-first-call-streamed", values.test_second_call, "tool.call-after-call"),
        # Where even the simplest call is lost, its shape is not the cause.
        ("call-lost-in-stream", calls.test_no_arguments, "tool.call-delivered"),
        ("call-lost-in-stream", tools.test_many_tools, "tool.call-delivered"),
    ],
)
async def test_a_lost_call_is_named_and_the_model_is_cleared(api, switches, case, rule):
    client = client_in(api, *switches.split(","))
    assert set((await verdict(case, client, True)).split()) - {EMPTY} == {rule}
    assert rules_at("model", client) == set()


async def test_a_whole_call_that_always_ends_the_reasoning_is_lost_in_a_plain_reply_too():
    client = scripted_client("call-swallowed-by-reasoning")
    transmit = client.log.transmit

    async def always_streaming(request, until):  # so that no twin has the call
        return await transmit(replace(request, body=request.params | {"stream": True}), until)

    client.log.transmit = always_streaming
    assert "tool.call-after-reasoning" in await verdict(reasoning.test_call, client, True)


@pytest.mark.parametrize("api", DIALECTS)
@pytest.mark.parametrize("case", [calls.test_single, calls.test_several, calls.test_under_load])
async def test_a_shape_that_was_only_forced_does_not_pass(api, case):
    client = client_in(api, "weak-model")
    assert await verdict(case, client, True) == "inconclusive"
    assert "case.call-forced" in rules_at("info", client)


@pytest.mark.parametrize(("switch", "forced"), [("", False), ("weak-model", True)])
async def test_a_call_is_forced_only_as_a_reported_fallback(switch, forced):
    client = scripted_client(switch)
    assert await verdict(tools.test_no_arguments, client, True) == "pass"
    modes = [reply.asked.tool_choice.mode for reply in client.log.replies]
    assert modes == ["auto", "required"][: 1 + forced]
    assert ("case.call-forced" in rules_at("info", client)) == forced


@pytest.mark.parametrize(
    ("case", "runs"),
    [(calls.test_single, 60), pytest.param(calls.test_single, 2000, marks=pytest.mark.slow)],
)
async def test_a_model_that_calls_at_random_is_not_taken_for_a_server_that_loses_calls(case, runs):
    rng = Random(0)
    before = declining(lambda body: rng.random() < 0.5)
    verdicts = {await verdict(case, scripted_client(before=before), True) for _ in range(runs)}
    assert verdicts == {"pass", "inconclusive"}


async def test_drift_between_the_forms_on_one_wording_is_no_fault():
    def in_stream(body):
        return body.get("stream") and str(body["messages"]).endswith("}.'}]")

    client = scripted_client(before=declining(in_stream))
    assert await verdict(calls.test_single, client, True) == "inconclusive"
    assert not offered_calls(client.log.replies[0])


async def test_an_api_whose_wording_sways_a_weak_model_is_no_fault():
    client = client_in("responses", before=declining(lambda body: "input" in body))
    assert await verdict(calls.test_single, client, False) == "inconclusive"


@pytest.mark.slow
async def test_a_model_that_calls_at_random_under_load_and_alone_is_no_fault():
    rng, verdicts = Random(0), set()
    for _ in range(2):
        client = scripted_client(before=declining(lambda body: rng.random() < 0.3))
        verdicts.add(await verdict(calls.test_under_load, client, True))
    assert verdicts <= {"pass", "inconclusive"}


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("api", "switch", "expected"),
    [
        ("responses", "reasoning-never-surfaced", "reasoning.delivered"),
        ("chat", "reasoning-never-surfaced", "pass"),
        ("responses", "", "pass"),
    ],
)
async def test_reasoning_that_another_api_shows_has_to_arrive(api, switch, expected, stream):
    assert await verdict(reasoning.test_effort, client_in(api, switch), stream) == expected


async def test_a_model_that_reasons_in_no_api_lacks_the_feature():
    def before(body):
        return {key: value for key, value in body.items() if not key.startswith("reasoning")}

    client = client_in("responses", before=before)
    assert await verdict(reasoning.test_effort, client, True) == "unsupported"


async def test_reasoning_that_only_the_bill_shows_is_lost_too():
    def before(body):
        return body | {"input": "Repeat exactly: 6", "reasoning": {"effort": "high"}}

    form = Capabilities(dialect="responses", reasoning_budget=128)
    client = scripted_client("reasoning-never-surfaced", before=before, capabilities=form)
    client.log.send_unjudged = lambda request: client.log.transmit(
        replace(request, path="/x"), None
    )
    assert await verdict(reasoning.test_effort, client, False) == "reasoning.delivered"
    assert "is billed as" in client.log.findings[-1].message


async def test_a_model_that_wraps_its_own_arguments_pays_for_them_and_is_no_fault():
    def wrapping(body):
        [message] = body["messages"]
        if '"name"' not in message["content"]:
            return body
        free = [{"type": "function", "function": {"name": "save"}}]
        wrapped = message["content"].replace("{", '{"name": "save", "arguments": {') + "}"
        return body | {"tools": free, "messages": [message | {"content": wrapped}]}

    client = scripted_client(before=wrapping)
    assert await verdict(calls.test_argument_names, client, False) == "inconclusive"
    assert client.log.replies[0].calls[0].parsed["name"] == "save"


async def test_a_server_that_lets_no_model_think_before_a_forced_call_is_no_fault():
    def before(body):
        return body | {"reasoning_effort": "none" if "tool_choice" in body else "high"}

    client = scripted_client(before=before, capabilities=Capabilities(reasons=True))
    assert await verdict(reasoning.test_forced_call, client, False) == "pass"
    assert len(client.log.replies) == 2


@pytest.mark.parametrize("modes", [[], ["whole-tool-call-in-one-chunk"]])
async def test_a_long_call_in_one_piece_is_only_noted(modes):
    client = scripted_client(*modes)
    assert await verdict(calls.test_long_arguments, client) == "pass"
    assert ("tool.arguments-streamed" in rules_at("info", client)) == bool(modes)


async def test_items_without_ids_are_not_taken_for_one_another():
    client = client_in("responses", "responses-item-ids-missing")
    broken = (await verdict(calls.test_after_text, client, True)).split()
    assert "responses.item-fields" in broken
    assert "responses.phase-kept" not in broken
