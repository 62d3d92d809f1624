import random
from dataclasses import replace

import pytest

from llmconform.harness.bench.measure.figures import slo_in_doubt
from llmconform.harness.bench.workload.plan import BenchPlan
from llmconform.harness.reply import Reply
from llmconform.harness.results import Answer, CaseResult, Finding, Level, Outcome
from llmconform.harness.stats import spread
from llmconform.harness.verdict.criteria import (
    answers_in,
    feature_works,
    missed_latency_targets,
    opening_of,
    said_nothing,
    unmet_chat_criteria,
)
from llmconform.providers.core.exchange import Endpoint, Exchange, Read, Request, encode_json
from tests.support.runs import simulated_stage

EMPTY = Finding("finish.stop-has-output", Level.SHOULD, "nothing")


def unmet(results, probes=()):
    return [reason.sentence for reason in unmet_chat_criteria(results, probes)]


def reply(content, finish_reason="stop", status=200, spent=9, **params):
    message = {"role": "assistant", "content": content}
    body = {"choices": [{"index": 0, "message": message, "finish_reason": finish_reason}]}
    body["usage"] = {"completion_tokens": spent}
    request = Request(Endpoint.CHAT, {"messages": [], **params})
    return Reply(Exchange(request, status, {}, [Read(0, encode_json(body))]))


def case(*openings, streamed=False, outcome="pass", **fields):
    answers = [Answer(f"prompt {n}", streamed, opening) for n, opening in enumerate(openings)]
    return CaseResult("it", "area/case", Outcome(outcome), answers=answers, **fields)


def tools(outcome="pass", rule=None, shown=("tools",), **fields):
    findings = [Finding(rule, Level.MUST, "broke", waived="known")] if rule else []
    return case(outcome=outcome, features=["tools"], findings=findings, shown=shown, **fields)


@pytest.mark.parametrize(
    ("given", "opening"),
    [
        (reply(" Good\nmorning. "), "Good morning."),
        (reply(""), ""),
        (reply(" \n"), ""),
        (reply("Hello.", status=500), ""),
        (reply("", "content_filter"), ""),
        (reply("", "length", max_tokens=4000), ""),
        (reply("", "length", max_tokens=6), None),
        (reply("", stop="Hello"), None),
        (reply("!" * 12, "length", max_tokens=12), "! (over and over)"),
        (reply("<think>Okay, the user asks.</think>\nParis."), "Paris."),
        (reply("Failed (request 2026-ab12)."), "Failed (request #)."),
        (reply("One two", "length", max_tokens=2), "One two…"),
        (reply("One", "length", spent=1, max_tokens=32), ""),
    ],
)
def test_silence_is_told_from_an_answer_that_the_request_did_not_allow(given, opening):
    assert opening_of(given) == opening
    assert said_nothing([given]) == (opening == "")


@pytest.mark.parametrize(
    ("results", "criterion"),
    [
        ([case("Paris"), case("Hello"), case("")], None),
        ([case("Hello", "Hello")], None),
        ([case()], None),
        ([case(""), case(None)], "no request got an answer"),
        ([case("Paris"), case(""), case("")], "The API was not shown to work: 1 of 3 cases"),
        (
            [case("Paris"), case("", streamed=True)],
            "Streaming in the API was not shown to work: 0 of 1",
        ),
        (
            [case("Sorry.", "Sor…", "Sorry.", "Sorry.")],
            '3 of 3 different prompts got the same answer: "S',
        ),
        ([case("Hi"), case("", "One…"), case("", "Two…")], "1 of 3 cases got an answer"),
        ([case("Okay, the…", "Okay, the…", "Okay, the…")], None),
        ([case("Yes.", "The sea…", "Yes.", "A boat…", "Yes.")], None),  # only short ones end
        ([case(*"abcdefghijkl", *["No quota."] * 8)], "6 of the last 6 different prompts"),
        ([case("Hi")] * 9 + [case("Hi", "", findings=[EMPTY])] * 3, "3 of 12 cases got an empty"),
        ([case("Hi")] * 20 + [case("Hi", "", findings=[EMPTY])] * 3, None),
        ([case("Hi"), replace(case(outcome="inconclusive"), case="chat/multi-turn[a]")], "earlier"),
    ],
)
def test_unmet_chat_criteria(results, criterion):
    assert [criterion in text for text in unmet(results)] == ([True] if criterion else [])


