"""Keeps lm-format-enforcer's JSON parser to what it gets right.

Left alone it ignores many keywords, and accepts some text that is not JSON.
"""

import re
from dataclasses import dataclass, replace
from typing import Any, NoReturn, Self
from urllib.parse import unquote

from lmformatenforcer import (
    CharacterLevelParser,
    CharacterLevelParserConfig,
    JsonSchemaParser,
    RegexParser,
)

from llmconform.providers.local.constraints.grammar import Schema, UnenforceableError
from llmconform.providers.local.constraints.schemas import ANNOTATIONS

KEYWORDS = {
    "object": {"properties", "required", "additionalProperties"},
    "array": {"items", "minItems", "maxItems"},
    "string": {"minLength", "maxLength", "pattern"},
    "number": set(),
    "boolean": set(),
    "null": set(),
}
TYPED_KEYWORDS = set().union(*KEYWORDS.values())


@dataclass(frozen=True)
class JsonText(CharacterLevelParser):
    """Handles whitespace itself, and rules out trailing commas and lone surrogates."""

    inner: CharacterLevelParser
    in_string: bool = False
    last: str = ""  # outside strings, the last character that is not a space
    spaced: bool = False

    @classmethod
    def of(cls, schema: Schema, alphabet: str) -> Self:
        config = CharacterLevelParserConfig(
            alphabet=alphabet,
            max_consecutive_whitespaces=2**31,
            force_json_field_order=True,
            max_json_array_length=0,  # no limit
        )
        simplifier = _Simplifier(schema, config)
        root = simplifier.simplify(schema)
        return cls(JsonSchemaParser({**root, "$defs": simplifier.definitions}, config))

    def get_allowed_characters(self) -> str:
        allowed = self.inner.get_allowed_characters()
        if self.in_string:  # the parser does not count a leading space
            return re.sub({'"': " ", "\\": "u"}.get(self.last, "\0"), "", allowed)
        allowed = re.sub(r"[\s\]}]" if self.last == "," else r"\s", "", allowed)
        return allowed + " " if self.last in (",", ":") and not self.spaced else allowed

    def add_character(self, new_character: str) -> CharacterLevelParser:
        if new_character == " " and not self.in_string:
            return replace(self, spaced=True)
        inner = self.inner.add_character(new_character)
        if self.in_string and self.last == "\\":
            return JsonText(inner, in_string=True)
        return JsonText(inner, self.in_string != (new_character == '"'), new_character)

    def can_end(self) -> bool:
        return self.inner.can_end()


def regex_parser(pattern: str, config: CharacterLevelParserConfig) -> CharacterLevelParser:
    try:
        return RegexParser(re.sub(r"\A\^|(?<!\\)\$\Z", "", pattern), config)
    except Exception as error:  # its regex library raises several unrelated types
        _refuse("pattern", f" {pattern!r}: {type(error).__name__} {error}".rstrip())


