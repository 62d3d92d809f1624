"""Whether two sets of sampled replies could come from one model, going by their text alone.

Both tests ask how alike two replies to one prompt are, and find what chance would give by
shuffling each prompt's replies between the sides.
"""

import math
from collections.abc import Sequence

import numpy as np

from llmconform.harness.stats import Interval, ratio_interval

OPENING = 64  # characters, which is about what a sampled reply has when it is cut off
GRAM = 4  # characters, so that a script without spaces does as well as any
SHUFFLES = 4000
CHANCE = 0.001  # of an honest provider being found to depart, in each test
FAINT = 0.01  # a likeness; it keeps a ratio of two that are nearly 0 from being noise


class SampleSets:
    """For each prompt, at least two texts from the reference and two from the other side."""

    def __init__(self, prompts: Sequence[tuple[list[str], list[str]]]) -> None:
        chance = np.random.default_rng(0)
        means = []
        for ours, theirs in prompts:
            real = np.arange(len(ours) + len(theirs)) < len(ours)
            sides = np.vstack([real, chance.permuted(np.tile(real, (SHUFFLES, 1)), axis=1)])
            means.append(_means(_likeness([*ours, *theirs]), sides))
        # A row for each prompt. The first column is the real one, and the rest are shuffled.
        self._ours, self._theirs, self._between = np.array(means).swapaxes(0, 1)

    def distance(self) -> tuple[Interval, bool]:
        """The share of the likeness within the sides that is lost between them (a maximum mean
        discrepancy), and whether that is beyond chance."""
        within = (self._ours + self._theirs) / 2
        lost = within - self._between
        # Otherwise one prompt with few answers would outweigh all the rest.
        weights = 1 / (lost[:, 1:].std(axis=1) + FAINT)
        groups = zip(lost[:, 0] * weights, within[:, 0] * weights, strict=True)
        found = ratio_interval([(float(part), float(whole)) for part, whole in groups])
        return Interval(*(max(0.0, figure) for figure in found)), _stands_out(weights @ lost)

    def sameness(self) -> tuple[Interval, bool]:
        """How many times as alike the other side's samples are, and whether beyond chance."""
        logs = np.log((self._theirs + FAINT) / (self._ours + FAINT))
        found = ratio_interval([(float(log), 1) for log in logs[:, 0]])
        return Interval(*map(math.exp, found)), _stands_out(np.abs(logs.sum(axis=0)))


def _stands_out(figures: np.ndarray) -> bool:
    return bool((figures >= figures[0] - 1e-9).mean() <= CHANCE)


def _likeness(texts: Sequence[str]) -> np.ndarray:
    """The cosine of each two texts' sets of pieces, with nothing on the diagonal."""
    pieces = [_pieces(text) for text in texts]
    table = np.array([[len(a & b) / (len(a) * len(b)) ** 0.5 for a in pieces] for b in pieces])
    np.fill_diagonal(table, 0)
    return table


def _pieces(text: str) -> set[str]:
    opening = " ".join(text.split())[:OPENING].ljust(GRAM)
    return {opening[start : start + GRAM] for start in range(len(opening) - GRAM + 1)}


def _means(likeness: np.ndarray, sides: np.ndarray) -> list[np.ndarray]:
    """For each way of taking sides, the mean likeness within each and between them."""
    first, second = sides.astype(float), (~sides).astype(float)
    m, n = first[0].sum(), second[0].sum()
    to_first, to_second = first @ likeness, second @ likeness
    return [
        (to_first * first).sum(axis=1) / (m * (m - 1)),
        (to_second * second).sum(axis=1) / (n * (n - 1)),
        (to_first * second).sum(axis=1) / (m * n),
    ]
