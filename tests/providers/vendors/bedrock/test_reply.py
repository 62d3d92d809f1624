import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from llmconform.harness.reply import Reply
from llmconform.harness.results import Level
from llmconform.harness.rules import judge
from llmconform.providers import Exchange, create_provider, preset
from llmconform.providers.core.exchange import Failure, FailureKind, Read
from llmconform.providers.http.aws_frames import FrameParser
from tests.providers.fakes import chat
from tests.providers.vendors.bedrock.fake import (
    OPENING,
    converse_reply,
    counts,
    delta,
    ending,
    frame,
    start,
    stop,
)

TOOLS = [{"type": "function", "function": {"name": name}} for name in "fg"]
STREAM = [
    OPENING,
    delta(0, reasoningContent={"text": "Hm."}),
    delta(0, reasoningContent={"signature": "c2ln"}),
    delta(1, reasoningContent={"redactedContent": "AAAA"}),
    delta(2, text="Café."),
    stop(2),
    start(3, toolUse={"toolUseId": "a", "name": "f"}),
    delta(3, toolUse={"input": '{"x":'}),
    start(4, toolUse={"toolUseId": "b", "name": "g"}),
    delta(3, toolUse={"input": "1}"}),
    stop(3),
    delta(4, toolUse={"input": ""}),
    stop(4),
    ending("tool_use"),
]


def translate(request, pieces, **native):
    reads = [Read(at / 10, data) for at, data in enumerate(pieces)]
    exchange = Exchange(request, **{"status": 200, "reads": reads, **native})
    return Reply(create_provider(preset("bedrock")).translate(request, exchange))


def streamed(*pieces, **native):
    request = chat(stream=True, stream_options={"include_usage": True}, tools=TOOLS)
    return translate(request, pieces, **native)


def plain(body, **native):
    return translate(chat(tools=TOOLS), [json.dumps(body).encode()], **native)


def calls(reply):
    return [(call.id, call.name, call.arguments) for call in reply.calls]


def test_a_stream_keeps_its_reasoning_text_calls_and_usage():
    reply = streamed(*STREAM)
    assert (reply.choices[0].reasoning, reply.text) == ("Hm.", "Café.")
    assert calls(reply) == [("a", "f", '{"x":1}'), ("b", "g", "{}")]
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (7, 3)
    assert [finding for finding in judge(reply, sdk=False) if finding.level == Level.MUST] == []


def test_calls_are_numbered_from_zero_whatever_their_blocks():
    deltas = [c["delta"] for e in streamed(*STREAM).events if e.json for c in e.json["choices"]]
    assert [call["index"] for d in deltas for call in d.get("tool_calls", [])] == [0, 0, 1, 0, 1]


def test_each_event_keeps_the_time_of_the_read_that_completed_it():
    text = delta(0, text="Hi")
    assert streamed(OPENING, text[:20], text[20:], ending()).output_times == [0.2]


def test_a_plain_reply_keeps_the_same():
    reply = plain(
        converse_reply(
            {"reasoningContent": {"reasoningText": {"text": "Hm.", "signature": "c2ln"}}},
            {"text": "A"},
            {"citationsContent": {"content": [{"text": "B"}]}},
            {"toolUse": {"toolUseId": "a", "name": "f", "input": {"x": "é"}}},
            reason="tool_use",
        )
    )
    assert (reply.choices[0].reasoning, reply.text) == ("Hm.", "AB")
    assert calls(reply) == [("a", "f", '{"x":"é"}')]
    assert reply.json["choices"][0]["message"]["reasoning_signature"] == "c2ln"


def test_a_tool_that_bedrock_runs_itself_is_left_out_of_a_stream():
    own = start(0, toolUse={"toolUseId": "s", "name": "search", "type": "server_tool_use"})
    reply = streamed(
        OPENING, own, delta(0, toolUse={"input": "{}"}), stop(0), delta(1, text="A"), ending()
    )
    assert (reply.calls, reply.text) == ([], "A")


@pytest.mark.parametrize(
    ("reason", "finish_reason"),
    [
        ("end_turn", "stop"),
        ("stop_sequence", "stop"),
        ("tool_use", "tool_calls"),
        ("max_tokens", "length"),
        ("model_context_window_exceeded", "length"),
        ("guardrail_intervened", "content_filter"),
        ("content_filtered", "content_filter"),
        ("malformed_model_output", None),
        ("malformed_tool_use", None),
        ("a_new_one", "a_new_one"),
    ],
)
def test_stop_reasons(reason, finish_reason):
    for reply in (
        plain(converse_reply({"text": "A"}, reason=reason)),
        streamed(OPENING, ending(reason)),
    ):
        assert reply.finish_reason == finish_reason
        assert reply.error == (None if finish_reason else f"The model stopped with {reason}.")


