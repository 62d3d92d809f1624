import pytest

from llmconform.harness.proof import feature_works, opening_of, said_nothing, shortfalls
from llmconform.harness.reply import Reply
from llmconform.harness.results import Answer, CaseResult, Finding, Level, Outcome
from llmconform.providers.exchange import Endpoint, Exchange, Read, Request, encode_json


def reply(content, finish_reason="stop", status=200, **params):
    message = {"role": "assistant", "content": content}
    body = {"choices": [{"index": 0, "message": message, "finish_reason": finish_reason}]}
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
        ([case("Sorry, no.", "Sorry", "Sorry, no.")], '3 of 3 different prompts got the answer "S'),
        ([case(outcome="unsupported")], "No case reached a verdict"),
        ([case(), case(outcome="inconclusive", stage="c8", reason="2 of 9")], "c8 was not shown"),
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
        ([tools(shown=None)], True),
        ([tools("waived", "stream.role-once")], True),
        ([tools(), tools(), UNSERVED], True),
        ([tools(shown=[])], False),
        ([tools(), UNSERVED, UNSERVED], False),
        ([tools("waived", "prompt.tools-offered")], False),
        ([tools("waived", "stream.role-once", reason="the call was cut")], False),
    ],
)
def test_a_feature_works_only_if_it_was_seen_to(results, works):
    assert feature_works("tools", results) == works
