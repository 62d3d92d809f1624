"""What the scheduler asks of a runner in one step. Plain data, so it can go to other processes."""

from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

import torch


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


@dataclass
class Batch:
    pieces: list[Span]  # in slot order
    copies: list[Copy] = field(default_factory=list)  # made first, in order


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
