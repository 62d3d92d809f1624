"""A MUST means that a mainstream client fails, and a legal reply breaks nothing."""

from dataclasses import replace

import pytest

from llmconform.harness.proxy.tally import RouteTally
from llmconform.harness.reply import Reply
from llmconform.harness.results import CaseResult, Outcome
from llmconform.harness.rules import judge
from llmconform.harness.verdict.rejudge import Judged
from llmconform.harness.verdict.summary import broken_rules
from llmconform.providers.core.exchange import Expect, Request
from llmconform.reports.terminal.judge import RuleCounts
from tests.harness.rules import faulty_responses as responses
from tests.harness.rules.build import (
    ABSENT,
    ARGUMENTS,
    OPEN,
    SCHEMA,
    STOP,
    ask,
    bound_to,
    call,
    calling,
    chat,
    choice,
    chunk,
    envelope,
    error,
    listed,
    model,
    respond,
    scored,
    stream,
    token,
    tool,
)
from tests.harness.rules.messages import build as messages

FLAT = {"object": "error", "message": "No.", "type": "BadRequestError", "param": None, "code": 400}
FORMAT = {"format": {"type": "json_schema", "name": "s", "schema": SCHEMA, "strict": True}}
GARBLED = ARGUMENTS + ', "required": ["harbour"]}'
STRICT_TOOLS = [messages.TOOLS[0] | {"strict": True}]
BLANK_BLOCK = [messages.opened(messages.text("")), messages.closed()]


def levels(exchange):
    findings = judge(Reply(exchange), sdk=False, each_fault=True)
    return [(finding.rule, finding.level) for finding in findings if finding.level.is_fault]


def refused(request, body, status):
    return replace(respond(request, body, status), expect=Expect.REFUSED)


def raw(body):
    return Request("/chat/completions", raw=body)


def legacy_stream(*ids):
    choice = {"index": 0, "text": " up", "finish_reason": None}
    choices = [*[choice] * (len(ids) - 1), choice | {"finish_reason": "stop"}]
    chunks = (
        envelope("text_completion", id=id, choices=[one])
        for id, one in zip(ids, choices, strict=True)
    )
    request = Request("/completions", {"model": "m", "prompt": "Tide", "stream": True})
    return replace(stream(*chunks), request=request)


def ending_as_completed(**response):
    def change(events):
        events[-1]["type"] = "response.completed"
        events[-1]["response"].update(response)

    return responses.streamed(change, reason="length")


@pytest.mark.parametrize(
    ("rule", "exchange"),
    [
        ("error.envelope", respond(ask(), FLAT, 400)),
        ("error.envelope", refused(raw(b'{"\xff": 1}'), {"detail": "Cannot parse."}, 400)),
        ("error.invalid-gets-4xx", refused(raw(b"[]"), error(), 500)),
        ("error.invalid-gets-4xx", refused(raw(b""), error(), 500)),
        ("messages.error-envelope", messages.refused(type=ABSENT)),
        ("responses.terminal-status", ending_as_completed()),
        ("messages.call-input", messages.call_stream(*messages.called(ARGUMENTS, input=ABSENT))),
        (
            "responses.annotations",
            responses.streamed(responses.at("part.added", "part", annotations=...)),
        ),
        ("schema.entries", listed(model(owned_by=ABSENT))),
        (
            "responses.final-output",
            responses.streamed(responses.at("completed", "response", "output", 0, id="msg_2")),
        ),
        ("messages.input-json", messages.call_stream(*messages.called(GARBLED))),
        ("stream.same-id", legacy_stream("a", "b")),
        ("logprobs.top-count", scored(token(top=[-0.1, -3]))),
    ],
)
def test_what_the_sdks_survive_is_a_should(rule, exchange):
    assert levels(exchange) == [(rule, "should")]


@pytest.mark.parametrize(
    ("rule", "exchange"),
    [
        ("error.invalid-gets-4xx", refused(ask(messages=[]), error(), 500)),
        ("responses.terminal-status", ending_as_completed(incomplete_details=None)),
        ("responses.terminal-status", ending_as_completed(status="in_progress")),
        ("messages.call-input", messages.call_stream(*messages.called(input=ABSENT))),
        ("messages.call-input", messages.calling(messages.use(input=ABSENT))),
        (
            "responses.annotations",
            responses.written(responses.field("output", 0, "content", 0, annotations=...)),
        ),
        ("schema.entries", listed(model(id=ABSENT))),
        (
            "responses.final-output",
            responses.calling(
                responses.at("completed", "response", "output", 0, call_id="call_2"), stream=True
            ),
        ),
        ("messages.input-json", messages.call_stream(*messages.called(ARGUMENTS[:-1]))),
        (
            "messages.input-json",
            messages.call_stream(*messages.called(GARBLED), tools=STRICT_TOOLS),
        ),
        ("stream.same-id", stream(OPEN, chunk(content="Calm.", top={"id": "c2"}), STOP)),
        ("logprobs.top-count", scored(token(), top_logprobs=2)),
    ],
)
def test_the_other_ways_of_breaking_those_rules_are_musts(rule, exchange):
    assert levels(exchange) == [(rule, "must")]


