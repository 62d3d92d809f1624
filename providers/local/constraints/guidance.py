"""Constrained decoding with llguidance."""

import json
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from llguidance import LLMatcher, LLParserLimits, LLTokenizer, TokenizerWrapper, grammar_from

from llmconform.providers.local.constraints.decoder import DeadEndError, Decoder, Scores
from llmconform.providers.local.constraints.grammar import (
    AnyOrder,
    Either,
    Grammar,
    GrammarSource,
    JsonValue,
    Maybe,
    Regex,
    Repeat,
    Schema,
    Series,
    UnenforceableError,
    map_subschemas,
)
from llmconform.providers.local.core.vocabulary import Vocabulary

# With free whitespace, a small model can spend its whole token limit on blank lines.
JSON_STYLE = {"whitespace_flexible": False, "item_separator": ", ?", "key_separator": ": ?"}
# The errors that do not name their keyword.
KEYWORD_OF_ERROR = {"regex parse error": "pattern", "Resource '": "$ref", "Pointer '": "$ref"}


class Guidance(Decoder):
    def __init__(self, vocabulary: Vocabulary) -> None:
        super().__init__(vocabulary)
        self._tokenizer = LLTokenizer(TokenizerWrapper(_Tokens(vocabulary)))

    def compile(self, grammar: Grammar) -> "_Matcher":
        limits = LLParserLimits(verbose_errors=False)
        try:
            matcher = LLMatcher(self._tokenizer, _definition(grammar), log_level=0, limits=limits)
        except ValueError as error:
            raise UnenforceableError(str(error)) from error
        if problems := [*filter(None, [matcher.get_error()]), *matcher.get_grammar_warnings()]:
            raise UnenforceableError(_explain(problems[0], grammar))
        return _Matcher(self.vocabulary, matcher)


class _Tokens:
    """The vocabulary in the form that llguidance reads. A tool format's markers are plain text."""

    bos_token_id = None

    def __init__(self, vocabulary: Vocabulary) -> None:
        self.eos_token_id = vocabulary.end_tokens[0]
        self.special_token_ids = [id_ for id_, piece in enumerate(vocabulary.pieces) if not piece]
        self.tokens = [piece or b"<[%d]>" % id_ for id_, piece in enumerate(vocabulary.pieces)]
        self._encode = vocabulary.encode_output

    def __call__(self, data: bytes) -> list[int]:
        return self._encode(data)


@dataclass
class _Matcher:
    vocabulary: Vocabulary
    inner: LLMatcher

    def copy(self) -> Self:
        return replace(self, inner=self.inner.deep_copy())

    def feed(self, data: bytes) -> bool:
        return self.inner.consume_tokens(self.vocabulary.encode_output(data))

    def is_complete(self) -> bool:
        return self.inner.is_accepting()

    def choose(self, scores: Scores) -> int:
        bits = np.frombuffer(self.inner.compute_bitmask(), np.uint8)
        allowed = np.unpackbits(bits, count=len(scores), bitorder="little").view(bool)
        allowed[self.vocabulary.end_tokens] = self.is_complete()
        if self.inner.is_error() or not allowed.any():
            reason = self.inner.get_error().partition("\n")[0]
            raise DeadEndError(f"llguidance allows no token here: {reason}")
        token = int(np.where(allowed, scores, -np.inf).argmax())
        if token not in self.vocabulary.end_tokens:
            self.inner.consume_token(token)
        return token


def _definition(grammar: Grammar) -> str:
    if isinstance(grammar, GrammarSource):
        return grammar_from("gbnf", grammar.text)
    if isinstance(grammar, Regex):
        return LLMatcher.grammar_from_regex(grammar.pattern)
    return LLMatcher.grammar_from_lark(_lark(grammar))


def _lark(grammar: Grammar) -> str:
    names: dict[Grammar, str] = {}
    rules = []

    def rule(part: Grammar) -> str:
        if part not in names:
            names[part] = f"part_{len(names)}" if names else "start"
            rules.append(f"{names[part]}: {body(part)}")
        return names[part]

    def body(part: Grammar) -> str:
        match part:
            case Regex(pattern):
                return "/" + pattern.replace("/", r"\/") + "/"
            case JsonValue(schema):
                checked = map_subschemas(schema, _refuse_inexact)
                return "%json " + json.dumps({**checked, "x-guidance": JSON_STYLE})
            case Repeat(inner):
                return rule(inner) + "*"
            case Maybe(inner):
                return rule(inner) + "?"
            case Series():
                return " ".join(map(rule, part.parts))
            case Either():
                return " | ".join(map(rule, part.parts))
            case AnyOrder():
                return _any_order(part, names[part], rule, rules)
        raise TypeError("a whole grammar cannot be part of another")

    rule(grammar)
    return "\n".join(rules)


def _any_order(part: AnyOrder, name: str, rule: Callable[[Grammar], str], rules: list[str]) -> str:
    """Returns a rule's body, and adds two rules whose parameter has a bit for each member seen."""
    keys = sorted(part.members, key=lambda key: key not in part.required)
    end = json.dumps(part.end)
    if not keys:
        return end
    members = [
        f"{json.dumps(key, ensure_ascii=False)} {rule(part.members[key])} "
        f"{name}_rest::set_bit({bit}) %if bit_clear({bit})"
        for bit, key in enumerate(keys)
    ]
    more = f"/, ?/ {name}_member::_ %if not(is_ones([0:{len(keys)}]))"
    may_end = f" %if is_ones([0:{len(part.required)}])" if part.required else ""
    rules.append(f"{name}_member::_ : {' | '.join(members)}")
    rules.append(f"{name}_rest::_ : {more} | {end}{may_end}")
    return f"{name}_member::0x0" + ("" if part.required else f" | {end}")


def _refuse_inexact(schema: Schema) -> Schema:
    """Refuses an integer that llguidance, which reads numbers as doubles, would round."""
    for keyword in ("const", "enum"):
        if _is_inexact(schema.get(keyword)):
            raise UnenforceableError(f"'{keyword}': it has an integer that a double cannot hold")
    return schema


def _is_inexact(value: object) -> bool:
    if isinstance(value, list | dict):
        return any(map(_is_inexact, value.values() if isinstance(value, dict) else value))
    return isinstance(value, int) and abs(value) > 2**53


def _explain(error: str, grammar: Grammar) -> str:
    error = error.rpartition("failed to compile JSON schema: ")[2]
    error = " ".join(error.partition("\n   1 |")[0].split())[:300]  # without the grammar's listing
    if isinstance(grammar, JsonValue):
        for marker, keyword in KEYWORD_OF_ERROR.items():
            if marker in error:
                return f"'{keyword}': {error}"
    return error
