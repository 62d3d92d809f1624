import pytest

from llmconform.harness.reply import Reply
from llmconform.harness.rules import RULES, Breach, Place, RuleCrashError, declare, judge, rule
from llmconform.providers.core.errors import SetupError
from tests.harness.rules.build import ask, broken, chat, error, respond

pytestmark = pytest.mark.usefixtures("forget_new_rules")


def test_a_rule_may_yield_a_breach_or_return_a_message():
    @rule("house.short", "should", breaks="It does not fit.")
    def short(reply):
        """Answers are
        short."""
        yield Breach("expected less\ntext", Place(path="choices"))

    @rule("house.stormy", "MUST")
    def stormy(reply):
        return "expected a storm" if "calm" in reply.text else None

    found = [(f.rule, f.message, f.path) for f in judge(Reply(chat()))]
    assert found == [
        ("house.stormy", "expected a storm", None),
        ("house.short", "expected less text", "choices"),
    ]
    assert RULES["house.short"].statement == "Answers are short."


def test_by_default_a_rule_sees_only_replies_that_were_served():
    rule("house.never", "must")(lambda reply: "no")
    assert broken(respond(ask(), error(), 400)) == []


def test_a_crash_names_the_rule_and_its_line_and_keeps_the_other_findings():
    rule("house.crashes", "must")(lambda reply: reply.calls[0])
    told = r"Rule house.crashes crashed .*IndexError.*test_registry.py, line \d+"
    with pytest.raises(RuleCrashError, match=told) as crash:
        judge(Reply(chat(n=2)))
    assert [finding.rule for finding in crash.value.findings] == ["choice.count"]


def test_a_rule_that_answers_with_a_boolean_is_told_what_to_return():
    rule("house.boolean", "must")(lambda reply: "storm" in reply.text)
    with pytest.raises(RuleCrashError, match="a message"):
        judge(Reply(chat()))


@pytest.mark.parametrize(
    ("name", "level", "cause"),
    [
        ("Short Answers", "must", "not of the form"),
        ("house.short", "fatal", "Use must, should, model, info"),
        ("sse.done", "must", "already a rule"),
    ],
)
def test_a_bad_declaration_is_refused(name, level, cause):
    with pytest.raises(SetupError, match=cause):
        declare(name, level, "A statement.")
