"""Constrained decoding with lm-format-enforcer.

Its parsers judge one character at a time. Rather than have them judge the whole vocabulary at
every step, which takes up to half a second, tokens are tried from the highest score down.
"""

import codecs
import json
import re
import string
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cache, lru_cache, partial
from typing import Any, NoReturn, Self

import jsonschema_rs
import numpy as np
from lmformatenforcer import (
    CharacterLevelParser,
    CharacterLevelParserConfig,
    RegexParser,
    SequenceParser,
    StringParser,
    UnionParser,
)

from llmconform.providers.core.jsonvalues import follow_reference
from llmconform.providers.local.constraints.decoder import DeadEndError, Decoder, Scores
from llmconform.providers.local.constraints.grammar import (
    ANNOTATIONS,
    AnyOrder,
    Either,
    Grammar,
    JsonValue,
    Maybe,
    Regex,
    Repeat,
    Schema,
    Series,
    UnenforceableError,
)
from llmconform.providers.local.core.vocabulary import Vocabulary

# Parsers list the characters that they allow. This one stands for all that no grammar mentions.
OTHER = "\U0010fffd"
ASCII = string.ascii_letters + string.digits + string.punctuation + " \t\n\r"
TYPES = ["object", "array", "string", "number", "boolean", "null"]
OBJECT_KEYWORDS = {"properties", "required", "additionalProperties"}
ARRAY_KEYWORDS = {"items", "minItems", "maxItems"}
STRING_KEYWORDS = {"minLength", "maxLength", "pattern"}
KEYWORDS = {"type", "const", "enum"} | OBJECT_KEYWORDS | ARRAY_KEYWORDS | STRING_KEYWORDS
INTEGER = "-?(0|[1-9][0-9]*)"
SCALARS = {
    "integer": INTEGER,
    "number": INTEGER + r"(\.[0-9]+)?([eE][-+]?[0-9]{1,2})?",
    "boolean": "true|false",
    "null": "null",
}
Parser = CharacterLevelParser
ESCAPES = {'"': '"', "\\": "\\", "n": "\n", "r": "\r", "t": "\t"}


def _series(*parts: Parser | str) -> Parser:
    return SequenceParser([StringParser(part) if isinstance(part, str) else part for part in parts])


def _either(*parts: Parser | str) -> Parser:
    return UnionParser([StringParser(part) if isinstance(part, str) else part for part in parts])


COMMA = _either(",", ", ")
COLON = _either(":", ": ")


class Enforcer(Decoder):
    def compile(self, grammar: Grammar) -> "_Matcher":
        mentioned = _mentioned(grammar)
        parser = _build(grammar, ASCII + OTHER + mentioned)
        return _Matcher(self.vocabulary, mentioned, _Node(parser))


class _Node:
    """A parser that remembers where each character leads, as many tokens begin alike."""

    def __init__(self, parser: Parser) -> None:
        self.parser, self.allowed = parser, parser.get_allowed_characters()
        self._next: dict[str, _Node] = {}

    def after(self, character: str) -> "_Node | None":
        if character in self.allowed and character not in self._next:
            self._next[character] = _Node(self.parser.add_character(character))
        return self._next.get(character)


@dataclass
class _Matcher:
    vocabulary: Vocabulary
    mentioned: str
    node: _Node
    unfinished: bytes = b""  # the first bytes of a character

    def copy(self) -> Self:
        return replace(self, node=_Node(self.node.parser))

    def is_complete(self) -> bool:
        return not self.unfinished and self.node.parser.can_end()

    def feed(self, data: bytes) -> bool:
        data = self.unfinished + data
        try:
            text, used = codecs.utf_8_decode(data, "strict", False)
        except UnicodeDecodeError:
            return False
        node = self.node
        for character in text:
            is_known = character.isascii() or character in self.mentioned
            if not (following := node.after(character if is_known else OTHER)):
                return False
            node = following
        if used < len(data) and not _may_begin(data[used:], node.allowed):
            return False
        self.node, self.unfinished = node, data[used:]
        return True

    def choose(self, scores: Scores) -> int:
        allowed = self.node.allowed
        first_bytes = set(allowed.encode()) | set(range(128, 256) if OTHER in allowed else ())
        for token in _best_first(scores):
            if piece := self.vocabulary.piece(token):
                if piece[0] in first_bytes and self.feed(piece):
                    return token
            elif token in self.vocabulary.end_tokens and self.is_complete():
                return token
        raise DeadEndError("lm-format-enforcer allows no token here")


