"""Builds the JSON Schemas that the cases send, and reads the user's own from files."""

import json
import re
from pathlib import Path
from typing import Any, NamedTuple

from llmconform.harness.files import read_text
from llmconform.harness.json_schema import UncheckableError, schema_problems
from llmconform.providers.core.errors import SetupError
from llmconform.providers.core.jsonvalues import (
    MAX_DEPTH,
    TOO_DEEP,
    Json,
    as_dict,
    is_too_deep,
    load_json,
)

STRING: Json = {"type": "string"}
INTEGER: Json = {"type": "integer"}
BOOLEAN: Json = {"type": "boolean"}
NULL: Json = {"type": "null"}


def record(**properties: Json) -> Json:
    """Returns an object's schema for strict mode: every property required, and no others."""
    return {
        "type": "object",
        "properties": properties,
        "required": list(properties),
        "additionalProperties": False,
    }


def one_of(*texts: str) -> Json:
    return {"type": "string", "enum": list(texts)}


def array(items: Json, **keywords: Any) -> Json:
    return {"type": "array", "items": items, **keywords}


def json_schema(schema: Json, *, strict: bool = True) -> Json:
    """Returns a value for `response_format`."""
    wrapper = {"name": "answer", "strict": strict, "schema": schema}
    return {"type": "json_schema", "json_schema": wrapper}


# A strict schema for each keyword, and a document that breaks only that keyword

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


def _pattern(kind: str, pattern: str, invalid: str) -> Probe:
    return _value(f"pattern: {kind}", STRING | {"pattern": pattern}, invalid)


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
    "pattern-digits": _pattern(r"\d", r"^\d{3}-\d{2}$", "ab12"),
    "pattern-word": _pattern(r"\w", r"^\w{2,6}\.\w{2}$", "read me"),
    "pattern-space": _pattern(r"\s", r"^[a-z]{2}\s\S{2}$", "ab12"),
    "pattern-class": _pattern("escapes in a class", r"^[\w.-]{2,4}@[^\s@]{2}$", "ab 12"),
    # No `(?:`, which kills Ollama 0.24.0, and so would leave all later cases unjudged.
    "pattern-groups": _pattern("groups", "^(red|green)(-[0-9])?$", "blue"),
    "pattern-unanchored": _pattern("unanchored", "[0-9]{2}", "ab"),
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


# The schemas of --schemas

SCHEMA_DEPTH = MAX_DEPTH - 4  # levels, without those of the request around it
ROOT_KEYWORDS = {"type", "properties", "items", "enum", "const", "$ref", "anyOf", "oneOf", "allOf"}


def load_schemas(root: Path) -> dict[str, Json]:
    """Returns every schema in a folder, at any depth, by a name fit for a case id."""
    schemas: dict[str, Json] = {}
    for path in _json_files(root):
        name = re.sub(r"[^\w.-]+", "-", path.relative_to(root).with_suffix("").as_posix())
        if name in schemas:
            raise SetupError(f"{path} would share the case name {name!r}. Rename it.")
        schemas[name] = _load(path)
    if not schemas:
        raise SetupError(f"--schemas: {root} holds no .json files.")
    return schemas


def _json_files(root: Path) -> list[Path]:
    return sorted(
        path
        for path in root.rglob("*")
        if path.suffix.lower() == ".json"
        and not path.is_dir()
        and not any(part.startswith(".") for part in path.relative_to(root).parts)
    )


def _load(path: Path) -> Json:
    try:
        schema = _unwrapped(load_json(read_text(path)))
    except json.JSONDecodeError as error:
        raise SetupError(f"{path}, line {error.lineno}: not JSON ({error.msg}).") from None
    except ValueError as error:
        raise SetupError(f"{path} is not JSON: {error}.") from None
    if is_too_deep(schema, SCHEMA_DEPTH):
        raise SetupError(f"{path} is {TOO_DEEP} in a request, which is the limit.")
    # Any object is a schema, but one with none of these is more likely a sample of data.
    if not isinstance(schema, dict) or ROOT_KEYWORDS.isdisjoint(schema):
        raise SetupError(f'{path} should hold a JSON Schema, such as {{"type": "object", ...}}.')
    try:
        schema_problems(schema, None)
    except UncheckableError as error:
        raise SetupError(f"{path} is not a usable JSON Schema: {error}.") from None
    return schema


def _unwrapped(value: object) -> object:
    """Returns the schema, which may be inside a whole `response_format` or its `json_schema`."""
    wrapper = as_dict(as_dict(value).get("json_schema", value))
    return wrapper["schema"] if "schema" in wrapper and "type" not in wrapper else value
