"""Chooses each next token.

Sampling adds Gumbel noise and takes the highest score. A constraint then only has to take the
highest score that it allows, which is the same as sampling from the allowed tokens.

Nothing here waits for a GPU. `draw` only queues work, so a whole batch costs one wait.
"""

import random
from collections import Counter
from dataclasses import dataclass, field

import torch

from llmconform.providers.local.constraints.decoder import Constraint

# Taken from a token's score to make it a last resort, for when a constraint allows nothing else.
LAST_RESORT_PENALTY = 1e4
MIN_TEMPERATURE = 1e-5  # below it, sampling is greedy


@dataclass(frozen=True)
class SamplingParams:
    temperature: float = 1.0
    top_p: float = 1.0
    top_k: int = 0
    seed: str | None = None
    frequency_penalty: float = 0.0
    presence_penalty: float = 0.0
    logit_bias: dict[int, float] = field(default_factory=dict)
    min_tokens: int = 0


class Sampler:
    def __init__(
        self, settings: SamplingParams, end_tokens: list[int], constraint: Constraint | None = None
    ) -> None:
        self._settings, self.end_tokens, self.constraint = settings, end_tokens, constraint
        self._counts: Counter[int] = Counter()
        self._random = random.Random(settings.seed)

    def draw(self, logits: torch.Tensor) -> torch.Tensor:
        """Returns the best token or, for a constraint to choose from, all the scores."""
        scores = self._adjusted(logits)
        if self._settings.temperature >= MIN_TEMPERATURE:
            scores = self._perturbed(scores)
        return to_host(scores if self.constraint else scores.argmax())

    def take(self, drawn: torch.Tensor) -> int:
        token = self.constraint.choose(drawn.numpy()) if self.constraint else int(drawn)
        self._counts[token] += 1
        return token

    def _adjusted(self, logits: torch.Tensor) -> torch.Tensor:
        settings = self._settings
        changes = list(settings.logit_bias.items())
        if settings.frequency_penalty or settings.presence_penalty:
            changes += [
                (token, -count * settings.frequency_penalty - settings.presence_penalty)
                for token, count in self._counts.items()
            ]
        if self._counts.total() < settings.min_tokens:
            changes += [(token, -LAST_RESORT_PENALTY) for token in self.end_tokens]
        scores = logits.to(torch.float32, copy=True)
        if changes:
            tokens, amounts = (
                torch.tensor(column).to(scores.device, non_blocking=scores.is_cuda)
                for column in zip(*changes, strict=True)
            )
            scores.index_add_(0, tokens, amounts.float())
        return scores

    def _perturbed(self, scores: torch.Tensor) -> torch.Tensor:
        settings = self._settings
        generator = torch.Generator(scores.device).manual_seed(self._random.getrandbits(63))
        uniform = torch.rand(scores.shape, generator=generator, device=scores.device)
        noisy = scores - settings.temperature * (-uniform.clamp_(min=1e-20).log_()).log_()
        if settings.top_p == 1 and not settings.top_k:
            return noisy
        ranked = scores.topk(min(settings.top_k or len(scores), len(scores))).values
        mass = (ranked / settings.temperature).softmax(0).cumsum(0)
        last = (mass[:-1] < settings.top_p).sum(0, keepdim=True)
        return torch.where(scores >= ranked.gather(0, last), noisy, scores - LAST_RESORT_PENALTY)


def to_host(tensor: torch.Tensor) -> torch.Tensor:
    """Starts a copy to the CPU. From a GPU, it is filled only after `synchronize`."""
    return tensor.to("cpu", non_blocking=tensor.is_cuda)


def synchronize(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize(device)