def _best_first(scores: Scores) -> Iterator[int]:
    yield int(scores.argmax())  # usually allowed, which saves the sort
    yield from np.argsort(-scores).tolist()


def _may_begin(start: bytes, allowed: str) -> bool:
    is_surrogate = b"\xed\xa0" <= start < b"\xee"  # Python notices only at the third byte
    return not is_surrogate and any(c == OTHER or c.encode().startswith(start) for c in allowed)


def _mentioned(grammar: Grammar) -> str:
    """Returns the characters beyond ASCII that the grammar tells apart."""
    match grammar:
        case Series() | Either():
            text = "".join(map(_mentioned, grammar.parts))
        case AnyOrder(members):
            text = "".join([*members, *map(_mentioned, members.values())])
        case Repeat(part) | Maybe(part):
            text = _mentioned(part)
        case JsonValue(schema):
            text = json.dumps(schema, ensure_ascii=False)
        case Regex(pattern):
            text = pattern
        case _:
            text = ""
    return "".join({character for character in text if not character.isascii()})


def _build(grammar: Grammar, alphabet: str) -> Parser:
    match grammar:
        case Regex(pattern):
            return _matching(pattern, alphabet)
        case JsonValue(schema):
            try:
                return SchemaBuilder(schema, alphabet).build(schema)
            except (LookupError, TypeError, AttributeError) as error:  # `$defs` is not validated
                raise UnenforceableError(f"the schema is malformed: {error!r}") from error
        case Repeat(part):
            return Repeated(_build(part, alphabet))
        case Maybe(part):
            return _either(_build(part, alphabet), "")
        case Series():
            return _series(*(_build(part, alphabet) for part in grammar.parts))
        case Either():
            return _either(*(_build(part, alphabet) for part in grammar.parts))
        case AnyOrder(members):
            built = {key: _build(part, alphabet) for key, part in members.items()}
            return _any_order(grammar, built, "")
    raise UnenforceableError("lm-format-enforcer takes no grammars; llguidance does")


def _any_order(grammar: AnyOrder, left: dict[str, Parser], comma: Parser | str) -> Parser:
    """Returns the parser of the members that are left. Each order is built only once it begins."""

    def after(key: str) -> Parser:
        return _any_order(grammar, {one: left[one] for one in left if one != key}, COMMA)

    members = [_series(key, left[key], Deferred(cache(partial(after, key)))) for key in left]
    more = [_series(comma, _either(*members))] if members else []
    return _either(*more) if grammar.required & left.keys() else _either(*more, grammar.end)


class SchemaBuilder:
    """Builds a JSON schema's parser out of lm-format-enforcer's regex, sequence and union parsers.

    The library's own JSON parser silently ignores many keywords, and lets through text that is not
    JSON: trailing commas, and much else once two branches of an `anyOf` both still match.
    """

    def __init__(self, root: Schema, alphabet: str) -> None:
        self._root, self._alphabet = root, alphabet
        self._built: dict[str, Parser] = {}

    def build(self, schema: Any) -> Parser:
        if schema is True:
            schema = {}
        if not isinstance(schema, dict):
            _refuse("items" if isinstance(schema, list) else "false", " in this form")
        schema = {key: value for key, value in schema.items() if key not in ANNOTATIONS}
        if not schema:
            return self._memoized("anything", {"type": TYPES})
        if "$ref" in schema:
            _refuse_siblings(schema, "$ref")
            return self._memoized(schema["$ref"], self._resolve(schema["$ref"]))
        if "anyOf" in schema:
            _refuse_siblings(schema, "anyOf")
            return _either(*map(self.build, schema["anyOf"]))
        for keyword in schema:
            if keyword not in KEYWORDS:
                _refuse(keyword)
        if "const" in schema or "enum" in schema:
            return _constants(schema)
        kinds = schema.get("type", TYPES)
        kinds = [kinds] if isinstance(kinds, str) else kinds
        return _either(*(self._typed(kind, schema) for kind in kinds))

    def _memoized(self, key: str, schema: Any) -> Parser:
        if key not in self._built:
            self._built[key] = Deferred(lambda: self._built[key])
            self._built[key] = self.build(schema)
        return self._built[key]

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
            bounds = _bounds(schema, "minItems", "maxItems")
            return _series("[", _comma_separated(item, *bounds), "]")
        if kind == "string":
            return _series('"', Escaped(self._text(schema)), '"')
        return _matching(SCALARS[kind], "")

    def _text(self, schema: Schema) -> Parser:
        bounds = _bounds(schema, "minLength", "maxLength")
        if "pattern" not in schema:
            return Repeated(_matching(r".|\n", self._alphabet), *bounds)
        if bounds != (0, None):
            _refuse("pattern", " together with a length")
        return _matching(schema["pattern"], self._alphabet)

    def _object(self, schema: Schema) -> Parser:
        required, others = schema.get("required", []), schema.get("additionalProperties", True)
        properties = schema.get("properties", {})
        properties = properties | {name: others for name in required if name not in properties}
        if not properties and others is not False:
            member = _series(self._typed("string", {}), COLON, self.build(others))
            return _series("{", _comma_separated(member), "}")
        # Built from the last property backwards: `first` has no comma before it, and `later` has.
        first = _series("}")
        later: list[Parser] = [first]
        for name in reversed(properties):
            member = _series(_json(name), COLON, self.build(properties[name]))
            if name in required:
                first, later = _series(member, *later), [_series(COMMA, member), *later]
            else:
                first = _either(_series(member, *later), first)
                later = [_either(_series(COMMA, member), ""), *later]
        return _series("{", first)


