"""Makes up a value that satisfies a JSON Schema.

Candidates are generated from the keywords that describe a value directly, and a real validator
filters them. So `not` and the like need no code here, and no invalid value gets out.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from fractions import Fraction
from itertools import chain, count, islice
from typing import Any, NoReturn

import jsonschema_rs

from llmconform.providers.core.jsonvalues import Json, follow_reference
from llmconform.providers.scripted.model import regex_examples, tokens

# Past either of these only what is required is made, so that recursive schemas stay small.
OPTIONAL_DEPTH = 3  # levels of nesting
OPTIONAL_STEPS = 60  # subschemas visited
MAX_STEPS = 10_000
VARIATIONS = 6  # attempts at an array; an object gets the square of it
MAX_SIZE = 100_000  # characters of a string, or items of an array
FORMATS = {
    "date": "{year}-05-17",
    "date-time": "{year}-05-17T09:30:00Z",
    "duration": "P{n}D",
    "email": "keeper{n}@example.com",
    "hostname": "host{n}.example.com",
    "ipv4": "192.0.2.{n}",
    "ipv6": "2001:db8::{n}",
    "iri": "https://example.com/{n}",
    "json-pointer": "/{n}",
    "time": "09:{n:02}:00Z",
    "uri": "https://example.com/{n}",
    "uuid": "00000000-0000-4000-8000-{n:012}",
}
FORMATS |= {"idn-email": FORMATS["email"], "url": FORMATS["uri"]}
SCHEMA_MAP_KEYWORDS = {
    "properties",
    "patternProperties",
    "dependentSchemas",
    "$defs",
    "definitions",
}
DATA_KEYWORDS = {"const", "enum", "default", "examples", "dependentRequired"}
COMBINATORS = {"$ref", "allOf", "anyOf", "oneOf", "if", "then", "else"}
KEYWORDS_OF_TYPE = {
    "object": {"properties", "required", "additionalProperties", "minProperties"},
    "array": {"items", "prefixItems", "contains", "minItems"},
    "number": {"minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"},
}
ALL_TYPES = ["string", "number", "boolean", "object", "array", "null"]


class Schema:
    """A JSON Schema that can check a value, and make one up."""

    def __init__(self, schema: Json) -> None:
        self._root = _rebased(schema)
        self._document = {"$defs": {"root": self._root}}
        self._hints: Sequence[str] = ()
        self._steps = 0

    @property
    def takes_one_string(self) -> bool:
        """Returns whether the schema is an object with just one property of free text."""
        fields = self._root.get("properties", {}).values()
        strings = [f for f in fields if isinstance(f, dict) and f.get("type") == "string"]
        return sum("enum" not in field for field in strings) == 1

    def allows(self, value: Any) -> bool:
        return any(True for _ in self._valid(self._root, iter([value])))

    def ordered(self, value: Any) -> Any:
        """Returns `value` with its keys in the schema's order, as constrained decoding would."""
        if not isinstance(value, dict):
            return value
        return {key: value[key] for key in self._root.get("properties", {}) if key in value} | value

    def instance(self, hints: Sequence[str] = ()) -> list[Any]:
        """Returns a list of one valid value, or an empty list. Strings are `hints` if they fit."""
        self._hints, self._steps = hints, 0
        with suppress(RecursionError):
            return list(islice(self._values(self._root, 0), 1))
        return []

    def _required_only(self, depth: int) -> bool:
        return depth > OPTIONAL_DEPTH or self._steps > OPTIONAL_STEPS

    def _values(self, schema: Any, depth: int) -> Iterator[Any]:
        self._steps += 1
        if self._steps > MAX_STEPS:
            raise RecursionError
        options = list(islice(_flatten(schema, self._document), 64))
        if self._required_only(depth):
            options.sort(key=lambda shape: _types_of(shape)[:1] in (["object"], ["array"]))
        proposed = (value for shape in options for value in self._candidates(shape, depth))
        return self._valid(schema, proposed)

    def _valid(self, schema: Any, values: Iterator[Any]) -> Iterator[Any]:
        with suppress(ValueError):  # a schema that does not compile, or a lone surrogate
            validator = jsonschema_rs.Draft202012Validator(
                {**self._document, "allOf": [schema]}, validate_formats=True, retriever=_no_fetching
            )
            yield from filter(validator.is_valid, values)

    def _candidates(self, shape: Json, depth: int) -> Iterator[Any]:
        if "const" in shape or "enum" in shape:
            listed = [shape["const"]] if "const" in shape else shape["enum"]
            yield from sorted(listed, key=lambda value: value not in self._hints)
            return
        kinds = _types_of(shape)
        for kind in reversed(kinds) if self._required_only(depth) and "null" in kinds else kinds:
            match kind:
                case "object":
                    yield from self._objects(shape, depth + 1)
                case "array":
                    yield from self._arrays(shape, depth + 1)
                case "string":
                    yield from _strings(shape, self._hints)
                case "integer" | "number":
                    yield from _numbers(shape)
                case _:
                    yield from (True, False) if kind == "boolean" else (None,)

    def _objects(self, shape: Json, depth: int) -> Iterator[Json]:
        declared, required = shape.get("properties", {}), list(shape.get("required", []))
        required += [k for key in required for k in shape.get("dependentRequired", {}).get(key, [])]
        fields = declared | {
            key: shape.get("additionalProperties", True) for key in required if key not in declared
        }
        extra = (field for field in self._extra_fields(shape) if field[0] not in declared)
        fields |= dict(islice(extra, max(0, int(shape.get("minProperties", 0)) - len(fields))))
        optional = [key for key in fields if key not in required]
        # Everything first, then what is required with more and more of the rest.
        choices = [optional[:size] for size in range(len(optional))]
        choices.insert(len(choices) if self._required_only(depth) else 0, optional)
        streams: dict[str, Iterator[Any]] = {}
        current: Json = {}
        for _ in range(VARIATIONS * VARIATIONS):
            for chosen in choices:
                keys = [key for key in fields if key in required or key in chosen]
                for key in (key for key in keys if key not in streams):
                    streams[key] = self._values(fields[key], depth)
                    current.update(zip([key], streams[key], strict=False))
                if any(key not in current for key in required):
                    return
                yield {key: current[key] for key in keys if key in current}
            current |= {key: value for key in streams for value in islice(streams[key], 1)}

    def _extra_fields(self, shape: Json) -> Iterator[tuple[str, Any]]:
        for pattern, schema in shape.get("patternProperties", {}).items():
            yield from ((key, schema) for key in dict.fromkeys(regex_examples.matches(pattern)))
        names = {"allOf": [{"type": "string"}, shape.get("propertyNames", True)]}
        yield from (
            (key, shape.get("additionalProperties", True)) for key in self._values(names, 0)
        )

    def _arrays(self, shape: Json, depth: int) -> Iterator[list[Any]]:
        item = shape.get("items", True)
        leading = list(shape.get("prefixItems", []))
        if "contains" in shape:
            leading += [{"allOf": [item, shape["contains"]]}] * int(shape.get("minContains", 1))
        least = max(int(shape.get("minItems", 0)), len(leading))
        wanted = min(
            max(least, 0 if self._required_only(depth) else 1), int(shape.get("maxItems", MAX_SIZE))
        )
        head: list[Any] = []
        for schema in leading[:wanted]:
            fresh = (value for value in self._values(schema, depth) if value not in head)
            head += list(islice(fresh, 1)) or islice(self._values(schema, depth), 1)
        missing = wanted - len(head)
        rest = self._values(item, depth) if missing else iter(())
        for _ in range(VARIATIONS):
            tail = list(islice((value for value in rest if value not in head), missing))
            tail = tail or head[-1:]
            yield head + (tail * missing)[:missing]
        yield []


