"""Continuous batching: decides which tokens the model reads next, and in which cache slots."""

from collections import deque
from collections.abc import Hashable
from dataclasses import dataclass, field
from itertools import count

from llmconform.providers.local.engine.batch import Batch, Capacity, Copy, Span
from llmconform.providers.local.engine.sequence import Sequence

PROMPT_TOKENS_PER_STEP = 512  # a long prompt is read in turns with the other streams
WAIT_FOR_PREFIX_TOKENS = 16  # wait if a running sequence is about to cache so many more


@dataclass(eq=False)
class Slot:
    index: int
    cached: list[Hashable] = field(default_factory=list)  # its sequence's keys, kept for reuse
    last_used: int = 0


class Scheduler:
    def __init__(self, capacity: Capacity) -> None:
        self._slots = [Slot(index) for index in range(capacity.slots)]
        self._reuses_prefixes = capacity.reuses_prefixes
        self._clock = count(1)
        self.waiting: deque[Sequence] = deque()
        self.running: dict[Sequence, Slot] = {}  # oldest first

    def plan(self) -> tuple[Batch, list[Sequence]]:
        """Returns the next batch and the sequence of each span. The slots count it as read."""
        batch = self._admit()
        budget, planned = PROMPT_TOKENS_PER_STEP, []
        for sequence, slot in self.running.items():
            start = len(slot.cached)
            tokens = sequence.tokens[start : start + max(budget, 1)]
            budget -= len(tokens) - 1
            slot.cached += sequence.keys[start : start + len(tokens)]
            logits = len(tokens) if sequence.scores_prompt else 1
            planned.append((Span(slot.index, start, tokens, logits), sequence))
        planned.sort(key=lambda pair: pair[0].slot)
        batch.spans = [span for span, _ in planned]
        return batch, [sequence for _, sequence in planned]

    def remove(self, sequence: Sequence) -> None:
        if slot := self.running.pop(sequence, None):
            slot.last_used = next(self._clock)
        elif sequence in self.waiting:
            self.waiting.remove(sequence)

    def invalidate_cache(self) -> None:
        """Marks every slot as empty, since what they hold after a failed step is unknown."""
        for slot in self._slots:
            slot.cached = []

    def _admit(self) -> Batch:
        batch = Batch([])
        while self.waiting and len(self.running) < len(self._slots):
            sequence = self.waiting[0]
            wanted = sequence.reusable if self._reuses_prefixes else []
            free = [slot for slot in self._slots if slot not in self.running.values()]
            source = max(
                self._slots, key=lambda slot: (_common_prefix(slot.cached, wanted), slot in free)
            )
            length = _common_prefix(source.cached, wanted)
            if any(
                _common_prefix(other.keys[: len(other.prompt)], wanted)
                >= length + WAIT_FOR_PREFIX_TOKENS
                for other in self.running
            ):
                break
            # Taking over a slot for a small part of it would throw away another conversation.
            in_place = source in free and 2 * length >= len(source.cached)
            slot = source if in_place else min(free, key=lambda slot: slot.last_used)
            if length and slot is not source:
                batch.copies.append(Copy(source.index, slot.index, length))
            slot.cached, sequence.cached_tokens = wanted[:length], length
            self.running[self.waiting.popleft()] = slot
            batch.images[slot.index] = sequence.images
        return batch


def _common_prefix(first: list[Hashable], second: list[Hashable]) -> int:
    differences = (at for at, (a, b) in enumerate(zip(first, second, strict=False)) if a != b)
    return next(differences, min(len(first), len(second)))
