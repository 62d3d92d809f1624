"""One fault is one finding with its trigger, and two faults stay two."""

import json
import random
import re
from dataclasses import asdict, replace
from itertools import product

import pytest

from llmconform.harness.reply import Reply
from llmconform.harness.results import CaseResult, decide_outcome
from llmconform.harness.rules import RULES, judge
from llmconform.harness.store.run import Manifest, Run, TargetInfo
from llmconform.harness.verdict.causes import find_causes
from llmconform.harness.verdict.criteria import model_score
from llmconform.harness.verdict.symptoms import SAID_BETTER_BY, SYMPTOMS
from llmconform.harness.waivers import Waiver, apply_waivers, case_matches
from llmconform.providers.core.exchange import Expect, Read
from llmconform.reports.finish_run import close_run
from llmconform.reports.model.public import public_runs
from tests.harness.rules.build import bound_to, call, chat, choice, edit, error, respond, tool
from tests.support.commands import llmconform, summary_of

EMPTY, REPEAT = "finish.stop-has-output", "repeats the prompt of the one before"
SYSTEM = {"role": "system", "content": "Be brief."}
KINDS = {
    "text": ({}, choice()),
    "json": ({"response_format": bound_to()}, choice('{"harbour": "Oban"}')),
    "forced": (
        {"tools": [tool()], "tool_choice": "required"},
        choice(None, "tool_calls", tool_calls=[call()]),
    ),
}


def served(fault, tests=4):
    """Returns the cases of a server that passes each sound reply through `fault`."""
    cases = []
    for number, (kind, (params, answer)), system in product(range(tests), KINDS.items(), (0, 1)):
        messages = [SYSTEM] * system + [{"role": "user", "content": f"Question {len(cases)}"}]
        own = []
        for again in (False, True):
            request = {"kind": kind, "system": system, "again": again, "number": number}
            exchange = chat(fault(answer, **request), messages=messages, **params)
            reads = [Read(0.1, exchange.body)]
            own.append(replace(exchange, reads=reads, started=2 * len(cases) + again))
        cases.append((f"area/{kind}-{number}[{system}]", own))
    return cases


def judged(cases, waivers=()):
    results = []
    for case, own in cases:
        found = [finding for one in own for finding in judge(Reply(one), sdk=False)]
        found = apply_waivers(found, waivers, case)
        ids = [one.id for one in own]
        results.append(CaseResult("it", case, decide_outcome(found), findings=found, exchanges=ids))
    return results


def causes_of(cases, waivers=()):
    exchanges = {one.id: one for _, own in cases for one in own}
    return {c.broken.rule: c for c in find_causes(judged(cases, waivers), exchanges.get)}


def empty_when(condition):
    return lambda answer, **request: choice("") if condition(request) else answer


EMPTY_AGAIN = empty_when(lambda request: request["again"])


def test_one_fault_is_one_finding_with_its_trigger():
    [cause] = causes_of(served(EMPTY_AGAIN)).values()
    assert [one.rule for one in cause.rules] == [EMPTY, "structured.json", "tool.choice-required"]
    assert (cause.broken.level, cause.level) == ("should", "must")
    assert cause.trigger.sentence == (
        f"Only when the request {REPEAT}: 24 of 24 such requests, and none of the 24 others."
    )


def test_a_trigger_may_take_two_traits():
    fault = empty_when(lambda request: request["again"] and request["system"])
    [cause] = causes_of(served(fault, tests=8)).values()
    assert set(cause.trigger.traits) == {REPEAT, "holds a system message"}


def test_a_rules_own_precondition_is_no_trigger():
    causes = causes_of(served(lambda answer, **_: choice("No."), tests=8))
    assert set(causes) == {"structured.json", "tool.choice-required"}
    assert [cause.trigger for cause in causes.values()] == [None, None]


def test_two_tests_are_too_few_for_a_trigger():
    fault = empty_when(lambda request: request["again"] and request["kind"] == "text")
    assert causes_of(served(fault, tests=2))[EMPTY].trigger is None


@pytest.mark.parametrize("seed", range(6))
def test_a_fault_that_comes_by_chance_has_no_trigger(seed):
    chance = random.Random(seed)
    causes = causes_of(served(empty_when(lambda _: chance.random() < 0.3)))
    assert [cause.trigger for cause in causes.values()] == [None]


