import json
from dataclasses import replace

import pytest

from llmconform.harness.reply import Reply
from llmconform.providers.core.exchange import Read
from tests.data.faults.corpus import exchange
from tests.harness.rules import build as b


@pytest.mark.parametrize(
    "name",
    ["schema-content-is-array", "sse-no-blank-line-between-events", "sse-stream-flag-ignored"],
)
def test_the_text_is_read_despite_a_fault(name):
    reply = Reply(exchange(name, "faulty"))
    assert (reply.text, reply.finish_reason) == ("The sea is calm.", "stop")
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (24, 5)


@pytest.mark.parametrize(
    "name",
    [
        "tools-arguments-object",
        "tools-index-missing",
        "tools-index-starts-at-one",
        "tools-name-repeated",
    ],
)
def test_a_call_is_read_despite_a_fault(name):
    [call] = Reply(exchange(name, "faulty")).calls
    assert (call.id, call.name, call.parsed) == ("call_demoA1", "tide_height", {"harbour": "Oban"})


def test_choices_are_read_in_order_of_index():
    reply = Reply(b.chat(b.choice("second", index=1), b.choice("first", index=0), n=2))
    assert [choice.text for choice in reply.choices] == ["first", "second"]


def test_interleaved_choices_are_kept_apart():
    events = [
        b.chunk(index=index, content=text) for index, text in zip((0, 1, 0, 1), "abcd", strict=True)
    ]
    assert [choice.text for choice in Reply(b.stream(*events, n=2)).choices] == ["ac", "bd"]


def test_reasoning_is_read_wherever_a_vendor_puts_it():
    thinking = [{"type": "thinking", "thinking": [{"type": "text", "text": "c"}]}]
    deltas = (b.chunk(reasoning="a"), b.chunk(reasoning_content="b"), b.chunk(content=thinking))
    [choice] = Reply(b.stream(*deltas, b.SAY)).choices
    assert (choice.reasoning, choice.text) == ("abc", b.TEXT)


def test_usage_is_found_under_x_groq():
    counts = b.usage(completion_tokens_details={"reasoning_tokens": 4})
    usage = Reply(b.stream(b.STOP | {"x_groq": {"usage": counts}})).usage
    assert (usage.completion_tokens, usage.reasoning_tokens) == (9, 4)


def test_output_is_timed_by_the_read_that_completes_its_event():
    events = (b.OPEN, b.chunk(reasoning="Hmm"), b.SAY, b.chunk(tool_calls=[b.head()]), b.STOP)
    reads = []
    for second, event in enumerate(events):
        data = f"data: {json.dumps(event)}\n\n".encode()
        reads += [Read(second, data[:-1]), Read(second + 0.5, data[-1:])]
    reply = Reply(replace(b.stream(), reads=reads))
    assert (reply.output_times, reply.first_answer_at) == ([1.5, 2.5, 3.5], 2.5)


def test_vectors_are_the_same_in_either_encoding():
    assert Reply(b.embedded([0.5, 1], b.packed(0.5, 1))).vectors == [[0.5, 1.0]] * 2


def test_legacy_logprobs_are_read_in_the_chat_format():
    scores = {"tokens": ["a"], "token_logprobs": [-1], "top_logprobs": [{"a": -1, "b": -0.5}]}
    [entry] = Reply(b.legacy("a", scores=scores)).choices[0].logprobs
    assert (entry["token"], entry["logprob"]) == ("a", -1)
    assert [top["token"] for top in entry["top_logprobs"]] == ["b", "a"]


@pytest.mark.parametrize(
    "failed",
    [
        b.respond(b.ask(), b.error(), 400),
        b.respond(b.ask(), {"detail": "No."}, 422),
        b.respond(b.ask(), "No.\n", 502),
        b.respond(b.ask(), {"error": "No."}),
        b.stream(b.OPEN, b.error()),
        b.stream(b.OPEN, 'event: error\ndata: {"message": "No."}\n\n'),
        b.stream(b.OPEN, 'error: {"message": "No."}\n\n'),
        b.stream(b.OPEN, '{"error": {"message": "No."}}\n'),
    ],
)
def test_an_error_is_found_in_any_form(failed):
    assert (Reply(failed).error, Reply(failed).served) == ("No.", False)


def test_a_stream_is_served_if_we_hung_up_but_not_if_it_just_stopped():
    assert Reply(b.cut(b.stream(), 300, "hung-up")).served
    assert Reply(b.stream(end="")).served
    assert not Reply(b.cut(b.stream(), 300)).served
