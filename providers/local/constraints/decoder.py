"""The interface that both decoders implement."""

from abc import ABC, abstractmethod
from typing import Protocol, Self

import numpy as np
from numpy.typing import NDArray

from llmconform.providers.local.constraints.grammar import Grammar
from llmconform.providers.local.core.vocabulary import Vocabulary

Scores = NDArray[np.float32]


class DeadEndError(Exception):
    """No token can continue the output. The request fails, so nothing invalid ends in `stop`."""


class Constraint(Protocol):
    """Limits which token may come next."""

    def choose(self, scores: Scores) -> int:
        """Returns the allowed token with the highest score, and moves past it."""

    def copy(self) -> Self: ...


class Matcher(Constraint, Protocol):
    """A position in a grammar."""

    def feed(self, data: bytes) -> bool:
        """Moves past `data`, or returns False, after which the matcher must not be used."""

    def is_complete(self) -> bool: ...


class Decoder(ABC):
    """A library for constrained decoding, which compiles grammars into matchers."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        self.vocabulary = vocabulary

    @abstractmethod
    def compile(self, grammar: Grammar) -> Matcher:
        """Returns a matcher, or raises UnenforceableError if it could enforce only a part."""