def test_the_probes_settle_what_a_few_cases_cannot():
    def probes(*openings):
        return [Answer(f"probe {n}", False, text) for n, text in enumerate(openings)]

    assert unmet([case("Sorry.")], probes("Sorry.", "Sorry."))
    assert not unmet([case("walrus", "walrus", "walrus")], probes("Hello", "Six"))
    assert not unmet([case(None)], probes("Hello"))


UNSERVED = tools("waived", "http.request-served", shown=[], reason="not served")


@pytest.mark.parametrize(
    ("results", "works"),
    [
        ([tools()], True),
        ([tools("waived", "stream.role-once")], True),
        ([tools(), tools(), UNSERVED], True),
        ([tools(shown=[])], False),
        ([tools(), UNSERVED, UNSERVED], False),
        ([tools(), tools(), tools("waived", "prompt.tools-offered")], False),
        ([tools("waived", "stream.role-once", reason="the call was cut")], False),
    ],
)
def test_a_feature_works_only_if_it_was_seen_to(results, works):
    assert feature_works("tools", results) == works


def asked(prompt, **params):
    return {"messages": [{"role": "user", "content": prompt}], **params}


def test_a_server_that_echoes_its_prompts_is_not_shown_to_work():
    answers = answers_in(reply(prompt, **asked(prompt)) for prompt in ("One", "Two", "Three"))
    [criterion] = unmet([replace(case(), answers=answers)])
    assert "3 of 3 different prompts came back as their answer" in criterion


@pytest.mark.parametrize("texts", [["walrus"] * 4, ["One", "Two", "Three", "Four"]])
def test_an_answer_that_was_asked_for_is_no_stock_answer(texts):
    prompts = "One", "Two", "Three", "Four"
    replies = [reply(text, **asked(prompt)) for prompt, text in zip(prompts, texts, strict=True)]
    assert unmet([replace(case(), answers=answers_in(replies))])
    right = {one.exchange.id for one in replies}
    assert unmet([replace(case(), answers=answers_in(replies, right))]) == []


def test_a_schema_may_force_one_answer_to_every_prompt():
    format = {"response_format": {"type": "json_object"}}
    answers = answers_in(reply("{}", **asked(prompt, **format)) for prompt in "ABC")
    assert unmet([replace(case(), answers=answers)]) == []


def test_a_weak_model_that_echoes_the_last_prompts_is_no_fault_of_its_server():
    def answered(prompt, text):
        return replace(case(), answers=answers_in([reply(text, **asked(prompt))]))

    varied = [answered(f"Question {word}?", f"Answer {word}.") for word in "abcd"]
    echoed = [answered(f"Say {word}.", f"Say {word}.") for word in "efghij"]
    assert unmet(varied + echoed) == []
    assert "came back as their answer" in unmet(echoed)[0]


@pytest.mark.parametrize(("lag", "found"), [(20, "targets-missed"), (200, "targets-in-doubt")])
def test_a_slow_client_casts_doubt_only_on_a_miss_that_it_could_explain(lag, found):
    missed = {"valid": False, "meets_slo": False, "slo_met": 0.0}
    row, samples = simulated_stage(random.Random(0), scatter=0, requests=20, **missed)
    row["client"]["lag_ms"] = spread([lag])
    row["slo_in_doubt"] = slo_in_doubt(row, samples, BenchPlan([], [], slo={"ttft": 50}))
    assert [reason.kind for reason in missed_latency_targets([row])] == [found]


def test_each_workload_must_meet_the_targets_in_some_stage():
    def row(workload, streams, met):
        options = {"workload": workload, "meets_slo": met, "slo_met": float(met)}
        return simulated_stage(random.Random(0), streams, requests=8, **options).row

    [miss] = missed_latency_targets(
        [row("text", 1, True), row("text", 8, False), row("tools", 1, False)]
    )
    assert (miss.kind, miss.subject) == ("targets-missed", "tools")
