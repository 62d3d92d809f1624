"""Two ways to run a batch: all sequences in one forward pass, or one after another."""

from inspect import signature
from typing import Any

import torch

from llmconform.providers.local.engine.attention import Group, Packing
from llmconform.providers.local.engine.batch import Batch, Capacity, Span
from llmconform.providers.local.engine.cache import StaticCache
from llmconform.providers.local.engine.vision import FAMILIES

MOST_PADDING = 256  # masked positions that cost about as much as another attention call


class PackedRunner:
    """For a model that has had `attention.install`."""

    def __init__(self, model: Any, slots: int, context: int) -> None:
        self.capacity = Capacity(slots, context, _vocabulary(model), reuses_prefixes=True)
        self.device: torch.device = model.device
        self.cache = StaticCache(slots, context)
        self._model = model
        family = FAMILIES.get(model.config.model_type)
        self._vision = family(model) if family else None

    def run(self, batch: Batch) -> torch.Tensor:
        for copy in batch.copies:
            self.cache.copy(copy)
        if not self._vision:
            return self.read(batch.pieces)
        if batch.pictures:
            self._vision.assign(batch.pictures)
        return self.read(batch.pieces, **self._vision.inputs(batch.pieces))

    def read(self, pieces: list[Span], **seen: Any) -> torch.Tensor:
        """`seen` is what the model gets of the pieces' images."""
        rows: list[tuple[int, int, int]] = []
        wanted: list[int] = []
        for piece in pieces:
            rows += [(token, piece.slot, at) for at, token in enumerate(piece.tokens, piece.start)]
            wanted += range(len(rows) - piece.logits, len(rows))
        keep = 0 if len(wanted) == len(rows) else torch.tensor(wanted, device=self.device)
        return self.forward(torch.tensor(rows, device=self.device), _groups(pieces), keep, **seen)

    def forward(
        self, rows: torch.Tensor, groups: list[Group], keep: torch.Tensor | int = 0, **seen: Any
    ) -> torch.Tensor:
        """`rows` holds a token, its slot and its position. `keep` picks rows; 0 keeps all."""
        tokens, slots, positions = rows.unbind(1)
        output = self._model(
            **{"input_ids": tokens[None]} | seen,
            position_ids=positions[None],
            use_cache=False,
            logits_to_keep=keep,
            packing=Packing(self.cache, slots, positions, groups),
        )
        logits: torch.Tensor = output.logits[0]
        return logits

    def close(self) -> None:
        del self._model, self._vision, self.cache


def _groups(pieces: list[Span]) -> list[Group]:
    runs: list[list[Span]] = []
    for piece in pieces:
        if runs and _can_join(runs[-1], piece):
            runs[-1].append(piece)
        else:
            runs.append([piece])
    groups, start = [], 0
    for run in runs:
        end = start + sum(len(piece.tokens) for piece in run)
        slots = slice(run[0].slot, run[-1].slot + 1)
        groups.append(Group(slice(start, end), slots, max(piece.end for piece in run)))
        start = end
    return groups


def _can_join(run: list[Span], piece: Span) -> bool:
    return (
        len(run[-1].tokens) == len(piece.tokens) == 1
        and run[-1].slot + 1 == piece.slot
        and abs(run[0].end - piece.end) <= MOST_PADDING
    )


class SerialRunner:
    """For any other causal model, with its own attention and one of its own caches a slot."""

    def __init__(self, model: Any, slots: int, context: int) -> None:
        self.capacity = Capacity(slots, context, _vocabulary(model), reuses_prefixes=False)
        self._model = model
        self._caches: list[object] = [None] * slots
        accepted = signature(model.forward).parameters
        names = ("cache", "cache_params", "state")
        self._cache_name = next((name for name in names if name in accepted), "past_key_values")

    def run(self, batch: Batch) -> torch.Tensor:
        return torch.cat([self._read(piece) for piece in batch.pieces])

    def _read(self, piece: Span) -> torch.Tensor:
        # Recurrent models take a whole prompt at once, but only single tokens after it.
        parts = [[token] for token in piece.tokens] if piece.start else [piece.tokens]
        cache = self._caches[piece.slot] if piece.start else None
        logits = []
        for part in parts:
            tokens = torch.tensor([part], device=self._model.device)
            output = self._model(tokens, use_cache=True, **{self._cache_name: cache})
            cache = self._caches[piece.slot] = output[self._cache_name]
            logits.append(output.logits[0])
        return torch.cat(logits)[-piece.logits :]

    def close(self) -> None:
        del self._model, self._caches


def _vocabulary(model: Any) -> int:
    return int(model.config.get_text_config().vocab_size)
