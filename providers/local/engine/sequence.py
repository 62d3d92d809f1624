"""One generation, and what the engine reports about it."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

import torch

from llmconform.providers.local.engine.sampling import Sampler

LEAST_LOGPROB = -9999.0  # JSON has no minus infinity


class Token(NamedTuple):
    id: int
    logprob: float | None = None
    alternatives: tuple[tuple[int, float], ...] = ()


class Started(NamedTuple):
    """The prompt has been read."""

    cached_tokens: int
    scored_prompt: list[Token]  # from the second token on, when asked for


class Ended(NamedTuple):
    reason: str  # "stop" or "length"


Event = Started | Token | Ended | Exception


@dataclass(eq=False)
class Sequence:
    prompt: list[int]
    limit: int
    sampler: Sampler
    top_logprobs: int | None = None  # None asks for no log probabilities at all
    scores_prompt: bool = False

    report: Callable[[Event], object] = field(init=False)
    tokens: list[int] = field(init=False)
    cached_tokens: int = field(default=0, init=False)
    _scored_prompt: list[Token] = field(default_factory=list, init=False)

    def __post_init__(self) -> None:
        self.tokens = list(self.prompt)

    @property
    def reusable(self) -> list[int]:
        """The tokens whose logits are not needed, so that a cache may stand in for them."""
        return [] if self.scores_prompt else self.prompt[:-1]

    def advance(self, read: int, logits: torch.Tensor) -> Ended | None:
        """Takes the logits that follow the last few of the first `read` tokens."""
        if self.scores_prompt:
            following = self.prompt[read - len(logits) + 1 : read + 1]
            self._scored_prompt += map(self._scored, following, logits)
        if read < len(self.tokens):
            return None
        if read == len(self.prompt):
            self.report(Started(self.cached_tokens, self._scored_prompt))
        if self.limit:
            token = self.sampler.choose(logits[-1])
            self.tokens.append(token)
            self.report(self._scored(token, logits[-1]))
            if token in self.sampler.end_tokens:
                return Ended("stop")
        return Ended("length") if len(self.tokens) - len(self.prompt) == self.limit else None

    def _scored(self, token: int, logits: torch.Tensor) -> Token:
        """The model's own probabilities, before temperature, penalties and constraints."""
        if self.top_logprobs is None:
            return Token(token)
        logprobs = logits.float().log_softmax(0).clamp_(min=LEAST_LOGPROB)
        values, ids = logprobs.topk(self.top_logprobs)
        return Token(
            token, float(logprobs[token]), tuple(zip(ids.tolist(), values.tolist(), strict=True))
        )
