import re

import jsonschema_rs
import pytest
from hypothesis import given
from hypothesis import strategies as st

from llmconform.providers.scripted.model.examples import Schema, grammar_to_regex, matches
from tests.providers.scripted.schemas import INTEGER, NULL, SCHEMAS, STRING, array, closed

FORMATS = ["date", "date-time", "time", "duration", "email", "hostname", "ipv4", "ipv6", "uuid"]


def web_of_definitions(size):
    links = {f"d{n}": {"anyOf": [{"$ref": f"#/$defs/d{n}"}, NULL]} for n in range(size)}
    return {"$defs": dict.fromkeys(links, closed(**links)), "$ref": "#/$defs/d0"}


def assert_satisfied(schema, hints=()):
    (value,) = Schema(schema).instance(hints)
    jsonschema_rs.validate(schema, value, validate_formats=True)


@pytest.mark.parametrize(
    "schema",
    [
        {},
        {"const": None},
        {"enum": [1, "a", None], "type": "string"},
        {"type": "integer", "exclusiveMinimum": 100, "multipleOf": 7},
        {"type": "integer", "exclusiveMaximum": -3},
        {"type": "integer", "minimum": 10**20},
        {"type": "number", "exclusiveMinimum": 0.1, "exclusiveMaximum": 0.2},
        {"type": "number", "minimum": 0.3, "multipleOf": 0.25},
        {"type": "number", "not": INTEGER},
        {"type": "string", "minLength": 300},
        {"type": "string", "maxLength": 0},
        {"type": "string", "pattern": r"^[A-Z]{3}-\d{4}$"},
        {"type": "string", "pattern": r"^(ab)+$", "minLength": 11, "maxLength": 12},
        {"type": "string", "pattern": r"^(?=.*\d)(?=.*[A-Z])\w{8}$"},
        {"type": "string", "pattern": r"^(?<word>\p{Lu}[\p{L}]+) [^\s\w]$"},
        *({"type": "string", "format": name} for name in FORMATS),
        array(INTEGER, minItems=30, uniqueItems=True),
        array({"type": "boolean"}, minItems=5),
        array(closed(a=STRING), minItems=3, uniqueItems=True),
        array(STRING, maxItems=0),
        array(False, prefixItems=[STRING, INTEGER], minItems=2),
        array(INTEGER, contains={"minimum": 9}, minContains=2, uniqueItems=True),
        {"type": "object", "minProperties": 2, "additionalProperties": INTEGER},
        {"minProperties": 1, "patternProperties": {"^x_": INTEGER}, "additionalProperties": False},
        {"type": "object", "minProperties": 2, "propertyNames": {"pattern": "^[A-Z]$"}},
        {"type": "object", "properties": {"a": STRING, "b": STRING}, "maxProperties": 1},
        {"type": "object", "properties": {"a": False}, "required": ["b"]},
        {"type": "object", "required": ["a"], "dependentRequired": {"a": ["b"]}},
        {"allOf": [{"properties": {"a": INTEGER}}, {"properties": {"a": {"minimum": 5}}}]},
        {"oneOf": [{"type": "integer", "multipleOf": 2}, {"type": "integer", "minimum": 1}]},
        closed(a=INTEGER) | {"if": closed(a={"minimum": 0}), "then": closed(a={"const": 9})},
        closed(children=array({"$ref": "#"})),
        closed(next={"anyOf": [{"$ref": "#"}, NULL]}),
        closed(const={"$ref": "#/definitions/a~1b"}) | {"definitions": {"a/b": INTEGER}},
        closed(**{f"field{n}": closed(inner=STRING) for n in range(100)}),
        web_of_definitions(8),
        {"$schema": "http://json-schema.org/draft-07/schema#", "items": [INTEGER], "minItems": 1},
    ],
    ids=lambda schema: str(schema)[:60],
)
def test_the_instance_is_valid(schema):
    assert_satisfied(schema)
    assert_satisfied(schema, ["Oban"])


@given(SCHEMAS, st.lists(st.text(max_size=4), max_size=2))
def test_any_nesting_is_satisfied(schema, hints):
    assert_satisfied(schema, hints)


@pytest.mark.parametrize(
    "schema",
    [
        {"type": "integer", "minimum": 2, "maximum": 1},
        {"type": "string", "pattern": "("},
        {"not": {}},
        {"$ref": "#"},
        {"$ref": "#/nowhere"},
        closed(again={"$ref": "#"}),
    ],
    ids=str,
)
def test_an_impossible_schema_has_no_instance(schema):
    assert Schema(schema).instance() == []


def test_a_reference_outside_the_schema_is_not_followed(tmp_path):
    (tmp_path / "other.json").write_text('{"const": 1}')
    assert not Schema({"$ref": (tmp_path / "other.json").as_uri()}).allows(1)


def test_hints_fill_strings_and_pick_from_an_enum():
    schema = closed(city=STRING, unit={"enum": ["C", "F"]})
    assert Schema(schema).instance(["Oban", "F"]) == [{"city": "Oban", "unit": "F"}]


@given(st.text(r"ab[]^$.|()*+?{}1,\dw-", max_size=8))
def test_no_pattern_crashes_the_expansion(pattern):
    assert all(isinstance(text, str) for text in matches(pattern))


def test_a_grammar_becomes_a_pattern_for_its_language():
    grammar = r"""
        root ::= item (", " item){1,2} "\n"  # a list
        item ::= [0-9]+ | "(" item ")" | "a.b"
    """
    pattern = grammar_to_regex(grammar)
    assert re.fullmatch(pattern, "12, ((3)), a.b\n")
    assert not re.fullmatch(pattern, "12, (3\n")
    assert not re.fullmatch(pattern, "1, a-b\n")
