import json
from dataclasses import asdict, replace

import pytest

from llmconform.harness.results import CaseResult, Finding, Level, Outcome, decide_outcome
from llmconform.harness.store.run import Manifest, Run, TargetInfo
from llmconform.harness.verdict.faults import CaseRun, is_stale
from llmconform.harness.verdict.summary import summarise
from llmconform.harness.waivers import Waiver, apply_waivers, case_matches
from llmconform.providers.core.exchange import Exchange, Expect, Failure, FailureKind, Read, Request
from llmconform.reports.finish_run import close_run

MUST, SHOULD = Finding("a.must", Level.MUST, "broke"), Finding("a.should", Level.SHOULD, "bent")
WAIVED = Finding("a.must", Level.MUST, "broke", waived="known")
OTHER_FAULT = replace(WAIVED, rule="b.must")
UNREADABLE = replace(WAIVED, rule="http.json-body")


def result(outcome, case="area/case", target="it", **fields):
    return CaseResult(target, case, Outcome(outcome), **fields)


def run_of(folder, *results, finished=True, **settings):
    run = Run.create(folder / "run", Manifest("check", [TargetInfo("it", "http")], 0, settings))
    for each in results:
        run.add_result(each)
    if finished:
        run.finish()
    return run


@pytest.mark.parametrize(
    ("findings", "ending", "strict", "expected"),
    [
        ([Finding("a.model", Level.MODEL, "slipped")], None, True, "pass"),
        ([SHOULD], None, False, "warn"),
        ([SHOULD], None, True, "fail"),
        ([MUST], Outcome.INCONCLUSIVE, False, "fail"),
        ([MUST], Outcome.ERROR, False, "fail"),
        ([WAIVED, SHOULD], None, False, "waived"),
        ([WAIVED, SHOULD], None, True, "fail"),
        ([WAIVED], Outcome.ERROR, False, "error"),
        ([SHOULD], Outcome.UNSUPPORTED, False, "unsupported"),
    ],
)
def test_decide(findings, ending, strict, expected):
    assert decide_outcome(findings, ending, strict=strict) == expected


@pytest.mark.parametrize(
    ("outcomes", "finished", "status"),
    [
        (["pass", "warn", "waived", "unsupported", "inconclusive"], True, 0),
        (["fail", "error"], True, 1),
        (["pass", "error"], True, 2),
        (["unsupported", "inconclusive"], True, 2),
        ([], True, 2),
        (["pass"], False, 2),
    ],
)
def test_exit_status(tmp_path, outcomes, finished, status):
    run = run_of(tmp_path, *map(result, outcomes), finished=finished)
    assert summarise(run).exit_status == status


@pytest.mark.parametrize(("outcome", "status"), [("pass", 0), ("inconclusive", 1), ("error", 2)])
def test_a_required_feature_must_be_seen_to_work(tmp_path, outcome, status):
    run = run_of(
        tmp_path,
        result("pass"),
        result(outcome, features=["tools"], shown=["tools"]),
        require=["tools"],
    )
    assert summarise(run).exit_status == status


def test_a_rule_is_listed_once_with_its_smallest_example(tmp_path):
    run = run_of(tmp_path, result("warn", findings=[SHOULD]))
    for name, size in [("large", 90), ("small", 10)]:
        run.add_exchange(
            Exchange(Request("/"), 200, {}, [Read(0, b"x" * size)], id=name), "it", name
        )
        run.add_result(result("fail", name, findings=[Finding("a.must", Level.MUST, name, name)]))
    close_run(run)
    [target] = json.loads((run.path / "summary.json").read_text())["targets"]
    found = [(f["rule"], f["count"], f["message"]) for f in target["findings"]]
    assert found == [("a.must", 2, "small"), ("a.should", 1, "bent")]
    assert target["cases"] == {**dict.fromkeys(Outcome, 0), "fail": 2, "warn": 1}


