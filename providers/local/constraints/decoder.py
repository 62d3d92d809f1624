"""The interface that both decoders implement."""

from abc import ABC, abstractmethod
from typing import Protocol, Self

import numpy as np
from numpy.typing import NDArray

from llmconform.providers.local.constraints.grammar import Grammar
from llmconform.providers.local.vocabulary import Vocabulary

Scores = NDArray[np.float32]


class DeadEndError(Exception):
    """No token can continue the output. The request fails, so nothing invalid ends in `stop`."""


class Constraint(Protocol):
    def choose(self, scores: Scores) -> int:
        """Takes the allowed token with the highest score."""

    def copy(self) -> Self: ...


class Matcher(Constraint, Protocol):
    """A position in a grammar."""

    def feed(self, data: bytes) -> bool:
        """Moves past `data`. If that is not allowed it returns False, and the matcher is spent."""

    def is_complete(self) -> bool: ...


class Decoder(ABC):
    def __init__(self, vocabulary: Vocabulary) -> None:
        self.vocabulary = vocabulary

    @abstractmethod
    def compile(self, grammar: Grammar) -> Matcher:
        """Raises UnenforceableError rather than enforce only part of the grammar."""
