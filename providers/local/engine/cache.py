"""The keys and values of every slot, allocated once and never moved."""

import math
import mmap
from contextlib import suppress

import torch

from llmconform.providers.local.engine.batch import Copy


class StaticCache:
    def __init__(self, slots: int, context: int) -> None:
        self._slots, self._context = slots, context
        self._layers: dict[int, list[torch.Tensor]] = {}

    @property
    def nbytes(self) -> int:
        return sum(stored.nbytes for layer in self._layers.values() for stored in layer)

    def write(
        self, layer: int, slots: torch.Tensor, positions: torch.Tensor, *states: torch.Tensor
    ) -> list[torch.Tensor]:
        """Stores a layer's keys and values, each [tokens, heads, width].

        Returns all that the layer holds, each [slots, heads, context, width]. Sizes come from the
        first write, since they vary by layer and shrink under tensor parallelism.
        """
        if layer not in self._layers:
            self._layers[layer] = [self._allocate(like) for like in states]
        for stored, new in zip(self._layers[layer], states, strict=True):
            stored[slots, :, positions] = new
        return self._layers[layer]

    def copy(self, copy: Copy) -> None:
        for layer in self._layers.values():
            for stored in layer:
                stored[copy.target, :, : copy.length] = stored[copy.source, :, : copy.length]

    def _allocate(self, like: torch.Tensor) -> torch.Tensor:
        # Zeros, because attention multiplies masked values by zero, and that keeps a NaN.
        shape = (self._slots, like.shape[1], self._context, like.shape[2])
        if like.device.type != "cpu":
            return like.new_zeros(shape)
        # An anonymous mapping takes memory only for the pages that get written.
        pages = mmap.mmap(-1, math.prod(shape) * like.element_size(), access=mmap.ACCESS_COPY)
        if hasattr(mmap, "MADV_NOHUGEPAGE"):
            with suppress(OSError):
                pages.madvise(mmap.MADV_NOHUGEPAGE)
        return torch.frombuffer(pages, dtype=like.dtype).view(shape)
