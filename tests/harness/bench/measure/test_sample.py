"""Each test is a measuring mistake that a benchmark tool has shipped."""

import json

import pytest

from llmconform.harness.bench.load.record import Record
from llmconform.harness.bench.measure.sample import gaps, measure
from llmconform.harness.bench.workload.requests import Workload
from llmconform.harness.reply import Reply
from llmconform.providers.core.exchange import Exchange, Failure, FailureKind, Read
from tests.support.raw_server import DONE, FINISH, ROLE, TOKEN, event, usage

THOUGHT = event({"reasoning_content": "Hm"})


def reply_of(timeline, status=200, failure=None):
    """Returns a reply. `timeline` maps milliseconds to the bytes that arrived then."""
    reads = [Read(ms / 1000, data) for ms, data in timeline.items()]
    return Reply(Exchange(Workload().request(0), status, {}, reads, failure))


def measured(timeline, *, due=0.0, from_schedule=False, **exchange):
    reply = reply_of(timeline, **exchange)
    record = Record(reply.exchange, sent=0.0, ended=max(timeline) / 1000, due=due)
    return measure(reply, record, from_schedule=from_schedule)


def ending(tokens, **details):
    return FINISH + usage(tokens, **details) + DONE


def test_the_role_chunk_is_not_the_first_token():
    assert measured({1: ROLE, 100: TOKEN, 110: TOKEN + ending(2)}).ttft_ms == 100


def test_time_per_token_leaves_out_the_wait_for_the_first():
    assert measured({500: TOKEN, 510: TOKEN, 520: TOKEN + ending(3)}).tpot_ms == 10


def test_reasoning_is_the_first_token_but_not_the_first_answer():
    sample = measured({100: THOUGHT, 110: THOUGHT, 120: TOKEN + ending(3)})
    assert (sample.ttft_ms, sample.first_answer_ms, sample.tpot_ms) == (100, 120, 10)


def test_hidden_reasoning_is_not_credited_to_the_visible_tokens():
    details = {"completion_tokens_details": {"reasoning_tokens": 200}}
    sample = measured({2000: TOKEN, 2010: TOKEN, 2020: TOKEN + ending(203, **details)})
    assert (sample.tpot_ms, sample.output_tokens) == (10, 203)


def test_a_reply_that_is_all_hidden_reasoning_is_empty():
    sample = measured(
        {1: ROLE, 900: ending(90, completion_tokens_details={"reasoning_tokens": 90})}
    )
    assert (sample.error, sample.ttft_ms, sample.latency_ms) == ("empty", None, None)


def test_a_chunk_may_hold_several_tokens():
    four = event({"content": " a b c d"})
    timeline = {100: TOKEN, 140: four, 180: four + ending(9)}
    sample = measured(timeline)
    assert (sample.chunks, sample.output_tokens, sample.tpot_ms) == (3, 9, 10)
    assert list(gaps(reply_of(timeline))) == [4000, 4000]


def test_usage_is_believed_over_the_text():
    sample = measured({100: event({"content": "x" * 400}), 110: TOKEN + ending(2)})
    assert (sample.output_tokens, sample.tokens_estimated) == (2, False)


@pytest.mark.parametrize("counts", [b"", usage(0), usage(10**400)], ids=["none", "zero", "absurd"])
def test_without_usage_a_tool_call_is_estimated_and_not_taken_for_the_limit(counts):
    piece = event({"tool_calls": [{"index": 0, "function": {"arguments": "abcd"}}]})
    sample = measured({100: piece, 110: piece, 120: piece + FINISH + counts + DONE})
    assert (sample.output_tokens, sample.tokens_estimated, sample.tpot_ms) == (3, True, 10)


def test_a_late_usage_chunk_does_not_extend_the_latency():
    assert measured({100: TOKEN, 110: TOKEN, 900: ending(2)}).latency_ms == 110


def test_one_chunk_has_no_time_per_token():
    assert measured({100: event({"content": "all at once"}) + ending(3)}).tpot_ms is None


def test_a_rate_counts_the_wait_since_the_request_was_due():
    timeline = {100: TOKEN, 110: TOKEN + ending(2)}
    late = measured(timeline, due=-0.25, from_schedule=True)
    assert (late.ttft_ms, late.latency_ms, late.send_lag_ms, late.tpot_ms) == (350, 360, 250, 10)
    assert measured(timeline, due=-0.25).ttft_ms == 100


ERROR = json.dumps({"error": {"message": "Out of memory."}}).encode()
FAILURES = {
    "an error in the stream": ("in-band", {5: TOKEN + b"data: %b\n\n" % ERROR + DONE}, {}),
    "an error with status 200": ("in-band", {5: ERROR}, {}),
    "an aborted generation": ("in-band", {5: TOKEN + event({}, "abort") + DONE}, {}),
    "a stream that just stops": ("cut", {5: TOKEN}, {}),
    "a timeout": ("timeout", {5: TOKEN}, {"failure": Failure(FailureKind.TIMEOUT, "")}),
    "a rate limit": ("http-429", {5: ERROR}, {"status": 429}),
    "a web page": ("unreadable", {5: b"<html>Welcome</html>"}, {}),
    "deep JSON": ("unreadable", {5: b"data: %b\n\n" % (b"[" * 99999) + ending(1)}, {}),
    "a filtered reply": ("refused", {5: TOKEN + event({}, "content_filter") + DONE}, {}),
    "a refusal": ("refused", {5: event({"refusal": "No."}) + ending(1)}, {}),
    "no output": ("empty", {5: ROLE + ending(0)}, {}),
}


@pytest.mark.parametrize("name", FAILURES)
def test_a_failure_is_never_a_fast_success(name):
    kind, timeline, exchange = FAILURES[name]
    sample = measured(timeline, **exchange)
    assert sample.error == kind
    assert (sample.ttft_ms, sample.latency_ms, sample.output_tokens) == (None, None, None)
