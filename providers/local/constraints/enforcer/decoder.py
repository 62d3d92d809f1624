"""Constrained decoding with lm-format-enforcer.

Its parsers judge one character at a time. Rather than have them judge the whole vocabulary at
every step, which takes up to half a second, tokens are tried from the highest score down.
"""

import codecs
import json
import string
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from llmconform.providers.local.constraints.decoder import DeadEndError, Decoder, Scores
from llmconform.providers.local.constraints.enforcer.json_schema import SchemaBuilder
from llmconform.providers.local.constraints.enforcer.parsers import (
    Parser,
    Repeated,
    either,
    matching,
    series,
)
from llmconform.providers.local.constraints.grammar import (
    Either,
    Grammar,
    JsonValue,
    Maybe,
    Regex,
    Repeat,
    Series,
    UnenforceableError,
)
from llmconform.providers.local.vocabulary import Vocabulary

# Parsers list the characters that they allow. This one stands for all that no grammar mentions.
OTHER = "\U0010fffd"
ASCII = string.ascii_letters + string.digits + string.punctuation + " \t\n\r"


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
    """The characters beyond ASCII that the grammar tells apart."""
    match grammar:
        case Series() | Either():
            text = "".join(map(_mentioned, grammar.parts))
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
            return matching(pattern, alphabet)
        case JsonValue(schema):
            try:
                return SchemaBuilder(schema, alphabet).build(schema)
            except (LookupError, TypeError, AttributeError) as error:  # `$defs` is not validated
                raise UnenforceableError(f"the schema is malformed: {error!r}") from error
        case Repeat(part):
            return Repeated(_build(part, alphabet))
        case Maybe(part):
            return either(_build(part, alphabet), "")
        case Series():
            return series(*(_build(part, alphabet) for part in grammar.parts))
        case Either():
            return either(*(_build(part, alphabet) for part in grammar.parts))
    raise UnenforceableError("lm-format-enforcer takes no grammars; llguidance does")
