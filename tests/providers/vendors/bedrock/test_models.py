"""The families of models on Bedrock, each against the stand-in with that family's habits."""

import pytest

from llmconform.providers import ApiError
from llmconform.providers.vendors.bedrock.request import converse_request
from llmconform.suites.inputs.builders import tool_turn, user
from llmconform.suites.inputs.prompts import TIME, time_call
from tests.providers.fakes import chat
from tests.providers.vendors.bedrock.fake import CLAUDE, LLAMA


def thinking(model, **params):
    body = converse_request(chat(model=model, reasoning_effort="high", **params)).body
    return body["additionalModelRequestFields"]["thinking"]


@pytest.mark.parametrize(
    ("name", "way"),
    [
        ("3-7-sonnet-20250219-v1:0", "enabled"),
        ("sonnet-4-20250514-v1:0", "enabled"),
        ("opus-4-1-20250805-v1:0", "enabled"),
        ("opus-4-6-v1", "enabled"),
        ("sonnet-4-6", "enabled"),
        ("opus-4-7", "adaptive"),
        ("opus-4-10-v1:0", "adaptive"),
        ("opus-5", "adaptive"),
    ],
)
def test_each_claude_is_asked_to_think_in_its_own_way(name, way):
    assert thinking(f"us.anthropic.claude-{name}")["type"] == way


def test_a_thinking_budget_stays_under_the_limit_or_is_refused():
    budgets = [thinking(CLAUDE, max_tokens=n)["budget_tokens"] for n in (1025, 2000, 9000)]
    assert budgets == [1024, 1500, 4096]
    with pytest.raises(ApiError, match="1024 or less"):
        thinking(CLAUDE, max_tokens=1024)


def test_llamas_turns_are_split_with_nothing_lost():
    history = [user("When?"), *tool_turn([time_call()], "14:05", "Wait."), user("Thanks.")]
    turns = converse_request(chat(history, model=LLAMA, tools=[TIME])).body["messages"]
    blocks = [block.get("text") or next(iter(block)) for t in turns for block in t["content"]]
    assert blocks == ["When?", "Wait.", "(empty)", "toolUse", "toolResult", "(empty)", "Thanks."]
    assert [turn["role"] for turn in turns] == ["user", "assistant"] * 3 + ["user"]
