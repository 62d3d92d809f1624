from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from llmconform.harness.reply import Reply
from llmconform.harness.results import CaseResult, Outcome
from llmconform.harness.rules import judge
from llmconform.harness.store.run import TargetInfo
from llmconform.harness.verdict.faults import CaseRun, is_stale
from llmconform.harness.waivers import Waiver, apply_waivers
from llmconform.providers.core.exchange import dump_exchange, load_exchange
from tests.harness.rules.build import ask, broken, chat, saying
from tests.harness.rules.gateway.pairs import FAITHFUL, FAULTY, across, asked

WORDS = [
    "messages",
    "role",
    "content",
    "tools",
    "function",
    "type",
    "text",
    "tool_calls",
    "arguments",
    "tool",
    "user",
    "response_format",
    "json_schema",
    "parameters",
    "properties",
    "stop",
]
ANY_JSON = st.recursive(
    st.sampled_from([None, True, 0, 1.5, *WORDS]),
    lambda inner: (
        st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from(WORDS), inner, max_size=3)
    ),
    max_leaves=12,
)


@pytest.mark.parametrize("name", FAITHFUL)
def test_a_change_that_keeps_the_meaning_breaks_no_rule(name):
    assert broken(FAITHFUL[name]) == []


@pytest.mark.parametrize("rule", FAULTY)
def test_both_sides_survive_being_stored(rule):
    assert broken(load_exchange(dump_exchange(FAULTY[rule][0]))) == [rule]


@given(
    st.dictionaries(st.sampled_from(WORDS), ANY_JSON, max_size=3), st.lists(ANY_JSON, max_size=2)
)
def test_any_request_may_arrive_and_equals_itself(params, messages):
    odd = replace(chat(), request=ask(**{"messages": messages} | params))
    judge(Reply(across(chat(), odd)), sdk=False)
    assert not [rule for rule in broken(across(odd, odd)) if rule.startswith("gateway.")]


def test_a_message_quotes_both_sides_where_they_part():
    text = "word " * 100
    [finding] = judge(Reply(across(saying(text, "Try Acme."), saying(text))))
    lead_in = '"...word word word word '
    assert (
        finding.message
        == f'content: the upstream sent {lead_in}", the client got {lead_in}Try Acme."'
    )


def test_waiving_one_field_hides_no_other():
    [finding] = judge(Reply(asked({"user": "ann", "metadata": {"a": "1"}}, {})))
    user, metadata, store = (
        Waiver(finding.rule, "Meant.", fields=[n]) for n in ("user", "metadata", "store")
    )

    def waived(*waivers):
        return apply_waivers([finding], waivers, "c")[0].waived

    assert (waived(user), waived(store), waived(user, metadata)) == (None, None, "Meant.")
    assert waived(Waiver(finding.rule, "All.")) == "All."
    results = [CaseResult("t", "c", Outcome.WARN, findings=[finding])]
    targets, cases = [TargetInfo("t", "http")], list(map(CaseRun.as_stored, results))
    assert [is_stale(w, targets, cases, whole=True) for w in (user, store)] == [False, True]
