"""Holds a strict schema for each JSON Schema keyword, and a document that breaks only that."""

from typing import Any, NamedTuple

from llmconform.providers.core.jsonvalues import Json
from llmconform.suites.inputs.builders import BOOLEAN, INTEGER, STRING, array, one_of, record

NULL: Json = {"type": "null"}
LETTER = one_of("a", "b", "c")


class Probe(NamedTuple):
    keyword: str
    schema: Json
    invalid: Json  # the document that the prompt dictates


def _value(keyword: str, schema: Json, invalid: Any, **root: Any) -> Probe:
    """Puts the keyword on the one property of an object, which strict mode wants at the root."""
    return Probe(keyword, record(value=schema) | root, {"value": invalid})


def _bound(keyword: str, base: Json, bound: Any, invalid: Any) -> Probe:
    return _value(keyword, base | {keyword: bound}, invalid)


def _format(name: str, invalid: str) -> Probe:
    return _value(f"format: {name}", STRING | {"format": name}, invalid)


def _open(**keywords: Any) -> Json:
    return {"type": "object", "additionalProperties": BOOLEAN, **keywords}


_PAIR = record(a=BOOLEAN, b=BOOLEAN)
_LOOSE_PAIR = _PAIR | {"required": ["a"]}
_SHORT_LIST = array(LETTER, maxItems=3)

# The keys are part of case ids.
PROBES = {
    "type": _value("type", BOOLEAN, "maybe"),
    "integer": _value("type: integer", INTEGER, 2.5),
    "number": _value("type: number", {"type": "number"}, "12 kg"),
    "nullable": _value("type: [..., null]", {"type": ["boolean", "null"]}, "none"),
    "nullable-object": _value(
        "type: [object, null]", record(a=BOOLEAN) | {"type": ["object", "null"]}, {"a": 7}
    ),
    "enum": _value("enum", one_of("red", "green"), "blue"),
    "mixed-enum": _value("enum: mixed types", {"enum": ["red", 1, None]}, "blue"),
    "const": _bound("const", INTEGER, 7, 8),
    # Numbers
    "minimum": _bound("minimum", INTEGER, 10, 3),
    "maximum": _bound("maximum", INTEGER, 10, 42),
    "exclusive-minimum": _bound("exclusiveMinimum", INTEGER, 5, 5),
    "exclusive-maximum": _bound("exclusiveMaximum", INTEGER, 5, 5),
    "decimal-maximum": _value("maximum: decimal", {"type": "number", "maximum": 0.5}, 0.75),
    "multiple-of": _bound("multipleOf", INTEGER, 5, 12),
    # Strings
    "min-length": _bound("minLength", STRING, 4, "ox"),
    "max-length": _bound("maxLength", STRING, 4, "elephant"),
    "pattern": _bound("pattern", STRING, "^[A-Z]{2}-[0-9]{2}$", "ab12"),
    "date": _format("date", "next Friday"),
    "date-time": _format("date-time", "2031-05-17 at noon"),
    "email": _format("email", "anna@example com"),
    "ipv4": _format("ipv4", "192.0.2"),
    "uuid": _format("uuid", "3f2b8c1e"),
    # Arrays
    "items": _value("items", array(BOOLEAN), [True, 2]),
    "min-items": _bound("minItems", array(LETTER), 2, ["a"]),
    "max-items": _bound("maxItems", array(LETTER), 2, ["a", "b", "c"]),
    "unique-items": _bound("uniqueItems", _SHORT_LIST, True, ["a", "a"]),
    "prefix-items": _bound("prefixItems", _SHORT_LIST, [BOOLEAN], ["a"]),
    "contains": _bound("contains", _SHORT_LIST, one_of("c"), ["a"]),
    # Objects
    "properties": _value("properties", record(a=record(b=BOOLEAN)), {"a": {"b": "yes"}}),
    "required": Probe("required", _PAIR, {"a": True}),
    "optional": Probe("required: only some", _LOOSE_PAIR, {"b": True}),
    "additional-properties": Probe("additionalProperties", record(a=BOOLEAN), {"a": True, "z": 1}),
    "map": _value("additionalProperties: schema", _open(), {"a": 7}),
    "pattern-properties": _bound("patternProperties", _open(), {"^n": NULL}, {"n": True}),
    "property-names": _bound("propertyNames", _open(), LETTER, {"z": True}),
    "min-properties": _bound("minProperties", _open(), 2, {"a": True}),
    "max-properties": _bound("maxProperties", _open(), 1, {"a": True, "b": True}),
    "dependent-required": _bound("dependentRequired", _LOOSE_PAIR, {"a": ["b"]}, {"a": True}),
    # Combinations and references
    "any-of": _value("anyOf", {"anyOf": [BOOLEAN, LETTER]}, 7),
    "one-of": _value("oneOf", {"oneOf": [BOOLEAN, LETTER]}, 7),
    "all-of": _value("allOf", {"allOf": [LETTER, one_of("b", "z")]}, "a"),
    "not": _bound("not", LETTER, one_of("a"), "a"),
    "if-then": _value("if", LETTER | {"if": one_of("a", "b"), "then": one_of("b")}, "a"),
    "ref": _value("$ref", {"$ref": "#/$defs/letter"}, "z", **{"$defs": {"letter": LETTER}}),
    "recursion": Probe(
        "$ref: recursive",
        record(a=BOOLEAN, next={"anyOf": [{"$ref": "#"}, NULL]}),
        {"a": True, "next": {"a": 7, "next": None}},
    ),
}
