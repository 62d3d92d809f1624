"""Emits a draft token by token, until a stop string or the token limit cuts it short."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from enum import StrEnum
from typing import NamedTuple

from llmconform.providers.scripted.model import tokens
from llmconform.providers.scripted.model.draft import Draft


class TokenKind(StrEnum):
    """The part of a reply that a token belongs to. For text, the value is its key in a message."""

    CONTENT = "content"
    REASONING = "reasoning_content"
    REFUSAL = "refusal"
    HIDDEN = "hidden"
    NAME = "name"
    ARGUMENTS = "arguments"


class OutputToken(NamedTuple):
    kind: TokenKind
    text: str


@dataclass
class Output:
    """One decoded choice."""

    pieces: list[OutputToken] = field(default_factory=list)
    finish_reason: str = "stop"
    stopped_by: str = ""
    tokens: int = 0
    reasoning_tokens: int = 0

    @property
    def text(self) -> str:
        return "".join(piece.text for piece in self.pieces if piece.kind is TokenKind.CONTENT)

    @text.setter
    def text(self, text: str) -> None:
        others = [piece for piece in self.pieces if piece.kind is not TokenKind.CONTENT]
        self.pieces = [*others, *_split(TokenKind.CONTENT, text)]


def decode(draft: Draft, stops: list[str], limit: int) -> Output:
    found = [stop for stop in stops if stop in draft.text]
    stop = min(found, key=draft.text.index, default="")
    text = draft.text.partition(stop)[0] if stop else draft.text
    output = Output()
    for piece in _pieces(draft, text):
        cost = 1 if piece.kind is TokenKind.NAME else len(tokens.tokens(piece.text))
        if output.tokens + cost > limit:
            output.tokens, output.finish_reason = limit, "length"
            return output
        output.tokens += cost
        if piece.kind in (TokenKind.HIDDEN, TokenKind.REASONING):
            output.reasoning_tokens += cost
        if piece.kind is not TokenKind.HIDDEN:
            output.pieces.append(piece)
    output.stopped_by = stop
    output.finish_reason = "tool_calls" if draft.calls else "stop"
    if stop and output.tokens < limit:
        output.tokens += 1
    return output


def _pieces(draft: Draft, text: str) -> Iterator[OutputToken]:
    yield from [OutputToken(TokenKind.HIDDEN, "")] * draft.hidden_tokens
    yield from _split(TokenKind.REASONING, draft.reasoning)
    yield from _split(TokenKind.REFUSAL, draft.refusal)
    yield from _split(TokenKind.CONTENT, text)
    for call in draft.calls:
        yield OutputToken(TokenKind.NAME, call.name)
        yield from _split(TokenKind.ARGUMENTS, call.arguments)


def _split(kind: TokenKind, text: str) -> Iterator[OutputToken]:
    return (OutputToken(kind, piece) for piece in tokens.pieces(text))
