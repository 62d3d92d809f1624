"""Two ways to run a batch: all sequences in one forward pass, or one after another."""

from inspect import signature
from typing import Any

import torch

from llmconform.providers.local.engine.batch import Batch, Capacity, Span
from llmconform.providers.local.engine.layers.attention import Group, Packing, StaticCache
from llmconform.providers.local.engine.vision import FAMILIES

MAX_PADDING = 256  # masked positions that cost about as much as another attention call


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
            self.cache.copy(copy.source, copy.target, copy.length)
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
        return self.forward(
            torch.tensor(rows, device=self.device), _groups(spans), keep, **image_inputs
        )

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


def _vocabulary_size(model: Any) -> int:
    return int(model.config.get_text_config().vocab_size)