class _Simplifier:
    """Restates a schema in the forms that the parser enforces, or refuses it."""

    def __init__(self, root: Schema, config: CharacterLevelParserConfig) -> None:
        self._root, self._config = root, config
        self._names: dict[str, str] = {}
        self.definitions: dict[str, Schema] = {}

    def simplify(self, schema: Any) -> Schema:
        if schema is True:
            schema = {}
        if not isinstance(schema, dict):
            _refuse("items" if isinstance(schema, list) else "false", " in this form")
        schema = {key: value for key, value in schema.items() if key not in ANNOTATIONS}
        if not schema:
            return self._define("any", {"type": list(KEYWORDS)})
        if "$ref" in schema:
            _allow_only(schema, "$ref")
            return self._define(schema["$ref"], self._resolve(schema["$ref"]))
        if "anyOf" in schema:
            _allow_only(schema, "anyOf")
            return {"anyOf": list(map(self.simplify, schema["anyOf"]))}
        if "const" in schema or "enum" in schema:
            return _constants(schema)
        _allow_only(schema, "type", *TYPED_KEYWORDS)
        kinds = schema.get("type", list(KEYWORDS))
        if isinstance(kinds, str):
            return self._typed(kinds, schema)
        return {"anyOf": [self._typed(kind, schema) for kind in kinds]}

    def _define(self, key: str, schema: Any) -> Schema:
        if key not in self._names:
            name = self._names[key] = f"d{len(self._names)}"
            self.definitions[name] = self.simplify(schema)
        return {"$ref": f"#/$defs/{self._names[key]}"}

    def _resolve(self, reference: str) -> Any:
        if reference != "#" and not reference.startswith("#/"):
            _refuse("$ref", " to another document or an anchor")
        target: Any = self._root
        try:
            for step in unquote(reference).split("/")[1:]:
                key = step.replace("~1", "/").replace("~0", "~")
                target = target[int(key) if isinstance(target, list) else key]
        except (LookupError, TypeError, ValueError):
            _refuse("$ref", f" to {reference}, which does not exist")
        return target

    def _typed(self, kind: str, schema: Schema) -> Schema:
        typed = {"type": kind} | {
            key: schema[key] for key in KEYWORDS.get(kind, ()) if key in schema
        }
        if kind == "object":
            return self._object(typed)
        if kind == "array":
            return self._array(typed)
        if "pattern" in typed:
            _allow_only(typed, "type", "pattern")
            if re.search(r'"|\\[\\nrt]', typed["pattern"]):
                _refuse("pattern", " with characters that JSON escapes")
            regex_parser(typed["pattern"], self._config)
        return typed

    def _object(self, schema: Schema) -> Schema:
        required, others = schema.get("required", []), schema.get("additionalProperties", True)
        properties = schema.get("properties", {})
        properties = properties | {name: others for name in required if name not in properties}
        if not properties and others is not False:
            return {"type": "object", "additionalProperties": self.simplify(others)}
        if not all(map(_is_plain_text, properties)):
            _refuse("properties", " with names that are empty or need escapes")
        return {
            "type": "object",
            "properties": {name: self.simplify(inner) for name, inner in properties.items()},
            "required": [name for name in properties if name in required],  # sets the key order
        }

    def _array(self, schema: Schema) -> Schema:
        items = self.simplify(schema.get("items", True))
        # The parser counts an inner array twice.
        if self._may_be_array(items) and (schema.get("minItems", 0) > 1 or "maxItems" in schema):
            _refuse("maxItems" if "maxItems" in schema else "minItems", " on an array of arrays")
        return schema | {"items": items}

    def _may_be_array(self, simple: Schema) -> bool:
        if "$ref" in simple:
            target = self.definitions.get(simple["$ref"].rpartition("/")[2])
            return target is None or self._may_be_array(target)  # None: still being defined
        return simple.get("type") == "array" or any(
            map(self._may_be_array, simple.get("anyOf", ()))
        )


def _constants(schema: Schema) -> Schema:
    keyword = "const" if "const" in schema else "enum"
    _allow_only(schema, keyword, "type")
    values = [schema["const"]] if keyword == "const" else schema["enum"]
    if kinds := schema.get("type"):
        kinds = {kinds} if isinstance(kinds, str) else set(kinds)
        values = [value for value in values if kinds & _TYPES.get(type(value), set())]
    texts = [value for value in values if isinstance(value, str)]
    numbers = [value for value in values if type(value) in (int, float)]
    truths = {value for value in values if isinstance(value, bool)}
    if len(truths) == 1 or not values or any(isinstance(value, list | dict) for value in values):
        _refuse(keyword, " with these values")
    if not all(map(_is_plain_text, texts)):
        _refuse(keyword, " with strings that are empty or need escapes")
    options: list[Schema] = [{"enum": group} for group in (texts, numbers) if group]
    options += [{"type": "boolean"}] * bool(truths) + [{"type": "null"}] * (None in values)
    return options[0] if len(options) == 1 else {"anyOf": options}


_TYPES = {
    str: {"string"},
    int: {"integer", "number"},
    float: {"number"},
    bool: {"boolean"},
    type(None): {"null"},
    list: {"array"},
    dict: {"object"},
}


def _is_plain_text(text: str) -> bool:
    return text.isprintable() and bool(re.fullmatch(r'(?! )[^"\\]+', text))


def _allow_only(schema: Schema, *keywords: str) -> None:
    for keyword in schema:
        if keyword not in keywords:
            _refuse(keyword, "" if keywords[0] == "type" and len(keywords) > 2 else " here")


def _refuse(keyword: str, detail: str = "") -> NoReturn:
    raise UnenforceableError(f"lm-format-enforcer cannot enforce '{keyword}'{detail}")
