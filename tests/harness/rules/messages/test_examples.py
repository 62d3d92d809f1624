import pytest

from llmconform.harness.reply import Reply
from llmconform.harness.rules import judge
from llmconform.harness.rules.sdk.messages import accumulate, differences
from tests.harness.rules.build import broken
from tests.harness.rules.messages.examples import FAULTY, LEGAL, SHARED


@pytest.mark.parametrize("name", LEGAL)
def test_a_legal_reply_breaks_none(name):
    assert broken(LEGAL[name]) == []


@pytest.mark.parametrize("rule", SHARED)
def test_a_rule_about_meaning_holds_here_too(rule):
    assert broken(SHARED[rule]) == [rule]


def test_a_shared_rule_speaks_the_apis_own_words():
    [finding] = judge(Reply(SHARED["finish.calls-have-reason"]))
    assert finding.message.startswith('expected stop_reason "tool_use" ')
    assert (finding.message[-10:], finding.path) == ('"end_turn"', "stop_reason")


@pytest.mark.parametrize("name", ["signed-thinking", "call-with-one-empty-fragment"])
def test_the_sdk_reads_a_legal_stream_as_we_do(name):
    reply = Reply(LEGAL[name])
    assert list(differences(reply, accumulate(reply).completion)) == []


@pytest.mark.parametrize(
    ("rule", "symptom"),
    [
        ("messages.block-index", "raises IndexError"),
        ("messages.delta-fits-block", 'silently returns the thinking ""'),
        ("messages.input-json", "silently returns a call with the input"),
    ],
)
def test_the_finding_quotes_what_the_sdk_does(rule, symptom):
    [finding] = judge(Reply(FAULTY[rule][0]))
    assert finding.sdk.startswith(symptom)
