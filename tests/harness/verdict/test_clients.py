from fnmatch import filter as matching
from pathlib import Path

import pytest

from llmconform.harness.config.client_profiles import (
    Effect,
    client_names,
    load_profile,
    profiles_named,
)
from llmconform.harness.results import CaseResult, Finding, Level, Outcome
from llmconform.harness.rules import RULES
from llmconform.harness.store.run import TargetInfo
from llmconform.harness.verdict.clients import ClientStatus, client_verdicts, judge_client
from llmconform.harness.waivers import case_matches
from llmconform.providers.apis import DIALECTS
from llmconform.providers.core.errors import SetupError
from tests.support.commands import REPOSITORY

CLAUDE_CODE = load_profile("claude-code")
CASES = ("claude-code/task", *CLAUDE_CODE.cases["messages"][1:])


def results(*findings, case=CASES[0], outcome=Outcome.PASS):
    others = [CaseResult("t", other, Outcome.PASS) for other in CASES if other != case]
    return [CaseResult("t", case, outcome, reason="why", findings=list(findings)), *others]


def found(rule, level=Level.MUST, **fields):
    return Finding(rule, level, "expected one thing, got another", **fields)


@pytest.mark.parametrize(
    ("given", "status"),
    [
        (results(), ClientStatus.WORKS),
        (results(found("messages.type-and-role")), ClientStatus.BREAKS),
        (results(found("messages.input-sent", Level.SHOULD)), ClientStatus.BREAKS),
        (
            results(found("messages.input-json", Level.SHOULD, fault="garbled")),
            ClientStatus.UNPROVEN,
        ),
        (results(found("messages.cache-apart", Level.SHOULD)), ClientStatus.DEGRADED),
        (results(found("http.request-served")), ClientStatus.BREAKS),
        (results(found("messages.cache-adds-up"), case=CASES[1]), ClientStatus.DEGRADED),
        (results(found("http.request-served"), case=CASES[1]), ClientStatus.WORKS),
        (results(found("http.request-served"), case="chat/basic"), ClientStatus.WORKS),
        (results(found("house.unheard-of")), ClientStatus.UNPROVEN),
        (results(found("house.unheard-of", Level.SHOULD)), ClientStatus.UNPROVEN),
        (results(found("house.unheard-of", Level.INFO)), ClientStatus.UNPROVEN),
        (results()[:1], ClientStatus.WORKS),
        (results(found("model.follows-prompt", Level.MODEL)), ClientStatus.UNPROVEN),
        (results(outcome=Outcome.INCONCLUSIVE), ClientStatus.UNPROVEN),
        (results(outcome=Outcome.ERROR), ClientStatus.UNPROVEN),
        (
            results(found("messages.input-sent", Level.SHOULD), outcome=Outcome.INCONCLUSIVE),
            ClientStatus.UNPROVEN,
        ),
        (results(found("tool.arguments-complete", Level.SHOULD)), ClientStatus.UNPROVEN),
        (
            results(found("case.limit-fits", Level.INFO), outcome=Outcome.INCONCLUSIVE),
            ClientStatus.BREAKS,
        ),
        (results()[1:], ClientStatus.UNPROVEN),
    ],
)
def test_the_status(given, status):
    assert judge_client(CLAUDE_CODE, "messages", given).status is status


def test_a_partial_run_shows_nothing_to_work():
    verdict = judge_client(CLAUDE_CODE, "messages", results(), partial=True)
    assert verdict.status is ClientStatus.UNPROVEN


def test_a_waiver_spares_the_run_and_not_the_client():
    waived = results(found("messages.type-and-role", waived="known"))
    verdict = judge_client(CLAUDE_CODE, "messages", waived)
    assert (verdict.status, verdict.fails_run) == (ClientStatus.BREAKS, False)


def test_a_client_whose_api_is_absent_is_judged_once_for_its_provider():
    names = {"a": "chat", "a+responses": "responses", "b+messages": "messages"}
    targets = [TargetInfo(name, "http", dialect=api) for name, api in names.items()]
    [absent], none, [present] = (
        client_verdicts([CLAUDE_CODE], target, targets, results(), partial=False)
        for target in targets
    )
    assert (absent.status, absent.blocker) == ("breaks", "The server has no /messages route.")
    assert (none, present.status) == ([], ClientStatus.WORKS)


def test_a_mistyped_client_gets_a_hint():
    with pytest.raises(SetupError, match="Did you mean 'claude-code'"):
        profiles_named(["opencode,claudecode"])


@pytest.mark.parametrize("name", client_names())
def test_a_profile_names_only_what_exists(name):
    profile = load_profile(name)
    cases = Path(REPOSITORY, "tests/suites/case_ids.txt").read_text().split()
    assert set(profile.checked) <= profile.cases.keys() <= DIALECTS.keys()
    patterns = [pattern for patterns in profile.cases.values() for pattern in patterns]
    for dependency in profile.depends:
        assert [rule for rule in dependency.rules if not matching(RULES, rule)] == []
        assert bool(dependency.how) == (dependency.effect is not Effect.NONE)
        assert set(dependency.apis or []) <= profile.cases.keys()
        patterns += dependency.cases or []
    assert [p for p in patterns if not any(case_matches(p, case) for case in cases)] == []
