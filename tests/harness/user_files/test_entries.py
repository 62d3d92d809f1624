import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from llmconform.harness.user_files.entries import json_records

values = st.recursive(
    st.integers(0, 9) | st.text("[]{},:a\n", max_size=3),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.text("a,", max_size=1), inner),
    max_leaves=4,
)
records = st.lists(values.map(lambda value: {"v": value}), min_size=1, max_size=3)


def read(text):
    return list(json_records(text.splitlines(keepends=True)))


@given(records, st.sampled_from([None, 0, 2]), st.sampled_from(["", "\n", "\n\n", "\n\ufeff"]))
def test_every_layout_gives_the_same_records(records, indent, gap):
    joined = gap.join(json.dumps(record, indent=indent) for record in records)
    for text in (joined, json.dumps(records, indent=indent)):
        assert [record.value for record in read(text)] == records


@given(records, st.data())
def test_a_line_that_is_cut_anywhere_costs_only_itself(records, data):
    lines = list(map(json.dumps, records))
    at = data.draw(st.integers(0, len(lines)))
    lines.insert(at, lines[0][: data.draw(st.integers(1, len(lines[0]) - 1))])
    found = read("\n".join(lines))
    assert found.pop(at).place.startswith(f"line {at + 1}, column")
    assert [record.value for record in found] == records


def test_a_fault_in_an_array_is_named_by_its_own_line():
    [record] = read('[\n{"a": },\n{"a": 1}\n]\n')
    assert (record.place, record.problem) == (
        "line 2, column 7",
        "not valid JSON: Expecting value.",
    )


@pytest.mark.parametrize("depth", [100, 600, 100_000])
def test_a_record_past_the_depth_limit_is_a_problem(depth):
    [record] = read(f'{{"a": {"[" * depth}{"]" * depth}}}')
    assert "more than 100 levels" in record.problem
