"""Real Converse traffic, compared with what botocore itself reads from the same bytes."""

import json

import pytest
from botocore.eventstream import EventStreamBuffer

from llmconform.harness.reply import Reply
from llmconform.harness.results import Level
from llmconform.harness.rules import judge
from llmconform.providers import Exchange, Request
from llmconform.providers.apis import CHAT
from llmconform.providers.core.exchange import load_exchange
from llmconform.providers.vendors.bedrock.reply import as_openai, is_converse, openai_request
from llmconform.providers.vendors.bedrock.request import converse_request
from tests.providers.fakes import chat


@pytest.fixture(scope="module")
def replies(shared):
    lines = (shared / "traffic" / "bedrock.jsonl").read_bytes().splitlines()
    return [Reply(as_openai(load_exchange(json.loads(line)))) for line in lines]


def content_and_usage(native):
    """Returns the content blocks and the usage of a plain or streamed reply."""
    if not native.request.path.endswith("stream"):
        body = json.loads(native.body)
        return body["output"]["message"]["content"], body["usage"]
    buffer, blocks = EventStreamBuffer(), {}
    buffer.add_data(native.body)
    events = [json.loads(message.payload) for message in buffer]
    for event in (event for event in events if "contentBlockIndex" in event):
        block = blocks.setdefault(event["contentBlockIndex"], event.get("start", {}))
        change = event.get("delta", {})
        block["text"] = block.get("text", "") + change.get("text", "")
        block["json"] = block.get("json", "") + change.get("toolUse", {}).get("input", "")
    for block in blocks.values():
        if "toolUse" in block:
            block["toolUse"]["input"] = json.loads(block["json"] or "{}")
    return list(blocks.values()), events[-1]["usage"]


def test_text_calls_and_token_counts_are_intact(replies):
    served = [reply for reply in replies if reply.exchange.native.status == 200]
    assert (len(replies), len(served)) == (377, 363)
    for reply in served:
        blocks, usage = content_and_usage(reply.exchange.native)
        texts = [t for b in blocks for t in b.get("citationsContent", {}).get("content", [b])]
        uses = [b["toolUse"] for b in blocks if "toolUse" in b]
        assert reply.served, reply.exchange.id
        assert reply.text == "".join(block.get("text", "") for block in texts)
        assert [(call.id, call.name, call.parsed) for call in reply.calls] == [
            (use["toolUseId"], use["name"], use["input"])
            for use in uses
            if use.get("type") != "server_tool_use"
        ]
        assert reply.usage.completion_tokens == usage["outputTokens"]
        assert reply.usage.prompt_tokens == usage["totalTokens"] - usage["outputTokens"]


def test_errors_keep_their_message(replies):
    refused = [reply for reply in replies if reply.exchange.native.status != 200]
    assert len(refused) == 14
    for reply in refused:
        assert 400 <= reply.status < 500
        assert reply.error == json.loads(reply.exchange.native.body)["message"]


@pytest.mark.slow
def test_only_the_two_true_faults_break_a_must_rule(replies):
    broken = {
        (reply.exchange.id[-6:], finding.rule)
        for reply in replies
        for finding in judge(reply)
        if finding.level == Level.MUST
    }
    assert broken == {("fd8b9c", "choice.stop-sequence"), ("9aec37", "tool.choice-required")}


def test_a_tool_that_bedrock_runs_itself_is_not_the_clients_call(replies):
    [reply] = [reply for reply in replies if reply.exchange.id.endswith("dd5573")]
    assert b"server_tool_use" in reply.exchange.native.body
    assert (reply.calls, reply.finish_reason) == ([], "stop")


def test_every_recorded_request_reads_as_a_valid_openai_one(replies):
    for reply in replies:
        CHAT.validate(reply.request)


def test_reading_a_request_undoes_its_translation():
    function = {"name": "f", "strict": True, "parameters": {"type": "object"}}
    call = {"id": "a", "type": "function", "function": {"name": "f", "arguments": '{"x": 1}'}}
    request = chat(
        [
            {"role": "system", "content": [{"type": "text", "text": "Be brief."}]},
            {"role": "user", "content": [{"type": "text", "text": "Go."}]},
            {"role": "assistant", "content": None, "tool_calls": [call]},
            {"role": "tool", "tool_call_id": "a", "content": "Done."},
        ],
        model="arn:aws:bedrock:us-east-1:1:inference-profile/x",
        max_tokens=5,
        temperature=0,
        stop=["."],
        tools=[{"type": "function", "function": function}],
        tool_choice={"type": "function", "function": {"name": "f"}},
    )
    assert openai_request(converse_request(request)) == request


@pytest.mark.parametrize("body", [None, [], {"messages": 1, "toolConfig": {"tools": [3]}}])
def test_a_misshapen_recording_is_still_read(body):
    native = Exchange(Request("/model/m/converse", body), status=200)
    assert is_converse(native)
    assert as_openai(native).status == 502