def _comma_separated(item: Parser, minimum: int = 0, maximum: int | None = None) -> Parser:
    if maximum == 0:
        return _series()
    items = _series(item, Repeated(_series(COMMA, item), minimum - 1, maximum and maximum - 1))
    return items if minimum else _either(items, "")


def _bounds(schema: Schema, minimum: str, maximum: str) -> tuple[int, int | None]:
    if maximum in schema and schema.get(minimum, 0) > schema[maximum]:
        _refuse(minimum, f" above '{maximum}'")
    return schema.get(minimum, 0), schema.get(maximum)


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
    return _either(*map(_json, values))


def _json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)


def _refuse_siblings(schema: Schema, keyword: str) -> None:
    for other in schema.keys() - {keyword}:
        _refuse(other, f" beside '{keyword}'")


def _refuse(keyword: str, detail: str = "") -> NoReturn:
    raise UnenforceableError(f"lm-format-enforcer cannot enforce '{keyword}'{detail}")


@lru_cache(maxsize=256)
def _matching(pattern: str, alphabet: str) -> Parser:
    """Returns a pattern's parser. `alphabet` is what a dot or a negated class stands for."""
    refusal = f"lm-format-enforcer cannot enforce 'pattern' {pattern!r}"
    if re.search(r"-[^\x00-\x7f]|\\x[89a-fA-F]", pattern):
        raise UnenforceableError(f"{refusal}: it has a range beyond ASCII")
    bare = re.sub(r"\A\^|(?<!\\)\$\Z", "", pattern)
    try:
        return RegexParser(bare, CharacterLevelParserConfig(alphabet=alphabet))
    except Exception as error:  # its regex library raises several unrelated types
        raise UnenforceableError(f"{refusal}: {error!r}") from error


@dataclass(frozen=True)
class Repeated(Parser):
    """Parses `part` repeatedly. It is immutable, as the library needs every parser to be."""

    part: Parser
    minimum: int = 0
    maximum: int | None = None

    def add_character(self, new_character: str) -> Parser:
        rest = Repeated(self.part, self.minimum - 1, self.maximum and self.maximum - 1)
        return _series(self.part.add_character(new_character), rest)

    def get_allowed_characters(self) -> str:
        return "" if self.maximum == 0 else self.part.get_allowed_characters()

    def can_end(self) -> bool:
        return self.minimum <= 0


@dataclass(frozen=True)
class Deferred(Parser):
    """Stands for text, never empty, whose parser is not built yet, as in a recursive schema."""

    find: Callable[[], Parser]

    def add_character(self, new_character: str) -> Parser:
        return self.find().add_character(new_character)

    def get_allowed_characters(self) -> str:
        return self.find().get_allowed_characters()

    def can_end(self) -> bool:
        return False


@dataclass(frozen=True)
class Escaped(Parser):
    """Parses the inside of a JSON string whose value `inner` accepts."""

    inner: Parser
    after_backslash: bool = False

    def add_character(self, new_character: str) -> Parser:
        if self.after_backslash:
            return Escaped(self.inner.add_character(ESCAPES[new_character]))
        if new_character == "\\":
            return replace(self, after_backslash=True)
        return Escaped(self.inner.add_character(new_character))

    def get_allowed_characters(self) -> str:
        allowed = self.inner.get_allowed_characters()
        codes = "".join(code for code, character in ESCAPES.items() if character in allowed)
        if self.after_backslash:
            return codes
        return re.sub(r'["\\\x00-\x1f]', "", allowed) + "\\" * bool(codes)

    def can_end(self) -> bool:
        return not self.after_backslash and self.inner.can_end()
