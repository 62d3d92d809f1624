from dataclasses import replace

import pydantic
import pytest

from llmconform.harness.reply import Reply
from llmconform.harness.results import Finding, Level
from llmconform.harness.rules import RULES, judge
from llmconform.harness.rules.core import scopes
from llmconform.harness.rules.sdk import add_sdk_results, message_difference, replay
from llmconform.suites import test_sdk as cases
from tests.data.faults.corpus import exchange
from tests.harness.rules.build import (
    ABSENT,
    ARGUMENTS,
    broken,
    chat,
    choice,
    chunk,
    fragments,
    head,
    more,
    saying,
    stream,
)
from tests.harness.rules.faulty import FAULTY
from tests.harness.rules.legal import LEGAL
from tests.harness.rules.messages import examples as messages
from tests.support.scripted_client import scripted_client, verdict

JSON_RULE = "structured.json"
CHATS = {name for name, legal in LEGAL.items() if scopes.chats(Reply(legal))}


class Port(pydantic.BaseModel):
    harbour: str


@pytest.mark.parametrize(
    "answer", [saying, lambda text: chat(choice(text))], ids=["stream", "plain"]
)
def test_the_sdk_parses_into_a_model_or_says_why_not(answer):
    parsed = replay(Reply(answer(ARGUMENTS)), response_format=Port)
    assert parsed.completion.choices[0].message.parsed == Port(harbour="Oban")
    refused = replay(Reply(answer("{}")), response_format=Port)
    assert isinstance(refused.error, pydantic.ValidationError)


@pytest.mark.parametrize("name", sorted(CHATS - {"streamed-custom-call"}))
def test_the_sdk_reads_a_legal_reply(name):
    reply = Reply(LEGAL[name])
    assert (replay(reply).completion.choices[0].message.content or "") == reply.text


def test_the_sdk_is_quoted_on_a_fault_in_the_middle_of_a_long_stream():
    filler = [more(" ")] * 500
    long_stream = fragments(head(), *filler, more(function=ABSENT), *filler, more())
    [finding] = judge(Reply(long_stream))
    assert finding.event == 503
    assert finding.sdk == "raises AssertionError: assert tool_call_delta.function is not None"


def test_the_sdks_refusal_to_parse_a_cut_answer_is_not_blamed_on_a_finding():
    [finding] = judge(Reply(saying("<think>", finish="length")))
    assert finding.sdk is None


@pytest.mark.parametrize(
    ("name", "quote"),
    [
        ("stream-role-repeated", 'silently returns the role "assistantassistant'),
        ("stream-role-never-sent", "silently returns the role null"),
        ("stream-finish-reason-twice", 'silently returns the finish_reason "stop"'),
        ("errors-midstream-unknown-sse-field", "silently returns the finish_reason null"),
        ("tools-index-missing", "raises TypeError"),
        ("tools-index-starts-at-one", "raises IndexError"),
        ("tools-name-repeated", 'silently returns a call with the function.name "tide_heighttide'),
        ("tools-arguments-empty-string", 'silently returns the arguments "", which json.loads'),
        ("sse-no-blank-line-between-events", "raises AssertionError: assert"),
        ("usage-chunk-missing", "silently returns no usage"),
    ],
)
def test_the_finding_quotes_what_the_sdk_does(name, quote):
    [finding] = judge(Reply(exchange(name, "faulty")))
    assert finding.sdk.startswith(quote)


def test_a_fault_that_the_sdk_survives_quotes_nothing():
    [finding] = judge(Reply(exchange("sse-done-missing", "faulty")))
    assert finding.sdk is None


@pytest.mark.parametrize("name", ["signed-thinking", "call-with-one-empty-fragment"])
def test_anthropics_sdk_reads_a_legal_stream_as_we_do(name):
    reply = Reply(messages.LEGAL[name])
    assert message_difference(reply, replay(reply).completion) is None


@pytest.mark.parametrize(
    ("rule", "quote"),
    [
        ("messages.block-index", "raises IndexError"),
        ("messages.delta-fits-block", 'silently returns the thinking ""'),
        ("messages.input-json", "silently returns a call with the input"),
    ],
)
def test_the_finding_quotes_what_anthropics_sdk_does(rule, quote):
    [finding] = judge(Reply(messages.FAULTY[rule][0]))
    assert finding.sdk.startswith(quote)


def quotes(exchange):
    return {f.rule: f.sdk for f in judge(Reply(exchange), each_fault=True) if f.sdk}


@pytest.mark.parametrize("changes_at", range(1, 4))
def test_an_index_error_goes_to_the_order_of_the_choices_wherever_the_id_changes(changes_at):
    chunks = [chunk(index=index, role="assistant", content="Calm.") for index in (1, 0)]
    chunks += [chunk("stop", index) for index in (0, 1)]
    chunks[changes_at:] = [one | {"id": "c2"} for one in chunks[changes_at:]]
    exchange = stream(*chunks, n=2)
    assert "stream.same-id" in broken(exchange)
    [(rule, quote)] = quotes(exchange).items()
    assert rule == "stream.choices-open-in-order"
    assert quote.startswith("raises IndexError")


@pytest.mark.parametrize(
    "exchange",
    [each for group in FAULTY.values() for each in group if each.request.streamed],
)
def test_a_fault_that_the_sdk_reads_past_never_takes_the_quote_of_another(exchange):
    reply = Reply(exchange)
    findings = judge(reply)
    harmless = [
        Finding("tool.choice-named", Level.MUST, "", event=event)
        for event in (None, *range(1, len(reply.events) + 1))
    ]
    assert add_sdk_results(reply, harmless + findings) == harmless + findings


@pytest.mark.parametrize("streamed", [False, True])
async def test_the_helpers_own_rule_is_broken_only_where_no_other_names_the_cause(
    streamed, monkeypatch
):
    fault = "structured-markdown-fence"
    assert await verdict(cases.test_pydantic_format, scripted_client(fault), streamed) == JSON_RULE
    monkeypatch.setitem(RULES, JSON_RULE, replace(RULES[JSON_RULE], check=lambda reply: None))
    unexplained = await verdict(cases.test_pydantic_format, scripted_client(fault), streamed)
    assert unexplained == "sdk.helpers"
