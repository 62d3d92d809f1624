"""What the scheduler asks of a runner in one step. Plain data, so it can go to other processes."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

import torch
from numpy.typing import NDArray


class Span(NamedTuple):
    """Tokens to read into a slot after its first `start`, and how many last ones need logits."""

    slot: int
    start: int
    tokens: list[int]
    logits: int = 1

    @property
    def end(self) -> int:
        return self.start + len(self.tokens)


class Copy(NamedTuple):
    source: int
    target: int
    length: int


class Picture(NamedTuple):
    """What the image encoder reads at once, and the positions that take its output."""

    key: bytes  # a digest of the inputs
    start: int
    end: int
    inputs: dict[str, NDArray[Any]]
    affects_from: int  # the cache from this position on depends on it


@dataclass
class Batch:
    pieces: list[Span]  # in slot order
    copies: list[Copy] = field(default_factory=list)  # made first, in order
    pictures: dict[int, list[Picture]] = field(default_factory=dict)  # of slots with a new sequence


class Capacity(NamedTuple):
    slots: int
    context: int
    vocabulary: int
    reuses_prefixes: bool


class Runner(Protocol):
    capacity: Capacity

    def run(self, batch: Batch) -> torch.Tensor:
        """One row of logits for each that the pieces ask for."""

    def close(self) -> None: ...
