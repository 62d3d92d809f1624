"""Rewrites of JSON schemas."""

from collections.abc import Callable
from typing import Any
from urllib.parse import quote

from llmconform.providers.local.constraints.grammar import Schema

ANNOTATIONS = {
    *("$comment", "$defs", "$id", "$schema", "default", "definitions", "deprecated"),
    *("description", "discriminator", "examples", "readOnly", "title", "writeOnly"),
}
_PLAIN_OBJECT = {"type", "properties", "required", "additionalProperties", *ANNOTATIONS}
_NAMED_SCHEMAS = ("$defs", "definitions", "patternProperties", "properties")
_INNER_SCHEMAS = ("additionalProperties", "allOf", "anyOf", "items", "oneOf", "prefixItems")


def rewrite(schema: Any, change: Callable[[Schema], Schema]) -> Any:
    """A copy with `change` applied to every subschema, innermost first."""
    if isinstance(schema, list):
        return [rewrite(inner, change) for inner in schema]
    if not isinstance(schema, dict):
        return schema
    copy = dict(schema)
    for keyword, value in schema.items():
        if keyword in _INNER_SCHEMAS:
            copy[keyword] = rewrite(value, change)
        elif keyword in _NAMED_SCHEMAS and isinstance(value, dict):
            copy[keyword] = {name: rewrite(inner, change) for name, inner in value.items()}
    return change(copy)


def lists_every_key(schema: Schema) -> bool:
    """Whether an object made of its `properties` alone can satisfy the schema."""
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


def of_property(schema: Schema, name: str) -> Schema:
    """The schema of one property, standing alone with its references intact."""

    def move(inner: Schema) -> Schema:
        inner.pop("$id", None)
        if str(inner.get("$ref")).startswith("#"):
            inner["$ref"] = "#/$defs/root" + inner["$ref"][1:]
        return inner

    pointer = quote(name.replace("~", "~0").replace("/", "~1"))
    return {"$defs": {"root": rewrite(schema, move)}, "$ref": f"#/$defs/root/properties/{pointer}"}
