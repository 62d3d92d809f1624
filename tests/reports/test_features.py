"""One fault counts once, against the feature that it belongs to."""

import pytest

from llmconform.harness.results import CaseResult, Finding, Level, Outcome, decide_outcome
from llmconform.harness.verdict.causes import find_causes
from llmconform.providers.config.fields import Feature
from llmconform.reports.model.feature_names import TITLES
from llmconform.reports.model.features import feature_reports, keyword_cells
from tests.support.runs import Case, broken, make_run, providers_of, stopped

CASES = {
    "chat/a[plain]": [],
    "chat/a[stream]": [],
    "streaming/a": [],
    **{f"tools/{n}[{form}]": ["tools"] for n in "ab" for form in ("plain", "stream")},
    **{f"tools/forced{n}[plain]": ["tool-choice", "tools"] for n in "abc"},
    "sdk/a[stream]": ["tools"],
    "values/text[plain]": [],
    "values/arguments[plain]": ["tools"],
}


def cells(broken):
    """Returns the faulty features' cells, given each rule and a piece of the ids that break it."""
    results = []
    for case, features in CASES.items():
        findings = [Finding(rule, Level.MUST, "") for rule, part in broken.items() if part in case]
        fields = {"features": features, "shown": features, "findings": findings}
        results.append(CaseResult("it", case, decide_outcome(findings), **fields))
    reports = feature_reports(results, find_causes(results, lambda _: None))
    return {name: one.cell for name, one in reports.items() if one.cell.health.tone == "bad"}


@pytest.mark.parametrize(
    ("broken", "blamed"),
    [
        ({"sse.done": "stream"}, {"streaming": "1 fault"}),
        ({"stream.role-once": "stream", "sdk.helpers": "sdk/"}, {"streaming": "1 fault"}),
        ({"schema.object": "stream"}, {"streaming": "1 fault"}),
        ({"schema.object": ""}, {"chat": "1 fault"}),
        ({"schema.object": "tools/"}, {"tools": "1 fault"}),
        ({"stream.house-rule": "tools/"}, {"tools": "1 fault"}),
        ({"stream.matches-plain": "tools/a[stream]"}, {"tools": "1 fault"}),
        ({"value.as-written": "values/"}, {"tools": "1 fault", "chat": "1 fault"}),
        ({"tool.choice-required": "forceda"}, {"tool-choice": "1 fault"}),
        ({"tool.choice-required": "forced"}, {"tool-choice": "Broken"}),
        ({"http.request-served": "tools/"}, {"tools": "Broken", "tool-choice": "Broken"}),
    ],
)
def test_a_fault_counts_against_the_feature_that_a_user_would_name(broken, blamed):
    found = cells(broken)
    assert {name: cell.state.word for name, cell in found.items()} == blamed
    assert all(cell.cases and all(case.findings for case in cell.cases) for cell in found.values())


def test_each_state_of_a_cell_has_its_own_cases(tmp_path):
    ignored = Finding("structured.strict-schema", Level.MUST, "too small")
    warning = Finding("chat.fresh-id", Level.SHOULD, "an id came twice")
    cases = [
        Case("chat/plain"),
        broken("chat/streamed"),
        Case("params/seed", extra=[warning], fields={"features": ["seed"]}),
        Case("params/stop", fields={"features": ["stop"]}),
        stopped("tools/any", "unsupported", features=["tools"]),
        Case("structured/minimum", extra=[ignored], fields={"keyword": "minimum"}),
        broken("structured/enum", fields={"keyword": "enum"}),
        stopped("structured/not", "unsupported", keyword="not"),
    ]
    [provider] = providers_of(make_run(tmp_path / "run", *cases))
    found = provider.features | keyword_cells(provider.checks)
    assert {name: (c.state.word, *(one.case for one in c.cases)) for name, c in found.items()} == {
        "chat": ("Affected", "chat/streamed"),
        "streaming": ("1 fault", "chat/streamed", "structured/enum"),
        "seed": ("Works, 1 warning", "params/seed"),
        "stop": ("Works", "params/stop"),
        "tools": ("Not offered", "tools/any"),
        "structured": ("1 fault", "structured/minimum"),
        "minimum": ("Ignored", "structured/minimum"),
        "enum": ("Enforced", "structured/enum"),
        "not": ("Not offered", "structured/not"),
    }


def test_every_built_in_feature_has_a_name_in_words():
    assert set(Feature) <= TITLES.keys()


@pytest.mark.parametrize("strict", [False, True])
def test_a_refused_keyword_is_unsupported_whatever_the_envelope_of_its_error(strict):
    flat = [Finding("error.envelope", Level.SHOULD, "")]
    common = {"features": ["structured"], "keyword": "not"}
    outcome = decide_outcome(flat, Outcome.UNSUPPORTED, strict=strict)
    refused = CaseResult("it", "structured/b", outcome, reason="HTTP 400", findings=flat, **common)
    kept = CaseResult(
        "it", "structured/a", Outcome.PASS, features=["structured"], shown=["structured"]
    )
    assert keyword_cells([kept, refused])["not"].state.word == "Not offered"
    assert feature_reports([kept, refused], [])["structured"].cell.state.word == "Partly refused"
