"""The work of one step, as plain data that can be sent to other processes."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

import torch
from numpy.typing import NDArray


class Span(NamedTuple):
    """A run of tokens to read into a slot from position `start`. The last `logits` need logits."""

    slot: int
    start: int
    tokens: list[int]
    logits: int = 1

    @property
    def end(self) -> int:
        return self.start + len(self.tokens)


class Copy(NamedTuple):
    """A cached prefix to copy from one slot to another."""

    source: int
    target: int
    length: int


class ImageInput(NamedTuple):
    """One input of the image encoder, and the positions that take its output."""

    key: bytes  # a digest of the inputs
    start: int
    end: int
    inputs: dict[str, NDArray[Any]]
    affects_from: int  # the cache from this position on depends on it


@dataclass
class Batch:
    spans: list[Span]  # in slot order
    copies: list[Copy] = field(default_factory=list)  # made first, in order
    images: dict[int, list[ImageInput]] = field(default_factory=dict)  # by slot, if newly filled


class Capacity(NamedTuple):
    slots: int
    context: int
    vocabulary: int
    reuses_prefixes: bool


class Runner(Protocol):
    """Runs the model's forward pass, in this process or in several others."""

    capacity: Capacity

    def run(self, batch: Batch) -> torch.Tensor:
        """Returns the rows of logits that the spans ask for, in order."""

    def close(self) -> None: ...
