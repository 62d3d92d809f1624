"""Continuous batching: decides which tokens the model reads next, and in which cache slots.

A `Sequence` is one generation. For each step, the `Scheduler` plans a `Batch` of the sequences'
unread tokens, and a `Runner` turns that into the logits from which their next tokens are drawn.
"""

from collections import deque
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from itertools import count
from typing import Any, NamedTuple, Protocol

import torch
from numpy.typing import NDArray

from llmconform.providers.local.engine.sampling import Sampler, to_host

PROMPT_TOKENS_PER_STEP = 512  # a long prompt is read in turns with the other streams
WAIT_FOR_PREFIX_TOKENS = 16  # of extra prefix, about to be cached, that are worth waiting for
MIN_LOGPROB = -9999.0  # JSON has no minus infinity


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
    """The work of one step, as plain data that can be sent to other processes."""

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


class Token(NamedTuple):
    id: int
    logprob: float | None = None
    alternatives: tuple[tuple[int, float], ...] = ()


class Started(NamedTuple):
    """The event that the prompt has been read."""

    scored_prompt: list[Token]  # from the second token on, when asked for


class Ended(NamedTuple):
    reason: str  # "stop" or "length"


Event = Started | Token | Ended | Exception


@dataclass(eq=False)
class Sequence:
    """One choice being generated: its prompt, its sampler and its tokens so far."""

    prompt: list[int]
    limit: int
    sampler: Sampler
    top_logprobs: int | None = None  # None asks for no log probabilities at all
    scores_prompt: bool = False
    images: list[ImageInput] = field(default_factory=list)

    report: Callable[[Event], object] = field(init=False)
    tokens: list[int] = field(init=False)
    # What cached prefixes are compared by: the tokens, with each image's digest added where it
    # starts to matter, since all images have the same tokens.
    keys: list[Hashable] = field(init=False)
    cached_tokens: int = field(default=0, init=False)
    _scored_prompt: list[Token] = field(default_factory=list, init=False)
    _drawn: torch.Tensor = field(init=False)
    _logits: torch.Tensor = field(init=False)

    def __post_init__(self) -> None:
        self.tokens, self.keys = list(self.prompt), list(self.prompt)
        for image in self.images:
            self.keys[image.affects_from] = (self.keys[image.affects_from], image.key)

    def draw(self, read: int, logits: torch.Tensor) -> None:
        """Starts drawing the next token, given the latest logits once `read` tokens are read."""
        if self.scores_prompt:
            following = self.prompt[read - len(logits) + 1 : read + 1]
            self._scored_prompt += self._scored(following, logits[: len(following)])
        if read == len(self.tokens) and self.limit:
            self._drawn = self.sampler.draw(logits[-1])
            if self.top_logprobs is not None:
                self._logits = to_host(logits[-1:])

    def advance(self, read: int) -> Ended | None:
        """Takes and reports the drawn token. Call it after `draw`, once the device is done."""
        if read < len(self.tokens):
            return None
        if read == len(self.prompt):
            self.report(Started(self._scored_prompt))
        if self.limit:
            token = self.sampler.take(self._drawn)
            self.tokens.append(token)
            self.keys.append(token)
            is_scored = self.top_logprobs is not None
            self.report(self._scored([token], self._logits)[0] if is_scored else Token(token))
            if token in self.sampler.end_tokens:
                return Ended("stop")
        return Ended("length") if len(self.tokens) - len(self.prompt) == self.limit else None

    def _scored(self, tokens: list[int], logits: torch.Tensor) -> list[Token]:
        """Returns the tokens with the model's probabilities, which no sampling setting changes."""
        if not tokens:
            return []
        logprobs = logits.float().log_softmax(1).clamp_(min=MIN_LOGPROB)
        own = logprobs[range(len(tokens)), tokens].tolist()
        values, ids = (part.tolist() for part in logprobs.topk(self.top_logprobs or 0))
        return [
            Token(token, own[at], tuple(zip(ids[at], values[at], strict=True)))
            for at, token in enumerate(tokens)
        ]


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
        """Gives free slots to waiting sequences, and returns the copies and images they need."""
        batch = Batch([])
        while self.waiting and len(self.running) < len(self._slots):
            sequence = self.waiting[0]
            # Only the tokens that need no logits may come from the cache.
            may_reuse = self._reuses_prefixes and not sequence.scores_prompt
            wanted = sequence.keys[: len(sequence.prompt) - 1] if may_reuse else []
            free = [slot for slot in self._slots if slot not in self.running.values()]
            source = max(
                self._slots, key=lambda slot: (_common_prefix(slot.cached, wanted), slot in free)
            )
            length = _common_prefix(source.cached, wanted)
            prompts = (other.keys[: len(other.prompt)] for other in self.running)
            worth_waiting = length + WAIT_FOR_PREFIX_TOKENS
            if any(_common_prefix(prompt, wanted) >= worth_waiting for prompt in prompts):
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
