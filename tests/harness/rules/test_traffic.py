"""Runs the rules on real recordings."""

from collections import Counter

import pytest

from llmconform.harness.verdict.rejudge import Judged, judge_path


def gating_rules(path):
    judged = list(judge_path(path))
    assert all(isinstance(item, Judged) for item in judged)
    assert len(judged) == path.read_bytes().count(b"\n")
    return Counter(f.rule for item in judged for f in item.findings if f.gates(strict=True))


def test_openai_breaks_no_must_or_should_rule(shared):
    assert gating_rules(shared / "traffic/openai.jsonl") == {}


@pytest.mark.slow
def test_anthropic_breaks_no_must_or_should_rule(shared):
    assert gating_rules(shared / "traffic/messages.jsonl") == {}


@pytest.mark.slow
def test_openais_responses_break_only_what_they_broke_in_early_2025(shared):
    early = {"responses.sequence-number": 6, "responses.usage-nonzero": 1}
    assert gating_rules(shared / "traffic/responses.jsonl") == early


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "known"),
    [
        ("groq", {"schema.content-key": 43, "tool.arguments-not-empty": 2, "stream.same-id": 1}),
        ("others-dialects", {"responses.final-output": 27, "responses.same-id": 2}),
        ("others", {"tool.type": 33, "stream.role-once": 27, "structured.json": 1}),
    ],
)
def test_other_providers_show_their_known_deviations(shared, name, known):
    assert gating_rules(shared / f"traffic/{name}.jsonl").items() >= known.items()
