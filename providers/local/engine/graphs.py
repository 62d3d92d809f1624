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

from llmconform.providers.local.engine.batch import Span
from llmconform.providers.local.engine.layers.attention import Group
from llmconform.providers.local.engine.runners import PackedRunner

Forward = Callable[[], torch.Tensor]
Capture = Callable[[Forward], Forward]  # records a function, and returns one that replays it
MIN_GRAPH_TOKENS = 256


class CudaCapture:
    """Records a forward pass as a CUDA graph, and returns a function that replays it."""

    def __init__(self) -> None:
        self._pool = torch.cuda.graph_pool_handle()  # graphs never overlap, so they share memory
        self._stream = torch.cuda.Stream()  # type: ignore[no-untyped-call]

    def __call__(self, forward: Forward) -> Forward:
        self._stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self._stream):
            forward()  # kernels set themselves up on first use, which must not be recorded
            with forbid_sync():  # a wait during the capture would leave CUDA unusable
                forward()
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, self._pool, self._stream, capture_error_mode="thread_local"):
            logits = forward()

        def replay() -> torch.Tensor:
            graph.replay()
            return logits

        return replay


@contextmanager
def forbid_sync() -> Iterator[None]:
    """Makes any operation in which the host waits for the GPU raise RuntimeError."""
    with warnings.catch_warnings(action="ignore"):  # that the mode is a prototype
        torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


class GraphRunner(PackedRunner):
    def __init__(self, model: Any, slots: int, context: int) -> None:
        super().__init__(model, slots, context)
        self._widths, self._lengths = _sizes(1, slots), _sizes(MIN_GRAPH_TOKENS, context)
        # Idle slots write to the last position. No sequence does: its last token is never read.
        self._idle = [(0, slot, context - 1) for slot in range(slots)]
        self._rows = torch.tensor(self._idle, device=self.device)
        self._graphs: dict[tuple[int, int], Forward] = {}

    def record(self, capture: Capture) -> None:
        """Captures a graph of each size. Call it after a warm-up step, and before any request."""
        self._graphs = {
            (width, length): capture(partial(self._decode, width, length))
            for width, length in product(reversed(self._widths), reversed(self._lengths))
        }

    def _decode(self, width: int, length: int) -> torch.Tensor:
        return self.forward(self._rows[:width], [Group(slice(width), slice(width), length)])

    def read(self, spans: list[Span], **image_inputs: Any) -> torch.Tensor:
        if image_inputs or not self._graphs or any(len(span.tokens) > 1 for span in spans):
            return super().read(spans, **image_inputs)
        rows = list(self._idle)
        for span in spans:
            rows[span.slot] = (span.tokens[0], span.slot, span.start)
        self._rows.copy_(torch.tensor(rows), non_blocking=True)
        width = _round_up(spans[-1].slot + 1, self._widths)
        length = _round_up(max(span.end for span in spans), self._lengths)
        logits = self._graphs[width, length]()
        return torch.stack([logits[span.slot] for span in spans])  # a list as index would wait

    def close(self) -> None:
        self._graphs.clear()
        super().close()


def _sizes(smallest: int, largest: int) -> list[int]:
    return [smallest, *_sizes(2 * smallest, largest)] if smallest < largest else [largest]


def _round_up(size: int, sizes: list[int]) -> int:
    return sizes[bisect_left(sizes, size)]
