"""Flattens the references and combinators of a JSON Schema into plain alternatives."""

from collections.abc import Callable, Iterator
from typing import Any

from llmconform.providers.core.jsonvalues import Json, follow_reference

MAPS = {"properties", "patternProperties", "dependentSchemas", "$defs", "definitions"}
DATA = {"const", "enum", "default", "examples", "dependentRequired"}
COMBINATORS = {"$ref", "allOf", "anyOf", "oneOf", "if", "then", "else"}
TYPE_CLUES = {
    "object": {"properties", "required", "additionalProperties", "minProperties"},
    "array": {"items", "prefixItems", "contains", "minItems"},
    "number": {"minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"},
}
ALL_TYPES = ["string", "number", "boolean", "object", "array", "null"]


def anchored(schema: Any) -> Any:
    """The schema in draft 2020-12, rewritten to stand at `#/$defs/root` of another."""
    if isinstance(schema, list):
        return [anchored(item) for item in schema]
    if not isinstance(schema, dict):
        return schema
    moved: Json = {}
    for key, value in schema.items():
        if key == "$ref" and (value == "#" or str(value).startswith("#/")):
            moved[key] = f"#/$defs/root{value[1:]}"
        elif key in MAPS and isinstance(value, dict):
            moved[key] = {name: anchored(inner) for name, inner in value.items()}
        elif key not in ("$schema", "$id"):
            moved[key] = value if key in DATA else anchored(value)
    if isinstance(moved.get("items"), list):
        moved |= {"prefixItems": moved["items"], "items": moved.pop("additionalItems", True)}
    return moved


def shapes(schema: Any, document: Json) -> Iterator[Json]:
    """Schemas without combinators at the top. Most values of one are values of `schema`."""
    if not isinstance(schema, dict):
        return iter([{}] if schema else [])
    parts = list(schema.get("allOf", []))
    if "$ref" in schema:
        parts.append(_resolve(schema["$ref"], document))
    choices = [[part] for part in parts]
    choices += [schema[key] for key in ("anyOf", "oneOf") if key in schema]
    if "if" in schema:
        taken = {"allOf": [schema["if"], schema.get("then", True)]}
        choices.append([taken, schema.get("else", True)])

    def combine(shape: Json, remaining: list[list[Any]]) -> Iterator[Json]:
        if not remaining:
            yield shape
            return
        for branch in remaining[0]:
            for other in shapes(branch, document):
                yield from combine(_merged(shape, other), remaining[1:])

    return combine({key: schema[key] for key in schema if key not in COMBINATORS}, choices)


def types_of(shape: Json) -> list[str]:
    """The types to try, with null last."""
    if "type" not in shape:
        return sorted(ALL_TYPES, key=lambda kind: not TYPE_CLUES.get(kind, set()) & shape.keys())
    listed = [shape["type"]] if isinstance(shape["type"], str) else shape["type"]
    return sorted(listed, key=lambda kind: kind == "null")


def _resolve(reference: str, document: Json) -> Any:
    """What a reference points to; anything, if it is not a pointer into the document."""
    try:
        return follow_reference(document, reference)
    except LookupError:
        return True


def _merged(first: Json, second: Json) -> Json:
    merged = first | second
    for key in first.keys() & second.keys():
        if tighten := _tightener(key):
            merged[key] = tighten(first[key], second[key])
    return merged


def _tightener(keyword: str) -> Callable[[Any, Any], Any] | None:
    if keyword.startswith(("min", "exclusiveMin")):
        return max
    if keyword.startswith(("max", "exclusiveMax")):
        return min
    return {
        "required": lambda first, second: [*first, *second],
        "items": _both,
        "properties": lambda first, second: {
            key: _both(first.get(key, True), second.get(key, True)) for key in first | second
        },
    }.get(keyword)


def _both(first: Any, second: Any) -> Json:
    return {"allOf": [first, second]}
