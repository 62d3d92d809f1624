"""One fault counts once, against the feature that it belongs to."""

import pytest

from llmconform.harness.results import CaseResult, Finding, Level, Outcome, decide_outcome
from llmconform.reports.model.features import feature_reports, keyword_matrix

CASES = {
    "chat/a[plain]": [],
    "chat/a[stream]": [],
    "streaming/a": [],
    **{f"tools/{n}[{form}]": ["tools"] for n in "ab" for form in ("plain", "stream")},
    **{f"tools/forced{n}[plain]": ["tool-choice", "tools"] for n in "abc"},
    "sdk/a[stream]": ["tools"],
}


def health(**broken):
    """Returns the faulty features, given each rule and a piece of the ids that break it."""
    results = []
    for case, features in CASES.items():
        rules = [rule for rule, piece in broken.items() if piece in case]
        findings = [Finding(rule, Level.MUST, "") for rule in rules]
        results.append(
            CaseResult(
                "it",
                case,
                decide_outcome(findings),
                features=features,
                shown=features,
                findings=findings,
            )
        )
    reports = feature_reports(results).values()
    states = {r.name: (r.health.value.word, len(r.faults)) for r in reports}
    return {name: state for name, state in states.items() if state[0] in ("Faulty", "Broken")}


@pytest.mark.parametrize(
    ("broken", "blamed"),
    [
        ({"sse.done": "stream"}, {"streaming": ("Faulty", 1)}),
        ({"stream.role-once": "stream", "sdk.helpers": "sdk/"}, {"streaming": ("Faulty", 1)}),
        ({"schema.object": "stream"}, {"streaming": ("Faulty", 1)}),
        ({"schema.object": ""}, {"chat": ("Faulty", 1)}),
        ({"schema.calls": "tools/"}, {"tools": ("Faulty", 1)}),
        ({"stream.house-rule": "tools/"}, {"tools": ("Faulty", 1)}),
        ({"tool.choice-required": "forceda"}, {"tool-choice": ("Faulty", 1)}),
        ({"tool.choice-required": "forced"}, {"tool-choice": ("Broken", 1)}),
        ({"http.request-served": "tools/"}, {"tools": ("Broken", 1), "tool-choice": ("Broken", 0)}),
    ],
)
def test_a_fault_lowers_only_its_own_feature(broken, blamed):
    assert health(**broken) == blamed


@pytest.mark.parametrize("strict", [False, True])
def test_a_refused_keyword_is_unsupported_whatever_the_envelope_of_its_error(strict):
    flat = [Finding("error.envelope", Level.SHOULD, "")]
    common = {"features": ["structured"], "keyword": "not"}
    outcome = decide_outcome(flat, Outcome.UNSUPPORTED, strict=strict)
    refused = CaseResult("it", "structured/b", outcome, reason="HTTP 400", findings=flat, **common)
    kept = CaseResult(
        "it", "structured/a", Outcome.PASS, features=["structured"], shown=["structured"]
    )
    assert keyword_matrix([[kept, refused]])["not"][0].word == "Unsupported"
    assert feature_reports([kept, refused])["structured"].state.word == "In part"
