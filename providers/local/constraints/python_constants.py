"""Lets a Python list of calls have Python's constants, which the decoders know only as JSON's."""

import re
from dataclasses import dataclass, replace
from typing import Self

from llmconform.providers.local.constraints.decoder import Matcher, Scores
from llmconform.providers.local.core.vocabulary import Vocabulary

# By its first letter: a constant in Python, and in JSON.
CONSTANTS = {b"T": (b"True", b"true"), b"F": (b"False", b"false"), b"N": (b"None", b"null")}


@dataclass
class PythonConstants:
    """Gives a matcher JSON's constant as soon as the model begins Python's, which it must end."""

    vocabulary: Vocabulary
    matcher: Matcher
    _written: bytes = b""
    _missing: bytes = b""  # the end of a constant that the matcher has already passed

    def copy(self) -> Self:
        return replace(self, matcher=self.matcher.copy())

    def is_complete(self) -> bool:
        return self.matcher.is_complete()

    def feed(self, data: bytes) -> bool:
        return all(map(self._feed_part, re.split(rb"(?=[TFN])", data)))

    def choose(self, scores: Scores) -> int:
        for token in [int(scores.argmax()), *self.vocabulary.encode_output(self._missing)[:1]]:
            if (piece := self.vocabulary.piece(token)) and self.copy().feed(piece):
                self.feed(piece)
                return token
        token = self.matcher.choose(scores)
        self._written += self.vocabulary.piece(token)
        return token

    def _feed_part(self, part: bytes) -> bool:
        missing, instead = self._missing, b""
        if part[:1] in CONSTANTS and not missing and self._is_among_values():
            missing, instead = CONSTANTS[part[:1]]
        self._written += part
        self._missing, rest = missing[len(part) :], part[len(missing) :]
        return missing.startswith(part[: len(missing)]) and self.matcher.feed(instead + rest)

    def _is_among_values(self) -> bool:
        """Returns whether a word that begins here is neither a name nor part of a string."""
        code = re.sub(rb'"(?:[^"\\]|\\.)*"', b"", self._written).rstrip()
        is_in_inner_list = code.count(b"[") > code.count(b"]") + 1
        return b'"' not in code and (code.endswith((b"=", b":")) or is_in_inner_list)