@pytest.mark.parametrize(
    "oddity", [{"expect": Expect.REFUSED}, {"failure": Failure(FailureKind.HUNG_UP, "we left")}]
)
def test_an_ordinary_exchange_makes_a_better_example_than_a_smaller_odd_one(tmp_path, oddity):
    run = run_of(tmp_path)
    for name, size, fields in [("odd", 10, oddity), ("valid", 90, {"expect": Expect.SERVED})]:
        exchange = Exchange(Request("/"), 200, {}, [Read(0, b"x" * size)], id=name, **fields)
        run.add_exchange(exchange, "it", name)
        run.add_result(result("fail", name, findings=[Finding("a.must", Level.MUST, name, name)]))
    assert summarise(run).targets[0].broken[0].example_case == "valid"


@pytest.mark.parametrize(
    ("pattern", "matches"),
    [
        ("tools/named[stream]", True),
        ("tools/named", True),
        ("tools/*", True),
        ("*[stream]", True),
        ("tools/name", False),
        ("tools/named[plain]", False),
    ],
)
def test_case_patterns(pattern, matches):
    assert case_matches(pattern, "tools/named[stream]") == matches


def test_a_waiver_covers_only_its_rule_fault_and_cases():
    waivers = [Waiver("a.must", "known", cases=["tools/*"])]
    assert apply_waivers([MUST, SHOULD], waivers, "tools/x") == [WAIVED, SHOULD]
    assert apply_waivers([MUST], waivers, "chat/x") == [MUST]
    bounds, enum = (replace(MUST, fault=name) for name in ("minimum", "enum"))
    found = apply_waivers([bounds, enum], [Waiver("a.must", "known", fault="minimum")], "chat/x")
    assert [finding.waived for finding in found] == ["known", None]


def test_a_waiver_applies_only_to_its_providers_and_apis():
    waiver = Waiver("a.must", "known", providers=["it"], apis=["chat"])
    targets = [("it", "chat"), ("other", "chat"), ("it", "messages")]
    assert [waiver.applies_to(*target) for target in targets] == [True, False, False]


@pytest.mark.parametrize(
    ("scope", "results", "every_case", "stale"),
    [
        ({}, [result("pass"), result("unsupported")], True, True),
        ({}, [result("pass")], False, False),
        ({}, [result("pass"), result("waived", target="other", findings=[WAIVED])], True, False),
        ({"flaky": True}, [result("pass")], True, False),
        ({"providers": ["it", "absent"]}, [result("pass")], True, False),
        ({"cases": ["area/case"]}, [result("pass")], False, True),
        ({"cases": ["area/case"]}, [result("inconclusive")], True, False),
        ({"cases": ["area/case", "area/left-out"]}, [result("pass")], False, False),
        ({"cases": ["area/*"]}, [result("pass")], False, False),
        ({"apis": ["chat", "messages"]}, [result("pass")], True, False),
        ({"fault": "x", "seen_in": ["area/case"]}, [result("pass")], False, True),
        ({"fault": "x", "seen_in": ["area/case", "area/left-out"]}, [result("pass")], False, False),
        (
            {"fault": "x", "seen_in": ["area/case"]},
            [result("waived", findings=[OTHER_FAULT])],
            True,
            True,
        ),
        (
            {"fault": "x", "seen_in": ["area/case"]},
            [result("waived", findings=[UNREADABLE])],
            True,
            False,
        ),
        ({}, [result("pass"), result("waived", findings=[UNREADABLE])], True, False),
    ],
)
def test_staleness(scope, results, every_case, stale):
    waiver, cases = Waiver("a.must", "known", **scope), list(map(CaseRun.as_stored, results))
    targets = [TargetInfo(name, "http") for name in ("it", "other")]
    assert is_stale(waiver, targets, cases, whole=every_case) == stale


def test_a_stale_waiver_fails_the_run(tmp_path):
    run = run_of(tmp_path, result("pass"), waivers=[asdict(Waiver("a.must", "x"))], every_case=True)
    assert summarise(run).exit_status == 1
