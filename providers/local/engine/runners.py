"""Runs a batch: in one forward pass, as a recorded CUDA graph, or one sequence after another."""

import warnings
from bisect import bisect_left
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from inspect import signature
from itertools import product
from typing import Any

import torch

from llmconform.providers.local.engine.attention import Group, Packing, StaticCache
from llmconform.providers.local.engine.scheduler import Batch, Capacity, Span
from llmconform.providers.local.engine.vision import FAMILIES

Forward = Callable[[], torch.Tensor]
Capture = Callable[[Forward], Forward]  # records a function, and returns one that replays it
MIN_GRAPH_TOKENS = 256  # the context of the shortest graph
MAX_PADDING = 256  # masked positions that cost about as much as another attention call


class SerialRunner:
    """Runs any other causal model a span at a time, with its own attention and caches."""

    def __init__(self, model: Any, slots: int, context: int) -> None:
        self.capacity = Capacity(slots, context, _vocabulary_size(model), reuses_prefixes=False)
        self._model = model
        self._caches: list[object] = [None] * slots
        accepted = signature(model.forward).parameters
        names = ("cache", "cache_params", "state")
        self._cache_name = next((name for name in names if name in accepted), "past_key_values")

    def run(self, batch: Batch) -> torch.Tensor:
        return torch.cat([self._read(span) for span in batch.spans])

    def _read(self, span: Span) -> torch.Tensor:
        # Recurrent models take a whole prompt at once, but only single tokens after it.
        parts = [[token] for token in span.tokens] if span.start else [span.tokens]
        cache = self._caches[span.slot] if span.start else None
        logits = []
        for part in parts:
            tokens = torch.tensor([part], device=self._model.device)
            output = self._model(tokens, use_cache=True, **{self._cache_name: cache})
            cache = self._caches[span.slot] = output[self._cache_name]
            logits.append(output.logits[0])
        return torch.cat(logits)[-span.logits :]

    def close(self) -> None:
        del self._model, self._caches


class PackedRunner:
    """Runs a whole batch in one forward pass. The model must have had `attention.install`."""

    def __init__(self, model: Any, slots: int, context: int) -> None:
        self.capacity = Capacity(slots, context, _vocabulary_size(model), reuses_prefixes=True)
        self.device: torch.device = model.device
        self.cache = StaticCache(slots, context)
        self._model = model
        family = FAMILIES.get(model.config.model_type)
        self._vision = family(model) if family else None

    def run(self, batch: Batch) -> torch.Tensor:
        for copy in batch.copies:
            self.cache.copy(*copy)
        if not self._vision:
            return self.read(batch.spans)
        if batch.images:
            self._vision.assign(batch.images)
        return self.read(batch.spans, **self._vision.inputs(batch.spans))

    def read(self, spans: list[Span], **image_inputs: Any) -> torch.Tensor:
        """Runs the spans. `image_inputs` are the model's arguments for their images."""
        rows: list[tuple[int, int, int]] = []
        wanted: list[int] = []
        for span in spans:
            rows += [(token, span.slot, at) for at, token in enumerate(span.tokens, span.start)]
            wanted += range(len(rows) - span.logits, len(rows))
        keep = 0 if len(wanted) == len(rows) else torch.tensor(wanted, device=self.device)
        on_device = torch.tensor(rows, device=self.device)
        return self.forward(on_device, _groups(spans), keep, **image_inputs)

    def forward(
        self,
        rows: torch.Tensor,
        groups: list[Group],
        keep: torch.Tensor | int = 0,
        **image_inputs: Any,
    ) -> torch.Tensor:
        """Runs `rows` of a token, its slot and its position. `keep` picks logits; 0 keeps all."""
        tokens, slots, positions = rows.unbind(1)
        output = self._model(
            **{"input_ids": tokens[None]} | image_inputs,
            position_ids=positions[None],
            use_cache=False,
            logits_to_keep=keep,
            packing=Packing(self.cache, slots, positions, groups),
        )
        logits: torch.Tensor = output.logits[0]
        return logits

    def close(self) -> None:
        del self._model, self._vision, self.cache


def _groups(spans: list[Span]) -> list[Group]:
    runs: list[list[Span]] = []
    for span in spans:
        if runs and _can_join(runs[-1], span):
            runs[-1].append(span)
        else:
            runs.append([span])
    groups, start = [], 0
    for run in runs:
        end = start + sum(len(span.tokens) for span in run)
        slots = slice(run[0].slot, run[-1].slot + 1)
        groups.append(Group(slice(start, end), slots, max(span.end for span in run)))
        start = end
    return groups


def _can_join(run: list[Span], span: Span) -> bool:
    return (
        len(run[-1].tokens) == len(span.tokens) == 1
        and run[-1].slot + 1 == span.slot
        and abs(run[0].end - span.end) <= MAX_PADDING
    )


def _vocabulary_size(model: Any) -> int:
    return int(model.config.get_text_config().vocab_size)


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
    """Replays decoding steps as CUDA graphs, which spares launching each kernel from Python.

    A graph has fixed shapes, so a step is padded up to one of a few sizes.
    """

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
    """Returns sizes that double from `smallest`, and end with `largest`."""
    return [smallest, *_sizes(2 * smallest, largest)] if smallest < largest else [largest]


def _round_up(size: int, sizes: list[int]) -> int:
    return sizes[bisect_left(sizes, size)]
