"""Makes up a value that satisfies a JSON Schema, a regular expression or a GBNF grammar.

Candidates are generated from the keywords that describe a value directly, and a real validator
filters them. So `not` and the like need no code here, and no invalid value gets out.
"""

import math
import re
import string
import warnings
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from fractions import Fraction
from importlib import import_module
from itertools import chain, count, islice
from random import Random
from typing import Any, NoReturn

import jsonschema_rs

from llmconform.providers.core.errors import ApiError
from llmconform.providers.core.jsonvalues import Json, follow_reference
from llmconform.providers.scripted.model import tokens

# Past either of these only what is required is made, so that recursive schemas stay small.
OPTIONAL_DEPTH = 3  # levels of nesting
OPTIONAL_STEPS = 60  # subschemas visited
MAX_STEPS = 10_000  # subschemas visited before giving up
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
        return bool(list(self._valid(self._root, [value])))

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

    def _valid(self, schema: Any, values: Iterable[Any]) -> Iterator[Any]:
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
            yield from ((key, schema) for key in dict.fromkeys(matches(pattern)))
        names = {"allOf": [{"type": "string"}, shape.get("propertyNames", True)]}
        for key in self._values(names, 0):
            yield key, shape.get("additionalProperties", True)

    def _arrays(self, shape: Json, depth: int) -> Iterator[list[Any]]:
        item = shape.get("items", True)
        leading = list(shape.get("prefixItems", []))
        if "contains" in shape:
            leading += [{"allOf": [item, shape["contains"]]}] * int(shape.get("minContains", 1))
        least = max(int(shape.get("minItems", 0)), len(leading))
        most = int(shape.get("maxItems", MAX_SIZE))
        wanted = min(max(least, 0 if self._required_only(depth) else 1), most)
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
    made = matches(shape["pattern"], least) if "pattern" in shape else ()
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
        with suppress(LookupError):  # what lies outside the document may be anything
            parts.append(follow_reference(document, schema["$ref"]))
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
        implied = {kind for kind, keywords in KEYWORDS_OF_TYPE.items() if keywords & shape.keys()}
        return sorted(ALL_TYPES, key=lambda kind: kind not in implied)
    listed = [shape["type"]] if isinstance(shape["type"], str) else shape["type"]
    return sorted(listed, key=lambda kind: kind == "null")


def _merged(first: Json, second: Json) -> Json:
    """Returns a schema with the keywords of both, and the stricter bound where both have one."""
    merged = first | second
    for key in first.keys() & second.keys():
        one, other = first[key], second[key]
        if key.startswith(("min", "exclusiveMin")):
            merged[key] = max(one, other)
        elif key.startswith(("max", "exclusiveMax")):
            merged[key] = min(one, other)
        elif key == "required":
            merged[key] = [*one, *other]
        elif key == "items":
            merged[key] = {"allOf": [one, other]}
        elif key == "properties":
            pairs = {name: [one.get(name, True), other.get(name, True)] for name in one | other}
            merged[key] = {name: {"allOf": pair} for name, pair in pairs.items()}
    return merged


# Regular expressions and grammars.

PATTERN_ATTEMPTS = 200
ALPHABET = string.ascii_letters + string.digits + string.punctuation + " \t\né"
CATEGORIES = {"DIGIT": r"\d", "SPACE": r"\s", "WORD": r"\w"}
PROPERTIES = {"Lu": "A-Z", "N": "0-9", "Nd": "0-9", "P": "!", "Z": " "}
MAX_RULE_DEPTH = 8  # rules that nest deeper are cut off
MAX_PATTERN_CHARACTERS = 100_000
GBNF_SYMBOL = re.compile(
    r'#[^\n]*|(?P<head>[\w-]+)\s*::=|"(?P<literal>(?:\\.|[^"\\])*)"'
    r"|(?P<same>\[(?:\\.|[^\]\\])*\]|\{[\d,]+\}|[()|*+?.])|(?P<rule>[\w-]+)|(?P<stray>\S)"
)


