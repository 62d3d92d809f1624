"""Character parsers to go with lm-format-enforcer's own. All are immutable, as its are."""

import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import lru_cache

from lmformatenforcer import (
    CharacterLevelParser,
    CharacterLevelParserConfig,
    RegexParser,
    SequenceParser,
    StringParser,
    UnionParser,
)

from llmconform.providers.local.constraints.grammar import UnenforceableError

Parser = CharacterLevelParser
ESCAPES = {'"': '"', "\\": "\\", "n": "\n", "r": "\r", "t": "\t"}


def series(*parts: Parser | str) -> Parser:
    return SequenceParser([StringParser(part) if isinstance(part, str) else part for part in parts])


def either(*parts: Parser | str) -> Parser:
    return UnionParser([StringParser(part) if isinstance(part, str) else part for part in parts])


@lru_cache(maxsize=256)
def matching(pattern: str, alphabet: str) -> Parser:
    """`alphabet` is what a dot or a negated class stands for."""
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
    part: Parser
    least: int = 0
    most: int | None = None

    def add_character(self, new_character: str) -> Parser:
        rest = Repeated(self.part, self.least - 1, self.most and self.most - 1)
        return series(self.part.add_character(new_character), rest)

    def get_allowed_characters(self) -> str:
        return "" if self.most == 0 else self.part.get_allowed_characters()

    def can_end(self) -> bool:
        return self.least <= 0


@dataclass(frozen=True)
class Deferred(Parser):
    """Stands for a JSON value whose parser is still being built, as in a recursive schema."""

    find: Callable[[], Parser]

    def add_character(self, new_character: str) -> Parser:
        return self.find().add_character(new_character)

    def get_allowed_characters(self) -> str:
        return self.find().get_allowed_characters()

    def can_end(self) -> bool:
        return False


@dataclass(frozen=True)
class Escaped(Parser):
    """The inside of a JSON string whose value `inner` accepts."""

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
