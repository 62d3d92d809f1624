"""Puts any JSON value in any field, and checks what the judge makes of it."""

from hypothesis import strategies as st

from llmconform.harness.reply import Reply
from llmconform.harness.rules import judge
from llmconform.harness.rules.core.registry import MAX_MESSAGE_CHARACTERS

ODD_VALUES = [
    None,
    True,
    0,
    -1,
    10**30,
    10**400,
    1e308,
    "",
    "stop",
    "\ud800",
    [],
    {},
    [[]],
    [{}],
    [None],
]
json_values = st.recursive(
    st.sampled_from(ODD_VALUES) | st.integers() | st.text(max_size=5),
    lambda inner: (
        st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=3), inner, max_size=3)
    ),
    max_leaves=5,
)


def judged(exchange, sdk=False):
    """Returns the findings, after reading what no rule does and checking that each can be shown."""
    reply = Reply(exchange)
    assert isinstance(reply.text, str)
    assert len(reply.output_times) <= len(reply.events)
    assert reply.first_answer_at in (None, *reply.output_times)
    findings = judge(reply, sdk=sdk)
    for finding in findings:
        text = finding.message + (finding.sdk or "")
        assert len(text.encode().decode().splitlines()) == 1
        assert len(finding.message) <= MAX_MESSAGE_CHARACTERS
    return findings


def mutants(value, replacement):
    """Yields `value` with each of its parts in turn replaced."""
    yield replacement
    if isinstance(value, dict):
        for key in value:
            yield from (value | {key: part} for part in mutants(value[key], replacement))
    elif isinstance(value, list):
        for n in range(len(value)):
            yield from (
                [*value[:n], part, *value[n + 1 :]] for part in mutants(value[n], replacement)
            )
