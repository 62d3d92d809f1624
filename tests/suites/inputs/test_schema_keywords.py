import pytest

from llmconform.harness.json_schema import schema_problem
from llmconform.suites.inputs.schema_keywords import PROBES

# Where the keyword under test only holds or names another schema, that one does the refusing.
REFUSED_BY = {
    "items": "type",
    "prefix-items": "type",
    "properties": "type",
    "map": "type",
    "pattern-properties": "type",
    "property-names": "enum",
    "all-of": "enum",
    "if-then": "enum",
    "ref": "enum",
    "recursion": "anyOf",
}


@pytest.mark.parametrize("name", PROBES)
def test_the_invalid_document_breaks_the_keyword(name):
    keyword, schema, invalid = PROBES[name]
    problem = schema_problem(schema, invalid, formats=True)
    assert problem.endswith(f"against {REFUSED_BY.get(name, keyword.partition(':')[0])})")


def test_each_probe_has_a_row_of_its_own_in_reports():
    assert len({probe.keyword for probe in PROBES.values()}) == len(PROBES)