def test_overlapping_requests_are_a_trigger():
    cases = served(empty_when(lambda request: request["number"] < 4), tests=8)
    for _, own in cases[: len(cases) // 2]:
        for one in own:
            one.started /= 100
    assert causes_of(cases)[EMPTY].trigger.traits == ("is in flight together with others",)


def test_a_second_fault_under_a_consequences_rule_is_a_finding_of_its_own():
    def fault(answer, **request):
        is_fenced = request["kind"] == "json" and request["number"] == 0
        return EMPTY_AGAIN(choice("```json\n{}\n```") if is_fenced else answer, **request)

    causes = causes_of(served(fault))
    assert set(causes) == {EMPTY, "structured.json"}
    assert "```" in causes["structured.json"].broken.example.message


def test_the_same_symptom_under_another_trigger_is_another_fault():
    def is_empty(request):
        return request["again"] or (request["kind"] == "forced" and request["system"])

    causes = causes_of(served(empty_when(is_empty), tests=8))
    assert set(causes) == {EMPTY, "tool.choice-required"}


def test_of_several_errors_the_one_that_is_quoted_gets_its_trigger():
    def failed(exchange):
        params = exchange.request.params
        message = "no grammar" if "response_format" in params else "no tools " * 40
        if params.keys() & {"response_format", "tools"}:
            exchange = respond(exchange.request, error(message=message), 500)
        return replace(exchange, expect=Expect.SERVED)

    cases = served(lambda answer, **_: answer)
    cases = [(case, list(map(failed, own))) for case, own in cases]
    cause = causes_of(cases)["http.request-served"]
    assert "no grammar" in cause.broken.example.message
    assert cause.trigger.sentence.startswith("This error comes only when the request asks for JSON")


def test_the_model_keeps_only_the_slips_that_are_its_own():
    cases = served(EMPTY_AGAIN)
    results, exchanges = judged(cases), {one.id: one for _, own in cases for one in own}
    slip = RULES["model.follows-prompt"].finding
    results[0].findings += [slip("wrong", name) for name in results[0].exchanges]
    assert model_score(results) == (0, 1)
    cause, model = find_causes(results, exchanges.get)
    assert (cause.consequences[-1].rule, cause.consequences[-1].count) == (model.broken.rule, 1)
    assert (model.broken.count, model.broken.example.exchange) == (1, results[0].exchanges[0])
    results[0].findings.remove(model.broken.example)
    assert model_score(results) == (0, 0)


def test_rules_that_only_break_together_stay_apart():
    def spoiled(exchange):
        return edit(edit(exchange, "chat.completion", "other"), '"assistant"', '"model"')

    cases = [(case, list(map(spoiled, own))) for case, own in served(lambda answer, **_: answer)]
    assert set(causes_of(cases)) == {"schema.object", "schema.role"}


def test_a_waived_cause_hides_no_rule_that_is_not_waived():
    causes = causes_of(served(EMPTY_AGAIN), [Waiver(EMPTY, reason="Known.")])
    assert {rule: cause.broken.waived for rule, cause in causes.items()} == {
        EMPTY: True,
        "structured.json": False,
        "tool.choice-required": False,
    }


def test_the_symptoms_name_rules_that_exist():
    patterns = [name for one in SYMPTOMS for name in (*one.names, *one.breaks)]
    patterns += [name for rule, better in SAID_BETTER_BY.items() for name in (rule, *better)]
    assert [one for one in patterns if not any(case_matches(one, rule) for rule in RULES)] == []


def test_every_report_shows_the_one_finding(tmp_path):
    cases = served(EMPTY_AGAIN)
    info = TargetInfo("it", "http", url="http://127.0.0.1:1/v1")
    run = Run.create(tmp_path / "run", Manifest("check", [info]))
    for (case, own), result in zip(cases, judged(cases), strict=True):
        run.append("results", asdict(result))
        for one in own:
            run.add_exchange(one, "it", case)
    run.finish()
    text, status = close_run(run, markdown=str(tmp_path / "summary.md"))

    found = re.findall(r"^  (MUST|SHOULD) +(.+)\n +(\S+)", text, re.M)
    assert (status, found) == (1, [("MUST", "A reply is empty", EMPTY)])
    assert "for _ in 1 2; do curl " in text
    [finding] = summary_of(run.path)["findings"]
    assert (finding["level"], finding["own_level"]) == ("must", "should")
    assert (finding["trigger"]["traits"], len(finding["consequences"])) == ([REPEAT], 2)
    assert len(summary_of(run.path)["broken_rules"]) == 3
    markdown, page = (tmp_path / "summary.md").read_text(), (run.path / "report.html").read_text()
    assert (markdown.count("\n| MUST |"), page.count('class="rule item"')) == (1, 1)
    assert all(REPEAT in one and "structured.json" in one for one in (text, markdown, page))
    ids = re.findall(r' id="([^"]+)"', page)
    assert set(re.findall(r'href="#(finding-[^"]+)"', page)) | {"rule-structured.json"} <= set(ids)
    assert len(ids) == len(set(ids))

    [public] = public_runs([run])[0].summaries()[0].causes
    assert (len(public.consequences), public.trigger) == (2, None)
    assert "expected" not in json.dumps([one.example.message for one in public.rules])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("faults", "areas", "findings"),
    [
        ("repeated-prompt-empty", "state,tools,structured,params", ["state.repeat-answered"]),
        ("call-lost-in-stream", "calls,tools", ["tool.call-delivered"]),
        ("limit-reported-as-stop", "params,structured,tools", ["limit.reported"]),
        ("tools-ignored", "tools", ["prompt.tools-offered"]),
        ("stream-utf8-split-replaced", "values,chat", ["text.no-replacement-character"]),
        ("sse-done-missing,stream-role-repeated", "streaming", ["sse.done", "stream.role-once"]),
        (
            "repeated-prompt-empty,tools-choice-required-ignored",
            "state,tools",
            ["state.repeat-answered", "tool.choice-required"],
        ),
    ],
)
def test_scripted_faults_are_each_reported_once(faults, areas, findings, tmp_path):
    llmconform("check", f"--provider=scripted:{faults}", f"--area={areas}", f"--out={tmp_path}")
    found = summary_of(tmp_path)["findings"]
    assert sorted(one["rule"] for one in found if one["level"] in ("must", "should")) == findings
