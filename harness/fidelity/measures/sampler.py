"""Tests tokens drawn at temperature 1 against the server's own logprobs. It needs no reference."""

import math
from collections.abc import Callable, Sequence
from statistics import median_low
from typing import NamedTuple

import numpy as np
import numpy.typing as npt

from llmconform.harness.fidelity.replies import ItemReply
from llmconform.harness.fidelity.scores import Grade, Score, Topic, ratio_score
from llmconform.harness.stats import Z_95, Interval

Z_ALARM = 3.3  # an honest sampler passes it once in a thousand tests
TEMPERATURES = (0.8, 1.25)  # outside these it differs, and inside it only drifts
TAIL_SHARES = (0.6, 1 / 0.6)  # of the unlikely tokens that are due; the same
COLDEST, HOTTEST = 0.02, 20.0
FEWEST_DUE = 10  # below which a count is far from normal
NO_COINCIDENCE = -15.0  # the logprob of a reply that chance would not bring twice
HEAD = -math.log(0.15)  # how far below the best logprob the usual min-p and top-p cut nothing


def sampler_scores(replies: Sequence[ItemReply]) -> list[Score]:
    """The temperature that was really used, and whether unlikely tokens were cut off."""
    draws = _Draws(_independent(replies))
    return [draws.temperature(), draws.tail()]


def _independent(replies: Sequence[ItemReply]) -> list[ItemReply]:
    """A cache or a fixed seed repeats a reply, and a copy is no new evidence."""
    kept: dict[object, ItemReply] = {}
    for reply in replies:
        unlikely = sum(token.logprob for token in reply.tokens) < NO_COINCIDENCE
        kept.setdefault(tuple(t.text for t in reply.tokens) if unlikely else reply.item, reply)
    return list(kept.values())


class _Draws:
    """Each position's likeliest tokens, and whether the one drawn was among them."""

    def __init__(self, replies: Sequence[ItemReply]) -> None:
        tokens = [token for reply in replies for token in reply.tokens if len(token.top) > 2]
        width = median_low([len(token.top) for token in tokens] or [3]) - 1
        self.listed = np.full((len(tokens), width), -np.inf)
        for row, token in zip(self.listed, tokens, strict=True):
            # vLLM puts the drawn token in the list's last place if it is in no other, and ties
            # make the edge ragged. So the list ends above its last value but one.
            values = [value for _, value in token.top[:-1][:width]]
            above = [value for value in values if value > values[-1]]
            row[: len(above)] = above
        self.drawn = np.array([token.logprob for token in tokens])
        edges = [token.top[:-1][:width][-1][1] for token in tokens]
        self.inside = (self.drawn > np.array(edges)) & np.isfinite(self.listed[:, 0])

    def tail(self) -> Score:
        outside = np.clip(1 - np.exp(self.listed).sum(axis=1), 0, 1)
        seen, due = int((~self.inside).sum()), float(outside.sum())
        detail = (
            f"{seen:,} of {len(self.drawn):,} tokens came from beyond the likeliest "
            f"{self.listed.shape[1] - 1}, where {due:,.0f} were due."
        )
        error = math.sqrt((outside * (1 - outside)).sum())
        if due < FEWEST_DUE or not error:
            return Score(Topic.TAIL, Grade.UNTESTED, f"{detail} That is too few to tell.")
        reach = Z_95 * error / due
        found = Interval(seen / due, max(0.0, seen / due - reach), seen / due + reach)
        beyond_chance = abs(seen - due) > Z_ALARM * error
        return ratio_score(Topic.TAIL, "tail", found, beyond_chance, TAIL_SHARES, detail)

    def temperature(self) -> Score:
        """The one that best fits the draws that were among the likeliest."""
        fit = _Fit(self.listed[self.inside], self.drawn[self.inside])
        if len(fit.drawn) < FEWEST_DUE:
            return Score(
                Topic.TEMPERATURE, Grade.UNTESTED, f"{fit.detail} That is too few to tell."
            )
        # A cut within the list looks like a lower temperature, except to the tokens above it.
        if fit.z(1) > Z_ALARM and (head := fit.head()).z(_solve(fit.z, 0)) < -Z_ALARM:
            fit = head
        found = Interval(*(_solve(fit.z, target) for target in (0, -Z_95, Z_95)))
        off = abs(fit.z(1)) > Z_ALARM
        return ratio_score(Topic.TEMPERATURE, "temperature", found, off, TEMPERATURES, fit.detail)


class _Fit(NamedTuple):
    """Draws that fell among the listed logprobs, of which each has a row."""

    listed: npt.NDArray[np.float64]
    drawn: npt.NDArray[np.float64]

    @property
    def detail(self) -> str:
        return f"Fitted to {len(self.drawn):,} tokens drawn at temperature 1."

    def head(self) -> "_Fit":
        least = self.listed[:, :1] - HEAD
        kept = self.drawn >= least[:, 0]
        return _Fit(np.where(self.listed >= least, self.listed, -np.inf)[kept], self.drawn[kept])

    def z(self, temperature: float) -> float:
        """How much likelier the draws are than `temperature` would make them: the score test."""
        weights = np.exp((self.listed - self.listed[:, :1]) / temperature)
        weights /= weights.sum(axis=1, keepdims=True)
        values = np.nan_to_num(self.listed, neginf=0)
        means = (weights * values).sum(axis=1)
        variance = (weights * (values - means[:, None]) ** 2).sum()
        return float((self.drawn - means).sum() / math.sqrt(variance + 1e-9))


def _solve(rising: Callable[[float], float], target: float) -> float:
    low, high = COLDEST, HOTTEST
    for _ in range(16):
        middle = math.sqrt(low * high)
        low, high = (middle, high) if rising(middle) < target else (low, middle)
    return math.sqrt(low * high)
