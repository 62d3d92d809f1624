"""Describes the allowed output, in terms that both decoders understand."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

Schema = dict[str, Any]
ANY_OBJECT: Schema = {"type": "object"}


class UnenforceableError(Exception):
    """The decoder cannot guarantee what was asked. The message names the reason."""


@dataclass(frozen=True, eq=False)
class Regex:
    pattern: str


@dataclass(frozen=True, eq=False)
class JsonValue:
    """One JSON value on one line, with at most a space after each comma and colon."""

    schema: Schema


@dataclass(frozen=True, eq=False)
class Repeat:
    """A part that comes zero or more times."""

    part: Grammar


@dataclass(frozen=True, eq=False)
class Maybe:
    part: Grammar


class Series:
    def __init__(self, *parts: Grammar) -> None:
        self.parts = parts


class Either:
    def __init__(self, *parts: Grammar) -> None:
        self.parts = parts


@dataclass(frozen=True, eq=False)
class GrammarSource:
    """A whole grammar in GBNF or Lark. It cannot be part of another."""

    text: str


Grammar = Regex | JsonValue | Repeat | Maybe | Series | Either | GrammarSource