def matches(pattern: str, length: int = 0) -> Iterator[str]:
    """Yields likely matches, some about `length` long. Lookarounds are ignored, so check each."""
    try:
        with warnings.catch_warnings(action="ignore"):
            tree = _parser().parse(_to_python_syntax(pattern))
    except (re.error, OverflowError):
        return
    rng = Random(0)
    for attempt in range(PATTERN_ATTEMPTS):
        yield _Expansion(rng, extra_repeats=1 + attempt // 20 + attempt % 2 * length).sequence(tree)


def _parser() -> Any:
    """Imports the private regex parser, as the standard library has no public syntax tree."""
    try:
        return import_module("re._parser")
    except ImportError as error:
        raise ApiError("Patterns are not supported under this version of Python.") from error


def _to_python_syntax(pattern: str) -> str:
    """Rewrites the syntax that JSON Schema's patterns have and Python's lack."""

    def members(found: re.Match[str]) -> str:
        inside_set = pattern.rfind("[", 0, found.start()) > pattern.rfind("]", 0, found.start())
        characters = PROPERTIES.get(found[1], "a-z")
        return characters if inside_set else f"[{characters}]"

    return re.sub(r"\(\?<(?=\w)", "(?P<", re.sub(r"\\p\{(\w+)\}", members, pattern))


class _Expansion:
    """Expands a pattern's syntax tree into one random string."""

    def __init__(self, rng: Random, extra_repeats: int) -> None:
        self._rng, self._extra_repeats = rng, extra_repeats
        self._groups: dict[int, str] = {}

    def sequence(self, nodes: Any) -> str:
        return "".join(self._node(str(kind), value) for kind, value in nodes)

    def _node(self, kind: str, value: Any) -> str:
        match kind:
            case "LITERAL":
                return chr(value)
            case "ANY":
                return self._rng.choice(string.ascii_letters + string.digits)
            case "NOT_LITERAL":
                return self._rng.choice(string.ascii_letters.replace(chr(value), ""))
            case "IN":
                return self._rng.choice(_members(value) or "?")
            case "BRANCH":
                return self.sequence(self._rng.choice(value[1]))
            case "SUBPATTERN":
                self._groups[value[0]] = self.sequence(value[-1])
                return self._groups[value[0]]
            case "GROUPREF":
                return self._groups.get(value, "")
            case "MAX_REPEAT" | "MIN_REPEAT":
                least, most, nodes = value
                times = min(most, least + self._rng.randint(0, self._extra_repeats))
                return "".join(self.sequence(nodes) for _ in range(times))
        return ""


def _members(items: Any) -> str:
    """Returns some of the characters in a set."""
    found, ranges = "", []
    for kind, value in items:
        if str(kind) in ("LITERAL", "RANGE"):
            low, high = value if str(kind) == "RANGE" else (value, value)
            ranges.append(range(low, high + 1))
            found += "".join(map(chr, ranges[-1][:26]))
        elif str(kind) == "CATEGORY":
            escape = CATEGORIES[str(value).rpartition("_")[2]]
            escape = escape.upper() if "NOT" in str(value) else escape
            found += "".join(re.findall(escape, ALPHABET))
    if str(items[0][0]) != "NEGATE":
        return found
    return "".join(c for c in ALPHABET if c not in found and not any(ord(c) in r for r in ranges))


def grammar_to_regex(grammar: str) -> str:
    """Returns a regular expression for part of a GBNF grammar's language."""
    rules: dict[str, list[re.Match[str]]] = {}
    symbols: list[re.Match[str]] = []
    for symbol in GBNF_SYMBOL.finditer(grammar):
        if symbol["head"]:
            symbols = rules[symbol["head"]] = []
        elif symbol["stray"]:
            raise ApiError(f"The grammar is not GBNF, at {symbol[0]!r}.", param="grammar")
        else:
            symbols.append(symbol)
    patterns: dict[str, str] = {}
    for _ in range(MAX_RULE_DEPTH):
        deeper = {
            name: "".join(_symbol_to_regex(s, patterns) for s in body)
            for name, body in rules.items()
        }
        if sum(map(len, deeper.values())) > MAX_PATTERN_CHARACTERS:
            break
        patterns = deeper
    return patterns.get("root", "(?!)")


def _symbol_to_regex(symbol: re.Match[str], patterns: dict[str, str]) -> str:
    if symbol["rule"]:
        return f"(?:{patterns.get(symbol['rule'], '(?!)')})"
    if symbol["literal"] is not None:
        # GBNF's escapes mean the same in a pattern.
        escaped = re.sub(r"(\\.)|.", lambda c: c[1] or re.escape(c[0]), symbol["literal"])
        return f"(?:{escaped})"
    return symbol["same"] or ""
