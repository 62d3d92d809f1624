import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from llmconform.harness.wording import json_problem, show, stops_short
from llmconform.providers.core.jsonvalues import MAX_DEPTH, is_too_deep, parse_json

scalars = st.none() | st.booleans() | st.floats(allow_nan=False, allow_infinity=False) | st.text()


@given(st.dictionaries(st.text(max_size=3), scalars | st.lists(scalars, max_size=2), max_size=3))
def test_every_beginning_of_an_object_stops_short(value):
    text = json.dumps(value)
    assert all(stops_short(text[:length]) for length in range(1, len(text)))
    assert not stops_short(text)


@pytest.mark.parametrize(
    ("text", "problem"),
    [
        (" ", "it is empty"),
        ("{} {}", 'extra data at "{}"'),
        ("[NaN]", "JSON has no NaN"),
        ("[" * 100_000, "it is nested more than 100 levels deep"),
        ("no", 'expecting value at "no"'),
    ],
    ids=range(5),
)
def test_other_problems_are_named_for_what_they_are(text, problem):
    assert json_problem(text) == problem
    assert not stops_short(text)


@pytest.mark.parametrize("text", ["tr", "-", "12.", "1e-", '"caf\\u00'])
def test_the_beginning_of_a_scalar_stops_short(text):
    assert stops_short(text)


def test_half_a_surrogate_pair_is_json():
    assert parse_json('"\\ud83c"') == "\ud83c"


def test_a_large_value_is_sketched():
    assert (
        show({"a": [[[[1]]]], "b": list(range(99))})
        == '{"a": [[[...]]], "b": [0, 1, 2, 3, 4, 5, ...]}'
    )


def nested(depth, wrap):
    value = 1
    for _ in range(depth):
        value = wrap(value)
    return value


@pytest.mark.parametrize("wrap", [lambda inner: [0, inner], lambda inner: {"a": "b", "c": inner}])
def test_the_depth_limit_is_exact_and_needs_no_recursion(wrap):
    depths = [0, 1, MAX_DEPTH, MAX_DEPTH + 1, 5000]
    assert [is_too_deep(nested(n, wrap)) for n in depths] == [False, False, False, True, True]


@pytest.mark.parametrize("number", [2**64 + 1, -(2**63) - 1, 10**20 + 1])
def test_an_integer_beyond_64_bits_keeps_its_digits(number):
    assert parse_json(f'{{"id": {number}}}') == {"id": number}