def test_cached_tokens_count_as_prompt_tokens():
    cached = counts(2, 3) | {
        "cacheReadInputTokens": 10,
        "cacheWriteInputTokens": 5,
        "totalTokens": 20,
    }
    usage = plain(converse_reply({"text": "A"}, usage=cached)).json["usage"]
    assert (usage["prompt_tokens"], usage["total_tokens"]) == (17, 20)
    assert usage["prompt_tokens_details"]["cached_tokens"] == 10


@pytest.mark.parametrize(
    ("status", "name", "message", "expected"),
    [
        (429, "ThrottlingException", "Too many requests.", (429, "ThrottlingException")),
        (403, "AccessDeniedException", "No access to the model.", (403, "AccessDeniedException")),
        (
            403,
            "",
            "The security token included in the request is expired",
            (401, "invalid_api_key"),
        ),
        (
            400,
            "ValidationException",
            "The provided model identifier is invalid.",
            (404, "model_not_found"),
        ),
        (
            400,
            "ValidationException",
            "Input is too long for requested model.",
            (400, "context_length_exceeded"),
        ),
        (424, "ModelErrorException", "The model failed.", (502, "ModelErrorException")),
    ],
)
def test_an_error_before_the_stream_is_an_http_error(status, name, message, expected):
    body = json.dumps({"message": message}).encode()
    reply = streamed(body, status=status, headers={"x-amzn-errortype": f"{name}:http://x"})
    assert (reply.status, reply.json["error"]["code"], reply.error) == (*expected, message)
    assert reply.exchange.headers["content-type"] == "application/json"


@pytest.mark.parametrize(
    ("name", "kind"),
    [
        ("internalServerException", "server_error"),
        ("modelStreamErrorException", "server_error"),
        ("serviceUnavailableException", "server_error"),
        ("throttlingException", "rate_limit_error"),
        ("validationException", "invalid_request_error"),
    ],
)
def test_an_error_during_the_stream_is_its_last_event(name, kind):
    error = frame(name, {"message": "Oh no."}, kind="exception")
    reply = streamed(OPENING, delta(0, text="A") + error + ending())
    assert (reply.text, reply.error, reply.served) == ("A", "Oh no.", False)
    assert reply.events[-1].json["error"]["type"] == kind


def test_a_stream_cut_at_any_byte_never_looks_whole():
    whole = OPENING + delta(0, text="A") + ending()
    for size in range(len(whole)):
        reply = streamed(whole[:size])
        assert reply.exchange.failure.kind == FailureKind.CUT
        assert b"[DONE]" not in reply.exchange.body


def test_a_frame_with_a_bad_checksum_ends_the_stream_and_keeps_what_came_before():
    reply = streamed(
        OPENING + delta(0, text="A") + delta(0, text="B").replace(b'"B"', b'"C"') + ending()
    )
    assert reply.text == "A"
    assert "damaged" in reply.exchange.failure.message


def test_hanging_up_is_not_blamed_on_bedrock():
    failure = Failure(FailureKind.HUNG_UP, "the client hung up")
    assert streamed(OPENING, failure=failure).exchange.failure == failure


@given(st.integers(1, 300))
def test_frames_do_not_depend_on_how_reads_are_split(size):
    data, parser = b"".join(STREAM), FrameParser()
    pieces = [data[at : at + size] for at in range(0, len(data), size)]
    assert [f for piece in pieces for f in parser.feed(piece)] == list(FrameParser().feed(data))
    assert parser.pending == 0


KEYS = ["contentBlockIndex", "delta", "start", "text", "toolUse", "input", "stopReason", "usage"]
JUNK = st.recursive(
    st.none() | st.integers(0, 2) | st.text(max_size=2),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from(KEYS), inner),
    max_leaves=6,
)


@given(
    st.sampled_from(["contentBlockStart", "contentBlockDelta", "messageStop"]), JUNK, st.binary()
)
def test_nothing_that_bedrock_sends_raises(name, junk, noise):
    assert streamed(OPENING, frame(name, junk), noise).exchange.failure
    assert plain(junk).status == 502
