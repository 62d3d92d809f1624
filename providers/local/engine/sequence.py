"""One generation, and what the engine reports about it."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import NamedTuple

import torch

from llmconform.providers.local.engine.batch import ImageInput
from llmconform.providers.local.engine.sampling import Sampler, to_host

MIN_LOGPROB = -9999.0  # JSON has no minus infinity


class Token(NamedTuple):
    id: int
    logprob: float | None = None
    alternatives: tuple[tuple[int, float], ...] = ()


class Started(NamedTuple):
    """The event that the prompt has been read."""

    cached_tokens: int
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
    # What tells one cached prefix from another: the tokens, since all images have the same ones,
    # with each image's digest added where it starts to matter.
    keys: list[Hashable] = field(init=False)
    cached_tokens: int = field(default=0, init=False)
    _scored_prompt: list[Token] = field(default_factory=list, init=False)
    _drawn: torch.Tensor = field(init=False)
    _logits: torch.Tensor = field(init=False)

    def __post_init__(self) -> None:
        self.tokens, self.keys = list(self.prompt), list(self.prompt)
        for image in self.images:
            self.keys[image.affects_from] = (self.keys[image.affects_from], image.key)

    @property
    def reusable(self) -> list[Hashable]:
        """Returns the keys of the tokens that need no logits, which may come from the cache."""
        return [] if self.scores_prompt else self.keys[: len(self.prompt) - 1]

    def draw(self, read: int, logits: torch.Tensor) -> None:
        """Takes the logits that follow the last few of the first `read` tokens."""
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
            self.report(Started(self.cached_tokens, self._scored_prompt))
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
        """Adds the model's own probabilities, before temperature, penalties and constraints."""
        if not tokens:
            return []
        logprobs = logits.float().log_softmax(1).clamp_(min=MIN_LOGPROB)
        own = logprobs[range(len(tokens)), tokens].tolist()
        values, ids = (part.tolist() for part in logprobs.topk(self.top_logprobs or 0))
        return [
            Token(token, own[at], tuple(zip(ids[at], values[at], strict=True)))
            for at, token in enumerate(tokens)
        ]
