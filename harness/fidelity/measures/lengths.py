"""Whether one side's replies end sooner than the other's.

The distances read two replies only as far as the shorter goes, so they cannot show this.
"""

from collections.abc import Sequence

from llmconform.harness.fidelity.measures.text import EXAMPLES
from llmconform.harness.fidelity.measures.tokens import output, shared_length
from llmconform.harness.fidelity.scores import Bounds, Score, Topic, distance_score
from llmconform.harness.fidelity.sides import Pair
from llmconform.harness.stats import share_interval, sign_test

BOUNDS = Bounds(drifts=15, differs=30)  # percent of the replies
MUCH_SHORTER = 0.75  # of the other reply's characters
CHANCE = 0.005  # of finding one honest side shorter than another


def length_scores(topic: Topic, pairs: Sequence[Pair]) -> list[Score]:
    """Returns a score only if the lengths depart. Honest replies are shorter as often as longer."""
    shorter, longer = [], []
    for pair in pairs:
        ours, theirs = len(output(pair.reference)), len(output(pair.reply))
        if theirs < MUCH_SHORTER * ours:
            shorter.append(pair)
        elif ours < MUCH_SHORTER * theirs:
            longer.append(pair)
    fewer, more = sorted([shorter, longer], key=len)
    if not more or sign_test(len(more), len(fewer)) > CHANCE:
        return []
    found = share_interval(len(more) - len(fewer), len(pairs)).times(100)
    detail = (
        f"Of {len(pairs)} replies, {len(shorter)} were much shorter than the reference's, and "
        f"{len(longer)} much longer."
    )
    score = distance_score(topic, "ending", found, BOUNDS, None, detail)
    for pair in more[:EXAMPLES]:
        texts = output(pair.reference), output(pair.reply)
        score.examples.append(pair.example(*texts, shared_length(*texts)))
    return [score] if score.departs else []
