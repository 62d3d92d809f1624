"""Replays decoding steps as CUDA graphs, which spares launching each kernel from Python.

A graph has fixed shapes, so a step is padded up to one of a few sizes.
"""

import warnings
from bisect import bisect_left
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from itertools import product
from typing import Any

import torch

from llmconform.providers.local.engine.attention import Group
from llmconform.providers.local.engine.batch import Span
from llmconform.providers.local.engine.runners import PackedRunner

Forward = Callable[[], torch.Tensor]
Capture = Callable[[Forward], Forward]  # records a function, and returns one that replays it
SHORTEST_LENGTH = 256


class CudaCapture:
    def __init__(self) -> None:
        self._pool = torch.cuda.graph_pool_handle()  # graphs never overlap, so they share memory
        self._stream = torch.cuda.Stream()  # type: ignore[no-untyped-call]

    def __call__(self, forward: Forward) -> Forward:
        self._stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self._stream):
            forward()  # kernels set themselves up on first use, which must not be recorded
            with refusing_waits():  # a wait during the capture would leave CUDA unusable
                forward()
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, self._pool, self._stream, capture_error_mode="thread_local"):
            logits = forward()

        def replay() -> torch.Tensor:
            graph.replay()
            return logits

        return replay


@contextmanager
def refusing_waits() -> Iterator[None]:
    """An operation that makes the host wait for the GPU raises RuntimeError."""
    with warnings.catch_warnings(action="ignore"):  # that the mode is a prototype
        torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


class GraphRunner(PackedRunner):
    def __init__(self, model: Any, slots: int, context: int) -> None:
        super().__init__(model, slots, context)
        self._widths, self._lengths = _sizes(1, slots), _sizes(SHORTEST_LENGTH, context)
        # Idle slots write to the last position. No sequence does: its last token is never read.
        self._idle = [(0, slot, context - 1) for slot in range(slots)]
        self._rows = torch.tensor(self._idle, device=self.device)
        self._graphs: dict[tuple[int, int], Forward] = {}

    def record(self, capture: Capture) -> None:
        """Call it before any request, once a first step has allocated the cache."""
        self._graphs = {
            (width, length): capture(partial(self._decode, width, length))
            for width, length in product(reversed(self._widths), reversed(self._lengths))
        }

    def _decode(self, width: int, length: int) -> torch.Tensor:
        return self.forward(self._rows[:width], [Group(slice(width), slice(width), length)])

    def read(self, pieces: list[Span], **seen: Any) -> torch.Tensor:
        if seen or not self._graphs or any(len(piece.tokens) > 1 for piece in pieces):
            return super().read(pieces, **seen)
        rows = list(self._idle)
        for piece in pieces:
            rows[piece.slot] = (piece.tokens[0], piece.slot, piece.start)
        self._rows.copy_(torch.tensor(rows), non_blocking=True)
        width = _round_up(pieces[-1].slot + 1, self._widths)
        length = _round_up(max(piece.end for piece in pieces), self._lengths)
        logits = self._graphs[width, length]()
        return torch.stack([logits[piece.slot] for piece in pieces])  # a list as index would wait

    def close(self) -> None:
        self._graphs.clear()
        super().close()


def _sizes(least: int, most: int) -> list[int]:
    return [least, *_sizes(2 * least, most)] if least < most else [most]


def _round_up(size: int, sizes: list[int]) -> int:
    return sizes[bisect_left(sizes, size)]