def _no_fetching(uri: str) -> NoReturn:
    raise ValueError(f"{uri} is outside the schema")


def _strings(shape: Json, hints: Sequence[str]) -> Iterator[str]:
    least = min(int(shape.get("minLength", 0)), MAX_SIZE)
    most = int(shape.get("maxLength", MAX_SIZE))
    if template := FORMATS.get(shape.get("format", "")):
        yield from (template.format(n=n, year=2000 + n) for n in range(1, 60))
    yield from hints
    made = regex_examples.matches(shape["pattern"], least) if "pattern" in shape else ()
    for text in chain(made, reversed(tokens.WORDS)):
        yield text.ljust(least, text[-1:] or "a")[:most]


def _numbers(shape: Json) -> Iterator[float]:
    """Yields multiples of the step from near 1 outwards, then points between the bounds."""
    low = max(shape.get("minimum", -math.inf), shape.get("exclusiveMinimum", -math.inf))
    high = min(shape.get("maximum", math.inf), shape.get("exclusiveMaximum", math.inf))
    step = Fraction(str(shape.get("multipleOf", 1)))
    start = round(Fraction(str(min(max(1, low), high))) / step)
    multiples = ((start + sign * away) * step for away in count() for sign in (1, -1)[: away + 1])
    for value in islice(multiples, 200):
        yield int(value) if value.denominator == 1 else float(value)
    if math.isfinite(high - low):
        yield from (low + (high - low) * share / 8 for share in (4, 2, 6, 1, 3, 5, 7, 0, 8))
    else:
        yield from (float(start * step) + half for half in (0.5, -0.5))


def _rebased(schema: Any) -> Any:
    """Returns the schema in draft 2020-12, rewritten to stand at `#/$defs/root` of another."""
    if isinstance(schema, list):
        return [_rebased(item) for item in schema]
    if not isinstance(schema, dict):
        return schema
    moved: Json = {}
    for key, value in schema.items():
        if key == "$ref" and (value == "#" or str(value).startswith("#/")):
            moved[key] = f"#/$defs/root{value[1:]}"
        elif key in SCHEMA_MAP_KEYWORDS and isinstance(value, dict):
            moved[key] = {name: _rebased(inner) for name, inner in value.items()}
        elif key not in ("$schema", "$id"):
            moved[key] = value if key in DATA_KEYWORDS else _rebased(value)
    if isinstance(moved.get("items"), list):
        moved |= {"prefixItems": moved["items"], "items": moved.pop("additionalItems", True)}
    return moved


def _flatten(schema: Any, document: Json) -> Iterator[Json]:
    """Yields alternatives with no combinator at the top. Most of their values fit `schema`."""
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
            for other in _flatten(branch, document):
                yield from combine(_merged(shape, other), remaining[1:])

    return combine({key: schema[key] for key in schema if key not in COMBINATORS}, choices)


def _types_of(shape: Json) -> list[str]:
    """Returns the types to try, with null last."""
    if "type" not in shape:
        return sorted(
            ALL_TYPES, key=lambda kind: not KEYWORDS_OF_TYPE.get(kind, set()) & shape.keys()
        )
    listed = [shape["type"]] if isinstance(shape["type"], str) else shape["type"]
    return sorted(listed, key=lambda kind: kind == "null")


def _resolve(reference: str, document: Json) -> Any:
    """Returns what a reference points to, or the schema `true` if that is outside the document."""
    try:
        return follow_reference(document, reference)
    except LookupError:
        return True


def _merged(first: Json, second: Json) -> Json:
    merged = first | second
    for key in first.keys() & second.keys():
        if merge := _merger(key):
            merged[key] = merge(first[key], second[key])
    return merged


def _merger(keyword: str) -> Callable[[Any, Any], Any] | None:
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
