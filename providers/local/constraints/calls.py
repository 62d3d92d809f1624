"""Leaves the model free until it starts a tool call, and from there holds it to a grammar."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import regex

from llmconform.providers.local.constraints.decoder import Constraint, Matcher, Scores
from llmconform.providers.local.vocabulary import Vocabulary


@dataclass
class Calls:
    """Ends the turn when, after a whole call, the model turns to anything but another.

    The likeliest allowed token would often begin a call that the model never meant to make.
    """

    vocabulary: Vocabulary
    matcher: Matcher

    def copy(self) -> Self:
        return replace(self, matcher=self.matcher.copy())

    def choose(self, scores: Scores) -> int:
        if self.matcher.is_complete():
            wanted = self.vocabulary.piece(int(scores.argmax()))
            if not self.matcher.copy().feed(wanted):
                return max(self.vocabulary.end_tokens, key=scores.item)
        return self.matcher.choose(scores)


@dataclass
class TextThenCalls:
    vocabulary: Vocabulary
    opening: regex.Pattern[bytes]
    grammar: Matcher | None  # starts where the opening does; None forbids the opening
    _begun: bytes = b""  # the end of the output, as far as it may be the start of the opening
    _calls: Calls | None = None

    def copy(self) -> Self:
        return replace(self, _calls=self._calls and self._calls.copy())

    def choose(self, scores: Scores) -> int:
        if self._calls:
            return self._calls.choose(scores)
        scores = scores.copy()
        while not self._take(token := int(scores.argmax())):
            scores[token] = -np.inf
        return token

    def _take(self, token: int) -> bool:
        text = self._begun + self.vocabulary.piece(token)
        found = self.opening.search(text, partial=True)
        if found is None or found.partial:
            self._begun = text[found.start() :] if found else b""
            return True
        # The token that completes the opening may run on into something that is no call.
        matcher = self.grammar and self.grammar.copy()
        if matcher and matcher.feed(text[found.start() :]):
            self._calls = Calls(self.vocabulary, matcher)
        return self._calls is not None


@dataclass
class CallsOrContent:
    """Calls, if that is what the model sets out to write, and otherwise content.

    These are two grammars because llguidance never backtracks, and Llama's calls begin like JSON.
    """

    vocabulary: Vocabulary
    calls: Matcher
    content: Matcher
    _decided: Constraint | None = None

    def copy(self) -> Self:
        decided = self._decided and self._decided.copy()
        return replace(self, calls=self.calls.copy(), content=self.content.copy(), _decided=decided)

    def choose(self, scores: Scores) -> int:
        if self._decided:
            return self._decided.choose(scores)
        token = int(scores.argmax())
        piece = self.vocabulary.piece(token)
        if not (piece and self.calls.feed(piece)):
            self._decided = self.content
            return self.content.choose(scores)
        if not self.content.feed(piece) or self.calls.is_complete():
            self._decided = Calls(self.vocabulary, self.calls)
        return token
