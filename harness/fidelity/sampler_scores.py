"""Tests tokens drawn at temperature 1 against the server's own logprobs. It needs no reference."""

import math
from collections.abc import Sequence
from statistics import median_low
from typing import NamedTuple

import numpy as np

from llmconform.harness.fidelity.scores import Grade, Score, Topic, ratio_score
from llmconform.harness.fidelity.store import ItemReply
from llmconform.harness.stats import Z_95, Interval

Z_SIGNIFICANT = 3.3  # an honest sampler exceeds it once in a thousand tests
TEMPERATURE_RANGE = (0.8, 1.25)  # outside these it differs, and inside it only drifts
TAIL_RANGE = (0.6, 1 / 0.6)  # the same, for unlikely tokens seen over those expected
COLDEST = 0.02  # the lowest temperature that is fitted
HOTTEST = 20.0  # the highest
FEWEST_TOKENS = 10  # below which a count is far from normal
UNREPEATABLE_LOGPROB = -15.0  # the logprob of a reply that chance would not bring twice
HEAD_NATS = -math.log(0.15)  # how far below the best logprob the usual min-p and top-p cut nothing
TOO_FEW = " That is too few to tell."


def sampler_scores(replies: Sequence[ItemReply]) -> list[Score]:
    """Scores the temperature that was really used, and whether unlikely tokens were cut off."""
    draws = _Draws(_independent(replies))
    return [draws.temperature(), draws.tail()]


def _independent(replies: Sequence[ItemReply]) -> list[ItemReply]:
    """Returns the replies without copies from a cache or a fixed seed, which add no evidence."""
    kept: dict[object, ItemReply] = {}
    for reply in replies:
        unlikely = sum(token.logprob for token in reply.tokens) < UNREPEATABLE_LOGPROB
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
        """Scores how many tokens came from beyond the listed ones, against the number expected."""
        outside = np.clip(1 - np.exp(self.listed).sum(axis=1), 0, 1)
        seen, expected = int((~self.inside).sum()), float(outside.sum())
        detail = (
            f"{seen:,} of {len(self.drawn):,} tokens came from beyond the likeliest "
            f"{self.listed.shape[1] - 1}, where {expected:,.0f} were due."
        )
        error = math.sqrt((outside * (1 - outside)).sum())
        if expected < FEWEST_TOKENS or not error:
            return Score(Topic.TAIL, Grade.UNTESTED, detail + TOO_FEW)
        ratio, half_width = seen / expected, Z_95 * error / expected
        found = Interval(ratio, max(0.0, ratio - half_width), ratio + half_width)
        beyond_chance = abs(seen - expected) > Z_SIGNIFICANT * error
        return ratio_score(Topic.TAIL, "tail", found, beyond_chance, TAIL_RANGE, detail)

    def temperature(self) -> Score:
        """Scores the temperature that best fits the draws that were among the listed tokens."""
        fit = _Fit(self.listed[self.inside], self.drawn[self.inside])
        if len(fit.drawn) < FEWEST_TOKENS:
            return Score(Topic.TEMPERATURE, Grade.UNTESTED, fit.detail + TOO_FEW)
        # A cut within the list looks like a lower temperature, except to the tokens above it.
        if fit.z(1) > Z_SIGNIFICANT and (head := fit.head()).z(fit.solve(0)) < -Z_SIGNIFICANT:
            fit = head
        found = Interval(fit.solve(0), fit.solve(-Z_95), fit.solve(Z_95))
        off = abs(fit.z(1)) > Z_SIGNIFICANT
        return ratio_score(
            Topic.TEMPERATURE, "temperature", found, off, TEMPERATURE_RANGE, fit.detail
        )


class _Fit(NamedTuple):
    """Draws that fell among the listed logprobs, of which each has a row."""

    listed: np.ndarray
    drawn: np.ndarray

    @property
    def detail(self) -> str:
        return f"Fitted to {len(self.drawn):,} tokens drawn at temperature 1."

    def head(self) -> "_Fit":
        """Returns the fit to the likeliest tokens alone, which the usual cut-offs leave whole."""
        least = self.listed[:, :1] - HEAD_NATS
        kept = self.drawn >= least[:, 0]
        return _Fit(np.where(self.listed >= least, self.listed, -np.inf)[kept], self.drawn[kept])

    def z(self, temperature: float) -> float:
        """Returns the score test's z: how much likelier the draws are than at `temperature`."""
        weights = np.exp((self.listed - self.listed[:, :1]) / temperature)
        weights /= weights.sum(axis=1, keepdims=True)
        values = np.nan_to_num(self.listed, neginf=0)
        means = (weights * values).sum(axis=1)
        variance = (weights * (values - means[:, None]) ** 2).sum()
        return float((self.drawn - means).sum() / math.sqrt(variance + 1e-9))

    def solve(self, z: float) -> float:
        """Returns the temperature at which the score test gives `z`, by bisection."""
        low, high = COLDEST, HOTTEST
        for _ in range(16):
            middle = math.sqrt(low * high)
            low, high = (middle, high) if self.z(middle) < z else (low, middle)
        return math.sqrt(low * high)
