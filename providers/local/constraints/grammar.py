"""Describes the allowed output, as grammars and JSON schemas that both decoders understand."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any
from urllib.parse import quote

Schema = dict[str, Any]
ANY_OBJECT: Schema = {"type": "object"}
MOST_MEMBERS = 64  # llguidance keeps those that it has seen in the bits of one integer
_STRUCTURE = {"$defs", "$id", "$schema", "definitions", "discriminator"}
_DESCRIPTIONS = {"$comment", "description", "examples", "title"}
_USAGE = {"default", "deprecated", "readOnly", "writeOnly"}
ANNOTATIONS = _STRUCTURE | _DESCRIPTIONS | _USAGE  # keywords that constrain no value
_PLAIN_OBJECT = {"type", "properties", "required", "additionalProperties", *ANNOTATIONS}
_NAMED_SCHEMAS = ("$defs", "definitions", "patternProperties", "properties")
_INNER_SCHEMAS = ("additionalProperties", "allOf", "anyOf", "items", "oneOf", "prefixItems")


class UnenforceableError(Exception):
    """The decoder cannot guarantee what was asked. The message names the reason."""


@dataclass(frozen=True, eq=False)
class Regex:
    pattern: str


@dataclass(frozen=True, eq=False)
class JsonValue:
    """One JSON value on one line, with at most a space after each comma and colon."""

    schema: Schema


@dataclass(frozen=True, eq=False)
class Repeat:
    """A part that comes zero or more times."""

    part: Grammar


@dataclass(frozen=True, eq=False)
class Maybe:
    part: Grammar


class Series:
    def __init__(self, *parts: Grammar) -> None:
        self.parts = parts


class Either:
    def __init__(self, *parts: Grammar) -> None:
        self.parts = parts


@dataclass(frozen=True, eq=False)
class AnyOrder:
    """Members in any order, each at most once and with commas between them, and then `end`."""

    members: dict[str, Grammar]  # by the text that each begins with; at most MOST_MEMBERS
    required: frozenset[str]
    end: str


@dataclass(frozen=True, eq=False)
class GrammarSource:
    """A whole grammar in GBNF or Lark. It cannot be part of another."""

    text: str


Grammar = Regex | JsonValue | Repeat | Maybe | Series | Either | AnyOrder | GrammarSource


def map_subschemas(schema: Any, change: Callable[[Schema], Schema]) -> Any:
    """Returns a copy with `change` applied to every subschema, innermost first."""
    if isinstance(schema, list):
        return [map_subschemas(inner, change) for inner in schema]
    if not isinstance(schema, dict):
        return schema
    copy = dict(schema)
    for keyword, value in schema.items():
        if keyword in _INNER_SCHEMAS:
            copy[keyword] = map_subschemas(value, change)
        elif keyword in _NAMED_SCHEMAS and isinstance(value, dict):
            copy[keyword] = {name: map_subschemas(inner, change) for name, inner in value.items()}
    return change(copy)


def lists_every_key(schema: Schema) -> bool:
    """Returns whether an object made of its `properties` alone can satisfy the schema."""
    properties = schema.get("properties")
    return (
        isinstance(properties, dict)
        and schema.keys() <= _PLAIN_OBJECT
        and set(schema.get("required", [])) <= properties.keys()
        and schema.get("additionalProperties", False) is False
    )


def closed(schema: Schema) -> Schema:
    """Rules out keys that the schema allows only by not mentioning them.

    It stays out of unions and references, where closing one object can change what another means.
    """

    def inner(part: Any) -> Any:
        is_free_form = not isinstance(part, dict) or part.get("properties") == {}
        return part if is_free_form else closed(part)

    if lists_every_key(schema):
        properties = {name: inner(part) for name, part in schema["properties"].items()}
        return schema | {"properties": properties, "additionalProperties": False}
    return schema | {"items": inner(schema["items"])} if "items" in schema else schema


def property_schema(schema: Schema, name: str) -> Schema:
    """Returns the schema of one property, standing alone with its references intact."""

    def move(inner: Schema) -> Schema:
        inner.pop("$id", None)
        if str(inner.get("$ref")).startswith("#"):
            inner["$ref"] = "#/$defs/root" + inner["$ref"][1:]
        return inner

    pointer = quote(name.replace("~", "~0").replace("/", "~1"))
    return {
        "$defs": {"root": map_subschemas(schema, move)},
        "$ref": f"#/$defs/root/properties/{pointer}",
    }
