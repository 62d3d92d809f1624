from dataclasses import replace

import pytest

from llmconform.harness.reply import Reply
from llmconform.harness.results import Answer, CaseResult, Finding, Level, Outcome
from llmconform.harness.verdict.proof import (
    answers_in,
    chat_shortfalls,
    feature_works,
    features_unshown,
    opening_of,
    said_nothing,
)
from llmconform.providers.core.exchange import Endpoint, Exchange, Read, Request, encode_json

EMPTY = Finding("finish.stop-has-output", Level.SHOULD, "nothing")


def shortfalls(results, greetings=()):
    return [reason.sentence for reason in chat_shortfalls(results, greetings)]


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
    ("came", "opening"),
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
def test_silence_is_told_from_an_answer_that_had_no_room(came, opening):
    assert opening_of(came) == opening
    assert said_nothing([came]) == (opening == "")


@pytest.mark.parametrize(
    ("results", "shortfall"),
    [
        ([case("Paris"), case("Hello"), case("")], None),
        ([case("Hello", "Hello")], None),
        ([case()], None),
        ([case(""), case(None)], "no request got an answer"),
        ([case("Paris"), case(""), case("")], "Chat was not shown to work: 1 of 3 cases"),
        ([case("Paris"), case("", streamed=True)], "Streaming was not shown to work: 0 of 1"),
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
def test_shortfalls(results, shortfall):
    assert [shortfall in text for text in shortfalls(results)] == ([True] if shortfall else [])


def test_first_contact_settles_what_a_few_cases_cannot():
    def greetings(*openings):
        return [Answer(f"greeting {n}", False, text) for n, text in enumerate(openings)]

    assert shortfalls([case("Sorry.")], greetings("Sorry.", "Sorry."))
    assert not shortfalls([case("walrus", "walrus", "walrus")], greetings("Hello", "Six"))
    assert not shortfalls([case(None)], greetings("Hello"))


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
    [shortfall] = shortfalls([replace(case(), answers=answers)])
    assert "3 of 3 different prompts came back as their answer" in shortfall


def test_a_schema_may_force_one_answer_to_every_prompt():
    format = {"response_format": {"type": "json_object"}}
    answers = answers_in(reply("{}", **asked(prompt, **format)) for prompt in "ABC")
    assert shortfalls([replace(case(), answers=answers)]) == []


def test_a_feature_that_was_only_accepted_is_named():
    assert features_unshown([tools(shown=[]), tools("inconclusive")]) == ["tools"]
    assert features_unshown([tools()]) == features_unshown([tools("unsupported")]) == []