def test_a_lowered_breach_hides_no_must():
    called = messages.called('{"harbour":7}', input=ABSENT)
    exchange = messages.call_stream(*called, tools=STRICT_TOOLS)
    assert levels(exchange) == [
        ("tool.strict-arguments", "must"),
        ("messages.call-input", "should"),
    ]


@pytest.mark.parametrize(
    ("finish", "rules"), [("length", []), ("tool_calls", ["tool.strict-arguments"])]
)
def test_a_cut_call_whose_json_the_server_closed_is_not_held_to_its_schema(finish, rules):
    exchange = calling(call(arguments="{}"), finish=finish, tools=[tool(strict=True)])
    assert [rule for rule, _ in levels(exchange)] == rules


def test_a_call_before_the_cut_one_is_held_to_its_schema():
    calls = call(arguments="{}"), call(arguments="{}", id="call_2")
    exchange = calling(*calls, finish="length", tools=[tool(strict=True)])
    assert levels(exchange) == [("tool.strict-arguments", "must")]


def test_a_breach_within_a_keyword_names_that_keyword():
    schema = {"allOf": [{"enum": ["a", "b"]}, {"enum": ["b"]}]}
    [finding] = judge(Reply(chat(choice('"a"'), response_format=bound_to(schema))))
    assert finding.message.endswith("against enum), within allOf")


def test_a_must_is_shown_and_counted_though_a_should_of_its_rule_came_first():
    exchanges = [ending_as_completed(), ending_as_completed(status="in_progress")]
    tally, counts = RouteTally("it", "traffic/responses"), RuleCounts()
    for size, reply in enumerate(map(Reply, exchanges)):
        tally.add(reply, judge(reply))
        counts.add(Judged(reply.exchange.id, judge(reply), size))
    result = CaseResult("it", "a", Outcome.FAIL, findings=list(tally.findings.values()))
    assert [rule.level for rule in broken_rules([result], lambda _: None)] == ["must"]
    assert "MUST   A stream's closing event contradicts its status" in counts.text()


def answering(*texts, phases=(), **params):
    """Builds a response with a message for each text."""

    def change(response):
        [message] = response["output"]
        response["output"] = [
            message | {"id": f"msg_{n}", "content": [message["content"][0] | {"text": text}]}
            for n, text in enumerate(texts)
        ]
        for item, phase in zip(response["output"], phases, strict=False):
            item["phase"] = phase

    return responses.written(change, text=FORMAT, **params)


@pytest.mark.parametrize(
    ("exchange", "rules"),
    [
        (answering(ARGUMENTS, ARGUMENTS), []),
        (answering(ARGUMENTS, ARGUMENTS[:9], reason="length"), []),
        (answering("Let me see.", ARGUMENTS, phases=["commentary", "final_answer"]), []),
        (answering(ARGUMENTS, "Done."), ["structured.json"]),
        (answering(ARGUMENTS[:9], ARGUMENTS[9:]), ["structured.json"]),
        (answering(ARGUMENTS, "{}"), ["structured.strict-schema"]),
        (answering("{}", ARGUMENTS[:9], reason="length"), ["structured.strict-schema"]),
    ],
)
def test_each_message_of_a_response_is_held_to_the_schema_by_itself(exchange, rules):
    assert [rule for rule, _ in levels(exchange)] == rules


def test_two_streamed_messages_may_each_hold_the_json():
    def write(writer):
        writer.text(ARGUMENTS)

    exchange = responses.streamed(output=[write, responses.think, write], text=FORMAT)
    assert Reply(exchange).text == ARGUMENTS * 2
    assert levels(exchange) == []


def test_a_blank_answer_may_be_streamed_as_a_text_block_with_no_delta():
    assert levels(messages.stream(*BLANK_BLOCK)) == []


def test_such_a_block_is_no_answer_if_many_tokens_were_spent():
    ending = messages.ending(usage=messages.usage(output_tokens=40))
    exchange = messages.events(messages.start(), *BLANK_BLOCK, ending, messages.STOP)
    assert levels(exchange) == [("finish.stop-has-output", "should")]


def test_an_empty_answer_is_no_must_though_it_is_an_empty_block():
    exchange = messages.plain(messages.message(messages.text("")))
    assert set(levels(exchange)) == {
        ("messages.text-not-empty", "should"),
        ("finish.stop-has-output", "should"),
    }


def test_an_empty_text_block_before_a_call_is_still_a_fault():
    exchange = messages.call_stream(*BLANK_BLOCK, *messages.called(ARGUMENTS, index=1))
    assert levels(exchange) == [("messages.text-not-empty", "must")]


@pytest.mark.parametrize(
    ("key", "path"),
    [("weight_versions", "metadata.weight_versions"), ("a\n", "metadata.a\\n")],
)
def test_a_wrong_value_in_a_free_form_object_is_placed_by_its_key(key, path):
    [finding] = judge(Reply(chat(top={"metadata": {"version": "1", key: [1]}})))
    assert (finding.path, finding.fault) == (path, "metadata")
    assert finding.message == f"expected {path} to be a string, got [1]"
