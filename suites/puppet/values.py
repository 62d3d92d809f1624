"""The arguments that the puppet passes, each with the schema of the tool that takes it."""

from typing import Any

from llmconform.providers.core.jsonvalues import Json
from llmconform.suites.inputs.schemas import INTEGER, NULL, STRING, array
from llmconform.suites.inputs.values import CONTROL, DOCUMENTS, FILE, WORDS, filled, schema_of

MAYBE_TEXT: Json = {"anyOf": [STRING, NULL]}
# Beside the corpus that real models are asked to repeat, whose values must be easy to copy.
MORE_VALUES: Json = {
    "first-line-break": "\na",
    "last-line-break": "a\nb\n",
    "only-line-break": "\n",
    "quotes": "say \"hi\" and 'bye'",
    "last-backslash": "C:\\",
    "braces": "if (a) { b(); } }",
    "assignment": "a=1, b=[2]",
    "control": "a\x1b[0m\x08",
    "python-none": "None",
    "whole-float": 2.0,
    "huge": 10**20 + 1,
    "strings": ["a", "1", "", "true"],
    "lists": [[1, 2], [3]],
}
# Values whose schema says less about their type, so that a parser has to go by what was written.
LOOSELY_TYPED: dict[str, tuple[Any, Json]] = {
    "nullable-digits": ("007", MAYBE_TEXT),
    "nullable-null": (None, MAYBE_TEXT),
    "nullable-number": (7, {"anyOf": [INTEGER, NULL]}),
    "nullable-list": (["a"], {"anyOf": [array(STRING), NULL]}),
    "type-list": ("12", {"type": ["string", "null"]}),
    "free-object": ({"a": [1, None, {"b": "c"}], "d": True}, {"type": "object"}),
    "free-array": ([1, "1", False], {"type": "array"}),
    "empty-object": ({}, {"type": "object"}),
    "enum": ("1", {"enum": ["1", "2"]}),
    "reference": ({"id": 7}, {"$ref": "#/$defs/Row"}),
}
DEFINITIONS: Json = {"$defs": {"Row": {"type": "object", "properties": {"id": INTEGER}}}}
KEYS = {"key-name": "name", "key-dash": "dry-run", "key-space": "first name", "key-accent": "größe"}


def _parameters(**properties: Json) -> Json:
    uses_reference = any("$ref" in schema for schema in properties.values())
    return {"type": "object", "properties": properties} | (DEFINITIONS if uses_reference else {})


def _all_arguments() -> dict[str, tuple[Json, Json]]:
    corpus = {
        f"{kind}-{name}".lower(): value
        for kind, document in (DOCUMENTS | {"long": FILE}).items()
        for name, value in filled(document, WORDS[0]).items()
        if name != CONTROL
    }
    typed = {
        name: (one, schema_of(one, pinned=False)) for name, one in (corpus | MORE_VALUES).items()
    }
    found = {
        name: ({"value": value}, _parameters(value=schema))
        for name, (value, schema) in (typed | LOOSELY_TYPED).items()
    }
    found |= {name: ({key: "a"}, _parameters(**{key: STRING})) for name, key in KEYS.items()}
    found["other-order"] = (
        {"a": "x", "b": 1},
        _parameters(b=INTEGER, a=STRING) | {"required": ["b", "a"]},
    )
    return found


# By a name that is part of case ids and of faults: the arguments, and the tool's parameters.
ARGUMENTS = _all_arguments()
