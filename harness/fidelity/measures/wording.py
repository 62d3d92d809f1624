"""Whether two sets of sampled replies could come from one model, going by their text alone.

This is a maximum mean discrepancy: replies from one side are more like each other than like the
other side's only if the two distributions differ.
"""

from collections.abc import Sequence

import numpy as np

from llmconform.harness.stats import Interval, ratio_interval

OPENING = 64  # characters, which is about what a sampled reply has when it is cut off
GRAM = 4  # characters, so that a script without spaces does as well as any
SHUFFLES = 4000
CHANCE = 0.001  # of an honest provider being found to depart


def wording_distance(prompts: Sequence[tuple[list[str], list[str]]]) -> tuple[Interval, bool]:
    """The share of the likeness within the sides that is lost between them, and whether it is
    more than chance would lose. Each prompt has at least two texts from each side."""
    chance = np.random.default_rng(0)
    groups, shuffled = [], np.zeros(SHUFFLES)
    for first, second in prompts:
        likeness = _likeness([*first, *second])
        sides = np.arange(len(likeness)) < len(first)
        within, between = _means(likeness, sides[None])
        groups.append((float(within[0] - between[0]), float(within[0])))
        within, between = _means(likeness, chance.permuted(np.tile(sides, (SHUFFLES, 1)), axis=1))
        shuffled += within - between
    as_far = int((shuffled >= sum(lost for lost, _ in groups) - 1e-9).sum())
    found = Interval(*(max(0.0, figure) for figure in ratio_interval(groups)))
    return found, (as_far + 1) / (SHUFFLES + 1) <= CHANCE


def _likeness(texts: Sequence[str]) -> np.ndarray:
    """The cosine of each two texts' sets of pieces, with nothing on the diagonal."""
    pieces = [_pieces(text) for text in texts]
    table = np.array([[len(a & b) / (len(a) * len(b)) ** 0.5 for a in pieces] for b in pieces])
    np.fill_diagonal(table, 0)
    return table


def _pieces(text: str) -> set[str]:
    opening = " ".join(text.split())[:OPENING].ljust(GRAM)
    return {opening[start : start + GRAM] for start in range(len(opening) - GRAM + 1)}


def _means(likeness: np.ndarray, sides: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """For each way of taking sides, the mean likeness within them and between them."""
    first, second = sides.astype(float), (~sides).astype(float)
    m, n = first[0].sum(), second[0].sum()
    to_first, to_second = first @ likeness, second @ likeness
    within = (to_first * first).sum(1) / (m * (m - 1)) + (to_second * second).sum(1) / (n * (n - 1))
    return within / 2, (to_first * second).sum(1) / (m * n)
