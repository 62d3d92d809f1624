"""Constrained decoding with lm-format-enforcer.

Its parsers judge one character at a time. Rather than have them judge the whole vocabulary at
every step, which takes up to half a second, tokens are tried from the highest score down.
"""

import codecs
import string
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Self

import numpy as np
from lmformatenforcer import (
    CharacterLevelParser,
    CharacterLevelParserConfig,
    SequenceParser,
    StringParser,
    UnionParser,
)

from llmconform.providers.local.constraints.decoder import DeadEndError, Decoder, Scores
from llmconform.providers.local.constraints.enforcer_json import JsonText, regex_parser
from llmconform.providers.local.constraints.grammar import (
    Either,
    Grammar,
    Json,
    Maybe,
    Regex,
    Repeat,
    Series,
    UnenforceableError,
)
from llmconform.providers.local.vocabulary import Vocabulary

# Parsers list the characters that they allow. This one stands for all that no grammar mentions.
OTHER = "\U0010fffd"
ASCII = string.ascii_letters + string.digits + string.punctuation + " "


class Enforcer(Decoder):
    def compile(self, grammar: Grammar) -> "_Matcher":
        builder = _Builder(_mentioned(grammar))
        return _Matcher(self.vocabulary, builder.mentioned, builder.build(grammar))


@dataclass
class _Matcher:
    vocabulary: Vocabulary
    mentioned: str
    parser: CharacterLevelParser
    unfinished: bytes = b""  # the first bytes of a character

    def copy(self) -> Self:
        return replace(self)  # parsers are immutable

    def is_complete(self) -> bool:
        return not self.unfinished and self.parser.can_end()

    def feed(self, data: bytes) -> bool:
        data = self.unfinished + data
        try:
            text, used = codecs.utf_8_decode(data, "strict", False)
        except UnicodeDecodeError:
            return False
        parser = self.parser
        for character in text:
            known = character if character.isascii() or character in self.mentioned else OTHER
            if known not in parser.get_allowed_characters():
                return False
            parser = parser.add_character(known)
        if used < len(data) and not _may_begin(data[used:], parser.get_allowed_characters()):
            return False
        self.parser, self.unfinished = parser, data[used:]
        return True

    def choose(self, scores: Scores) -> int:
        first_bytes = set(self.parser.get_allowed_characters().encode()) | set(range(128, 256))
        for token in _best_first(scores):
            if token in self.vocabulary.end_tokens and self.is_complete():
                return token
            piece = self.vocabulary.piece(token)
            if piece and piece[0] in first_bytes and self.feed(piece):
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
        case _:
            text = repr(grammar)
    return "".join({character for character in text if not character.isascii()})


@dataclass
class _Builder:
    mentioned: str

    def build(self, grammar: Grammar) -> CharacterLevelParser:
        alphabet = ASCII + OTHER + self.mentioned
        match grammar:
            case Regex(pattern):
                return _regex_parser(pattern, alphabet + "\t\n\r")
            case Json(schema):
                return JsonText.of(schema, alphabet)
            case Repeat(part):
                return _Repeat(self.build(part))
            case Maybe(part):
                return UnionParser([self.build(part), StringParser("")])
            case Series():
                return SequenceParser(list(map(self.build, grammar.parts)))
            case Either():
                return UnionParser(list(map(self.build, grammar.parts)))
        raise UnenforceableError("lm-format-enforcer takes no grammars; llguidance does")


@lru_cache(maxsize=256)
def _regex_parser(pattern: str, alphabet: str) -> CharacterLevelParser:
    return regex_parser(pattern, CharacterLevelParserConfig(alphabet=alphabet))


class _Repeat(CharacterLevelParser):
    def __init__(self, part: CharacterLevelParser) -> None:
        self.part = part

    def add_character(self, new_character: str) -> CharacterLevelParser:
        return SequenceParser([self.part.add_character(new_character), self])

    def get_allowed_characters(self) -> str:
        return self.part.get_allowed_characters()

    def can_end(self) -> bool:
        return True
