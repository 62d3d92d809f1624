"""What the checks of delivery and of state make of faulty servers, and of weak models."""

import json
from itertools import count

import pytest

from llmconform.harness.sending.capabilities import Capabilities
from llmconform.providers.core.exchange import Read
from llmconform.suites import test_delivery as delivery
from llmconform.suites import test_state as state
from llmconform.suites.checks.prompt_delivery import check_recall
from llmconform.suites.inputs.builders import system, user
from llmconform.suites.inputs.prompts import FACT, QUESTION
from tests.support.scripted_client import scripted_client, verdict

IN_SYSTEM = [system(FACT), user(QUESTION)]


def editing(edit):
    def after(exchange):
        edit(body := json.loads(exchange.body), exchange.request.params)
        exchange.reads = [Read(0.0, json.dumps(body).encode())]

    return after


def messages_of(client, rule):
    return [finding.message for finding in client.log.findings if finding.rule == rule]


@pytest.mark.parametrize(
    ("fault", "role", "rule", "place"),
    [
        ("result-parts-not-rendered", "result", "prompt.complete", "only part of a tool result"),
        ("result-parts-only-counted", "result", "prompt.recalled", "only part of a tool result"),
        ("system-first-part-dropped", "system", "prompt.complete", "first of three parts of a sys"),
    ],
)
async def test_a_finding_names_the_form_and_the_role(fault, role, rule, place):
    client = scripted_client(fault)
    assert await verdict(delivery.test_parts, client, False, role) == rule
    [message] = messages_of(client, rule)
    assert place in message


@pytest.mark.parametrize(
    ("switches", "is_found"),
    [(["prompt-system-dropped"], True), (["weak-model"], False), ([], False)],
)
async def test_without_usage_only_a_model_that_recalls_is_a_witness(switches, is_found):
    client = scripted_client(*switches, after=editing(lambda body, _: body.pop("usage")))
    await verdict(check_recall, client, IN_SYSTEM)
    assert bool(messages_of(client, "prompt.recalled")) == is_found
    assert messages_of(client, "prompt.complete") == []


async def test_a_model_that_reads_a_role_but_never_quotes_it_is_no_witness():
    def keep_secret(body, request):
        if len(messages := request["messages"]) > 1:
            body["choices"][0]["message"]["content"] = str(len(messages[0]["content"]))

    client = scripted_client(after=editing(keep_secret))
    await verdict(check_recall, client, IN_SYSTEM)
    assert {finding.rule for finding in client.log.findings} == {"model.follows-prompt"}


@pytest.mark.parametrize("reads_question", [False, True])
async def test_a_model_with_one_answer_to_a_whole_conversation_is_no_witness(reads_question):
    def stuck(body, request):
        *earlier, last = request["messages"]
        if earlier and not (reads_question and "code word is" in last["content"]):
            said = {"role": "assistant", "content": "OK.", "refusal": None}
            body["choices"][0] |= {"finish_reason": "stop", "message": said}

    client = scripted_client(after=editing(stuck))
    await verdict(delivery.test_tool_history, client, False, "arguments")
    assert {finding.rule for finding in client.log.findings} == {"model.follows-prompt"}


@pytest.mark.parametrize(
    ("switches", "expected"),
    [
        (["past-thinking-becomes-text"], "prompt.reasoning-apart"),
        (["past-thinking-becomes-text", "weak-model"], "inconclusive"),
        ([], "pass"),
    ],
)
async def test_past_thinking_as_text_needs_both_witnesses(switches, expected):
    client = scripted_client(*switches, capabilities=Capabilities(dialect="messages"))
    assert await verdict(delivery.test_past_reasoning, client, False) == expected


async def test_past_reasoning_between_markers_is_no_fault():
    def render(body):
        first, turn, last = body["messages"]
        if thought := turn.get("reasoning_content"):
            turn = {"role": "assistant", "content": f"<think>{thought}</think>{turn['content']}"}
        return body | {"messages": [first, turn, last]}

    client = scripted_client(before=render)
    assert await verdict(delivery.test_past_reasoning, client, False) == "pass"


async def test_a_stale_word_is_traced_and_is_not_taken_for_a_failed_repeat():
    client = scripted_client("stale-word-from-last-conversation")
    assert await verdict(state.test_repeat, client, True) == "pass"
    assert await verdict(state.test_shared_system_prompt, client, True) == "state.no-stale-text"


@pytest.mark.parametrize("case", [state.test_repeat, state.test_shared_system_prompt])
async def test_replies_that_only_differ_are_no_fault(case):
    numbers = count()

    def drift(body, _):
        body["choices"][0]["message"]["content"] = f"Take {next(numbers)}"

    assert await verdict(case, scripted_client(after=editing(drift)), False) == "pass"


async def test_a_repeat_is_named_even_if_an_earlier_run_filled_the_cache():
    seen = set()

    def empty_if_seen(body, request):
        if (prompt := repr(request["messages"])) in seen:
            body["choices"][0]["message"]["content"] = ""
        seen.add(prompt)

    for _ in range(2):
        client = scripted_client(after=editing(empty_if_seen))
        assert "state.repeat-answered" in await verdict(state.test_repeat, client, False)
