"""Scores pairs of replies by the best statistic that both sides allow."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from functools import partial

from llmconform.harness.fidelity.measures import tokens
from llmconform.harness.fidelity.measures.tokens import Tally, has_logprobs, output
from llmconform.harness.fidelity.measures.wording import SampleSets
from llmconform.harness.fidelity.replies import ItemReply
from llmconform.harness.fidelity.scores import (
    FEWEST_PROMPTS,
    Bounds,
    Example,
    Grade,
    Score,
    Topic,
    distance_score,
    ratio_score,
    worst,
)
from llmconform.harness.fidelity.sides import Pair
from llmconform.harness.stats import Interval, ratio_interval

Distance = Callable[[ItemReply, ItemReply], Tally]

UNITS = {"kl": 1000, "margin": 1000, "miss": 100}
EXAMPLES = 3
SAMENESS = (1 / 1.7, 1.7)  # outside these it differs


def greedy_scores(
    topic: Topic, pairs: Sequence[Pair], own: Sequence[Pair], bounds: Mapping[str, Bounds]
) -> list[Score]:
    """`own` pairs the reference with itself."""
    score = partial(_score, topic, pairs, own, bounds)
    by_text = score("miss", tokens.miss)
    ours, theirs = _give_logprobs(pairs)
    if ours and theirs:
        best = score("kl", tokens.kl)
    elif ours or theirs:
        best = score("margin", tokens.margin if ours else lambda a, b: tokens.margin(b, a))
    else:
        return [by_text]
    if best.value is None:
        return [by_text]
    # Logprobs taken before the sampler do not show a penalty, or a temperature 0 that is ignored.
    says_more = by_text.departs and worst([best, by_text]) is not best.grade
    return [best, by_text] if says_more else [best]


def sampled_scores(pairs: Sequence[Pair], bounds: Mapping[str, Bounds]) -> list[Score]:
    if all(_give_logprobs(pairs)):
        best = _score(Topic.SAMPLED, pairs, [], bounds, "kl", tokens.kl)
        if best.value is not None:
            return [best]
    return _wording_scores(pairs, bounds["wording"])


def _give_logprobs(pairs: Sequence[Pair]) -> tuple[bool, bool]:
    return has_logprobs([p.reference for p in pairs]), has_logprobs([p.reply for p in pairs])


def _score(
    topic: Topic,
    pairs: Sequence[Pair],
    own: Sequence[Pair],
    bounds: Mapping[str, Bounds],
    statistic: str,
    distance: Distance,
) -> Score:
    tallies = [distance(pair.reference, pair.reply) for pair in pairs]
    found = _mean(pairs, tallies, UNITS[statistic])
    if not found:
        return Score(topic, Grade.UNTESTED, f"Fewer than {FEWEST_PROMPTS} prompts can be compared.")
    noise = _mean(own, [distance(pair.reference, pair.reply) for pair in own], UNITS[statistic])
    detail = f"Over {sum(positions for _, positions in tallies):,} tokens."
    if topic is not Topic.SAMPLED:
        same = sum(not tokens.miss(pair.reference, pair.reply)[0] for pair in pairs)
        detail += f" Of {len(pairs)} replies, {same} were the same throughout."
    score = distance_score(
        topic, statistic, found, bounds[statistic], noise.value if noise else None, detail
    )
    if topic is not Topic.SAMPLED:  # samples differ anyway
        score.examples = _worst_examples(pairs, tallies)
    return score


def _mean(pairs: Sequence[Pair], tallies: Sequence[Tally], unit: int) -> Interval | None:
    """Over all positions. Those of one prompt are not independent, so prompts are resampled."""
    by_prompt: defaultdict[str, list[Tally]] = defaultdict(list)
    for pair, tally in zip(pairs, tallies, strict=True):
        by_prompt[pair.item.prompt].append(tally)
    groups = [(sum(t[0] for t in own), sum(t[1] for t in own)) for own in by_prompt.values()]
    groups = [group for group in groups if group[1]]
    return ratio_interval(groups).times(unit) if len(groups) >= FEWEST_PROMPTS else None


def _worst_examples(pairs: Sequence[Pair], tallies: Sequence[Tally]) -> list[Example]:
    parted = [
        (total / positions, pair)
        for pair, (total, positions) in zip(pairs, tallies, strict=True)
        if positions and tokens.miss(pair.reference, pair.reply)[0]
    ]
    examples = []
    for _, pair in sorted(parted, key=lambda ranked: -ranked[0])[:EXAMPLES]:
        texts = output(pair.reference), output(pair.reply)
        examples.append(pair.example(*texts, tokens.shared_length(*texts)))
    return examples


def _wording_scores(pairs: Sequence[Pair], bounds: Bounds) -> list[Score]:
    by_prompt: defaultdict[str, list[Pair]] = defaultdict(list)
    for pair in pairs:
        if output(pair.reference):
            by_prompt[pair.item.prompt].append(pair)
    texts = [
        ([output(pair.reference) for pair in own], [output(pair.reply) for pair in own])
        for own in by_prompt.values()
        if len(own) > 1
    ]
    if len(texts) < FEWEST_PROMPTS:
        detail = f"Fewer than {FEWEST_PROMPTS} prompts can be compared."
        return [Score(Topic.SAMPLED, Grade.UNTESTED, detail)]
    samples = SampleSets(texts)
    found, beyond_chance = samples.distance()
    detail = f"Over {sum(len(ours) for ours, _ in texts)} samples of {len(texts)} prompts."
    score = distance_score(Topic.SAMPLED, "wording", found.times(100), bounds, None, detail)
    if score.departs and not beyond_chance:
        score.grade = Grade.MATCHES if 100 * found.high < bounds.differs else Grade.UNTESTED
        score.detail = f"{detail} Chance could explain the distance."
    if score.departs:
        firsts = [own[0] for own in by_prompt.values()][:EXAMPLES]
        score.examples = [p.example(output(p.reference), output(p.reply)) for p in firsts]
    return [score, ratio_score(Topic.VARIETY, "sameness", *samples.sameness(), SAMENESS, detail)]
