"""Builds a JSON schema out of lm-format-enforcer's regex, sequence and union parsers.

Its own JSON parser ignores many keywords without a word, and lets through text that is not JSON:
trailing commas, and all manner of things once two branches of an `anyOf` are alive together.
"""

import json
from typing import Any, NoReturn

import jsonschema_rs

from llmconform.providers.core.jsonvalues import follow_reference
from llmconform.providers.local.constraints.enforcer.parsers import (
    Deferred,
    Escaped,
    Parser,
    Repeated,
    either,
    matching,
    series,
)
from llmconform.providers.local.constraints.grammar import Schema, UnenforceableError
from llmconform.providers.local.constraints.schemas import ANNOTATIONS

TYPES = ["object", "array", "string", "number", "boolean", "null"]
KEYWORDS = {
    *("type", "properties", "required", "additionalProperties"),
    *("items", "minItems", "maxItems", "minLength", "maxLength", "pattern"),
}
INTEGER = "-?(0|[1-9][0-9]*)"
SCALARS = {
    "integer": INTEGER,
    "number": INTEGER + r"(\.[0-9]+)?([eE][-+]?[0-9]{1,2})?",
    "boolean": "true|false",
    "null": "null",
}
COMMA, COLON = either(",", ", "), either(":", ": ")


class SchemaBuilder:
    def __init__(self, root: Schema, alphabet: str) -> None:
        self._root, self._alphabet = root, alphabet
        self._shared: dict[str, Parser] = {}

    def build(self, schema: Any) -> Parser:
        if schema is True:
            schema = {}
        if not isinstance(schema, dict):
            _refuse("items" if isinstance(schema, list) else "false", " in this form")
        schema = {key: value for key, value in schema.items() if key not in ANNOTATIONS}
        if not schema:
            return self._share("anything", {"type": TYPES})
        if "$ref" in schema:
            _stands_alone(schema, "$ref")
            return self._share(schema["$ref"], self._resolve(schema["$ref"]))
        if "anyOf" in schema:
            _stands_alone(schema, "anyOf")
            return either(*map(self.build, schema["anyOf"]))
        for keyword in schema:
            if keyword not in (*KEYWORDS, "const", "enum"):
                _refuse(keyword)
        if "const" in schema or "enum" in schema:
            return _constants(schema)
        kinds = schema.get("type", TYPES)
        return either(
            *(self._typed(kind, schema) for kind in ([kinds] if isinstance(kinds, str) else kinds))
        )

    def _share(self, key: str, schema: Any) -> Parser:
        if key not in self._shared:
            self._shared[key] = Deferred(lambda: self._shared[key])
            self._shared[key] = self.build(schema)
        return self._shared[key]

    def _resolve(self, reference: str) -> Any:
        if reference != "#" and not reference.startswith("#/"):
            _refuse("$ref", " to another document or an anchor")
        try:
            return follow_reference(self._root, reference)
        except LookupError:
            _refuse("$ref", f" to {reference}, which does not exist")

    def _typed(self, kind: str, schema: Schema) -> Parser:
        if kind == "object":
            return self._object(schema)
        if kind == "array":
            item = self.build(schema.get("items", True))
            return series("[", _listed(item, *_bounds(schema, "minItems", "maxItems")), "]")
        if kind == "string":
            return series('"', Escaped(self._text(schema)), '"')
        return matching(SCALARS[kind], "")

    def _text(self, schema: Schema) -> Parser:
        bounds = _bounds(schema, "minLength", "maxLength")
        if "pattern" not in schema:
            return Repeated(matching(r".|\n", self._alphabet), *bounds)
        if bounds != (0, None):
            _refuse("pattern", " together with a length")
        return matching(schema["pattern"], self._alphabet)

    def _object(self, schema: Schema) -> Parser:
        required, others = schema.get("required", []), schema.get("additionalProperties", True)
        properties = schema.get("properties", {})
        properties = properties | {name: others for name in required if name not in properties}
        if not properties and others is not False:
            return series(
                "{", _listed(series(self._typed("string", {}), COLON, self.build(others))), "}"
            )
        # Built from the last property backwards: `first` has no comma before it, and `later` has.
        first = series("}")
        later: list[Parser] = [first]
        for name in reversed(properties):
            member = series(_json(name), COLON, self.build(properties[name]))
            if name in required:
                first, later = series(member, *later), [series(COMMA, member), *later]
            else:
                first = either(series(member, *later), first)
                later = [either(series(COMMA, member), ""), *later]
        return series("{", first)


def _listed(item: Parser, least: int = 0, most: int | None = None) -> Parser:
    if most == 0:
        return series()
    items = series(item, Repeated(series(COMMA, item), least - 1, most and most - 1))
    return items if least else either(items, "")


def _bounds(schema: Schema, least: str, most: str) -> tuple[int, int | None]:
    if most in schema and schema.get(least, 0) > schema[most]:
        _refuse(least, f" above '{most}'")
    return schema.get(least, 0), schema.get(most)


def _constants(schema: Schema) -> Parser:
    keyword = "const" if "const" in schema else "enum"
    values = [schema["const"]] if keyword == "const" else schema["enum"]
    for structural in schema.keys() & {"properties", "additionalProperties", "items"}:
        _refuse(structural, f" beside '{keyword}'")  # a validator would fetch their references
    try:
        values = list(filter(jsonschema_rs.Draft202012Validator(schema).is_valid, values))
    except ValueError:
        values = []
    if not values:
        _refuse(keyword, " with no value that fits the rest of the schema")
    return either(*map(_json, values))


def _json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)


def _stands_alone(schema: Schema, keyword: str) -> None:
    for other in schema.keys() - {keyword}:
        _refuse(other, f" beside '{keyword}'")


def _refuse(keyword: str, detail: str = "") -> NoReturn:
    raise UnenforceableError(f"lm-format-enforcer cannot enforce '{keyword}'{detail}")
