"""A rule is suppressed only by a fault that explains what it saw."""

import json

import pytest

from llmconform.harness.reply import Reply
from llmconform.harness.rules import RULES
from llmconform.providers.core.exchange import Request
from llmconform.reports.terminal.rules import explanations
from tests.harness.rules.build import (
    ABSENT,
    OPEN,
    SAY,
    STOP,
    ask,
    bound_to,
    broken,
    call,
    calling,
    chat,
    choice,
    edit,
    embedded,
    envelope,
    error,
    fragments,
    head,
    respond,
    stream,
    tool,
    usage,
)


def last_chunk_without_text(**params):
    pieces = [{"text": "x", "finish_reason": None}, {"finish_reason": "length"}]
    chunks = [envelope("text_completion", choices=[{"index": 0, **piece}]) for piece in pieces]
    body = "".join(f"data: {json.dumps(chunk)}\n\n" for chunk in chunks) + "data: [DONE]\n\n"
    request = Request("/completions", {"model": "m", "prompt": "a", "stream": True, **params})
    return respond(request, body, label="text/event-stream")


TWO_FAULTS = {
    ("schema.content", "logprobs.present"): last_chunk_without_text(logprobs=2),
    ("schema.content", "choice.count"): last_chunk_without_text(n=2),
    ("schema.content", "structured.json"): chat(
        choice([{"type": "text", "text": "No JSON."}]), response_format=bound_to()
    ),
    ("schema.finish-reason", "structured.json"): chat(
        choice("No JSON.", "eos"), response_format=bound_to()
    ),
    ("schema.finish-reason", "tool.strict-arguments"): calling(
        call(arguments='{"unasked": 1}'), finish="eos", tools=[tool(strict=True)]
    ),
    ("schema.choices", "choice.count"): edit(chat(n=2), '"index": 0, ', ""),
    ("schema.usage", "usage.sum"): chat(
        top={"usage": usage(total_tokens=1, prompt_tokens_details="none")}
    ),
    ("schema.entries", "embeddings.dimensions"): edit(
        embedded([0.6, 0.8], dimensions=8), '"object": "embedding", ', ""
    ),
    ("tool-stream.index", "tool.parallel-off"): fragments(
        head(ABSENT, "{}"), head(ABSENT, "{}", id="call_2"), parallel_tool_calls=False
    ),
    ("sse.known-fields", "sse.done"): stream(OPEN, "ping: 1\n\n", SAY, STOP, end=""),
}


@pytest.mark.parametrize("rules", TWO_FAULTS, ids="+".join)
def test_a_fault_does_not_hide_one_that_it_does_not_explain(rules):
    assert set(rules) <= set(broken(TWO_FAULTS[rules]))


def test_the_reference_says_when_a_rule_is_suppressed():
    text = " ".join(explanations([RULES["structured.json"]]).split())
    assert "schema.content (if no text could be read)" in text


@pytest.mark.parametrize(
    ("tool_choice", "message", "generated", "limit", "rules"),
    [
        ("required", "is required, but model did not call a tool", "maybe", 16, ["required"]),
        ("required", "is required, but model did not call a tool", "", None, ["required"]),
        ("required", "is required, but model did not call a tool", "", 16, []),
        ("none", "is none, but model called a tool", "{}", 16, ["none"]),
        ("required", "was fine, and the arguments were not", "{", 16, []),
    ],
)
def test_an_error_that_reports_an_ignored_tool_choice(
    tool_choice, message, generated, limit, rules
):
    body = error(
        message=f"Tool choice {message}", code="tool_use_failed", failed_generation=generated
    )
    request = ask(tools=[tool()], tool_choice=tool_choice, max_tokens=limit)
    assert broken(respond(request, body, 400)) == [f"tool.choice-{name}" for name in rules]


@pytest.mark.parametrize(
    "page", ["<html><style>\n:root{color:red}\n</style>", "<script>x = {\ndata: 1}", "a\n:root{}"]
)
def test_a_page_is_not_read_as_a_stream(page):
    exchange = respond(ask(), page, label="text/html")
    assert not Reply(exchange).streamed
    assert broken(exchange) == ["http.json-body"]
