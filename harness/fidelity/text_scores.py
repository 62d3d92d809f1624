"""Scores the text of paired replies, by the best statistic that both providers allow.

The distances `kl`, `margin` and `miss` read two replies up to and including the token where they
diverge. Until then both models have read the same text, so their choices can be compared. Each
gives a sum and the number of positions in it, which a score adds up over all its prompts. Samples
without logprobs diverge at once, so they are compared by their wording instead.
"""

import math
import re
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from itertools import takewhile

import numpy as np

from llmconform.harness.fidelity.scores import (
    FEWEST_PROMPTS,
    MOST_EXAMPLES,
    TOO_FEW_PROMPTS,
    Bounds,
    Example,
    Grade,
    Score,
    Topic,
    distance_score,
    ratio_score,
    worst_grade,
)
from llmconform.harness.fidelity.store import THINK_TAG, ItemReply, Pair, ScoredToken
from llmconform.harness.sending.tokens import BYTES_PER_TOKEN
from llmconform.harness.stats import Interval, ratio_interval, share_interval, sign_test

DistanceSum = tuple[float, int]  # the sum, and the number of positions in it
Distance = Callable[[ItemReply, ItemReply], DistanceSum]

LEAST_MASS = 1e-4  # logprobs are rounded, so less than this cannot be told from nothing
MASKED_LOGPROB = -30.0  # a runner-up below this has been ruled out by the sampler, not by the model
# Servers spell special tokens, and parts of a character, each in its own way.
ODD_TOKEN = re.compile(r"\A(<.+>|\[[A-Z_/]+\])?\Z|[\udc80-\udcff\ufffd]")
UNITS = {"kl": 1000, "margin": 1000, "miss": 100}  # thousandths of a nat, and percent
SAMENESS_RANGE = (1 / 1.7, 1.7)  # outside these it differs
LENGTH_BOUNDS = Bounds(drifts=15, differs=30)  # percent of the replies
MUCH_SHORTER = 0.75  # of the other reply's characters
LENGTH_ALPHA = 0.005  # the chance of finding one honest provider shorter than another
WORDING_ALPHA = 0.001  # the chance that an honest provider departs, in each permutation test
PERMUTATIONS = 4000
PREFIX_CHARACTERS = 64  # about what a sampled reply has when it is cut off
NGRAM_CHARACTERS = 4  # not words, so that a script without spaces does as well as any
SMOOTHING = 0.01  # a similarity; it keeps a ratio of two that are nearly 0 from being noise


def greedy_scores(
    topic: Topic, pairs: Sequence[Pair], repeats: Sequence[Pair], bounds: Mapping[str, Bounds]
) -> list[Score]:
    """Returns the scores of replies at temperature 0. `repeats` pairs the reference's passes."""
    score = partial(_token_score, topic, pairs, repeats, bounds)
    by_text = score("miss", miss)
    ours, theirs = _give_logprobs(pairs)
    if ours and theirs:
        best = score("kl", kl)
    elif ours or theirs:
        best = score("margin", margin if ours else lambda a, b: margin(b, a))
    else:
        return [by_text]
    if best.value is None:
        return [by_text]
    # Logprobs taken before the sampler do not show a penalty, or a temperature 0 that is ignored.
    says_more = by_text.departs and worst_grade([best, by_text]) is not best.grade
    return [best, by_text] if says_more else [best]


def sampled_scores(pairs: Sequence[Pair], bounds: Mapping[str, Bounds]) -> list[Score]:
    """Returns the KL score of sampled replies or, without logprobs, those of their wording."""
    if all(_give_logprobs(pairs)):
        best = _token_score(Topic.SAMPLED, pairs, [], bounds, "kl", kl)
        if best.value is not None:
            return [best]
    return _wording_scores(pairs, bounds["wording"])


def length_scores(topic: Topic, pairs: Sequence[Pair]) -> list[Score]:
    """Returns a score only if one provider's replies end sooner than the other's.

    The distances read two replies only as far as the shorter goes, so they cannot show this. Honest
    replies are shorter as often as longer.
    """
    shorter, longer = [], []
    for pair in pairs:
        ours, theirs = len(pair.reference.output), len(pair.reply.output)
        if theirs < MUCH_SHORTER * ours:
            shorter.append(pair)
        elif ours < MUCH_SHORTER * theirs:
            longer.append(pair)
    fewer, more = sorted([shorter, longer], key=len)
    if not more or sign_test(len(more), len(fewer)) > LENGTH_ALPHA:
        return []
    found = share_interval(len(more) - len(fewer), len(pairs)).times(100)
    detail = (
        f"Of {len(pairs)} replies, {len(shorter)} were much shorter than the reference's, and "
        f"{len(longer)} much longer."
    )
    score = distance_score(topic, "ending", found, LENGTH_BOUNDS, None, detail)
    score.examples = [_example(pair) for pair in more[:MOST_EXAMPLES]]
    return [score] if score.departs else []


def _give_logprobs(pairs: Sequence[Pair]) -> tuple[bool, bool]:
    """Returns whether the reference gives usable logprobs, and whether the candidate does."""
    return _has_logprobs([p.reference for p in pairs]), _has_logprobs([p.reply for p in pairs])


def _has_logprobs(replies: Sequence[ItemReply]) -> bool:
    """Returns whether most replies come with the model's own distribution for their text."""
    usable = [reply for reply in replies if _tokens_match_text(reply)]
    tokens = [token for reply in usable for token in reply.tokens]
    open_choices = sum(len(token.top) > 1 and token.top[1][1] > MASKED_LOGPROB for token in tokens)
    return 2 * len(usable) > len(replies) and 4 * open_choices > len(tokens)


def _token_score(
    topic: Topic,
    pairs: Sequence[Pair],
    repeats: Sequence[Pair],
    bounds: Mapping[str, Bounds],
    statistic: str,
    distance: Distance,
) -> Score:
    sums = [distance(pair.reference, pair.reply) for pair in pairs]
    found = _mean_distance(pairs, sums, UNITS[statistic])
    if not found:
        return Score(topic, Grade.UNTESTED, TOO_FEW_PROMPTS)
    repeat_sums = [distance(pair.reference, pair.reply) for pair in repeats]
    repeated = _mean_distance(repeats, repeat_sums, UNITS[statistic])
    noise = repeated.value if repeated else None
    detail = f"Over {sum(positions for _, positions in sums):,} tokens."
    if topic is not Topic.SAMPLED:
        same = sum(not miss(pair.reference, pair.reply)[0] for pair in pairs)
        detail += f" Of {len(pairs)} replies, {same} were the same throughout."
    score = distance_score(topic, statistic, found, bounds[statistic], noise, detail)
    if topic is not Topic.SAMPLED:  # samples differ anyway
        score.examples = _worst_examples(pairs, sums)
    return score


def _mean_distance(
    pairs: Sequence[Pair], sums: Sequence[DistanceSum], unit: int
) -> Interval | None:
    """Returns the mean over all positions. It resamples prompts, as their positions correlate."""
    by_prompt: defaultdict[str, list[DistanceSum]] = defaultdict(list)
    for pair, one in zip(pairs, sums, strict=True):
        by_prompt[pair.item.prompt].append(one)
    groups = [(sum(t[0] for t in own), sum(t[1] for t in own)) for own in by_prompt.values()]
    groups = [group for group in groups if group[1]]
    return ratio_interval(groups).times(unit) if len(groups) >= FEWEST_PROMPTS else None


def _worst_examples(pairs: Sequence[Pair], sums: Sequence[DistanceSum]) -> list[Example]:
    diverged = [
        (total / positions, pair)
        for pair, (total, positions) in zip(pairs, sums, strict=True)
        if positions and miss(pair.reference, pair.reply)[0]
    ]
    diverged.sort(key=lambda ranked: -ranked[0])
    return [_example(pair) for _, pair in diverged[:MOST_EXAMPLES]]


def _example(pair: Pair) -> Example:
    texts = pair.reference.output, pair.reply.output
    return pair.example(*texts, _shared_length(*texts))


def _tokens_match_text(reply: ItemReply) -> bool:
    spelled = _bytes("".join(token.text for token in reply.tokens)).decode(errors="ignore")
    prefix = reply.output.partition("\ufffd")[0][:20]
    return bool(reply.tokens) and THINK_TAG.sub("\n", spelled).strip().startswith(prefix)


def kl(reference: ItemReply, reply: ItemReply) -> DistanceSum:
    """Returns KL(reference, reply) in nats, over the shared tokens and a bucket for the rest."""
    total, positions = 0.0, 0
    if _tokens_match_text(reference) and _tokens_match_text(reply):
        for ours, theirs in zip(reference.tokens, reply.tokens, strict=False):
            total += _kl_at(ours, theirs)
            positions += 1
            # The emitted token decides: the best two of a bfloat16 model often tie.
            if ours.text != theirs.text:
                break
    return total, positions


def _kl_at(ours: ScoredToken, theirs: ScoredToken) -> float:
    p, q = _probabilities(ours), _probabilities(theirs)
    pairs = [(p[token], q[token]) for token in p if token in q]
    # Two lists with nothing in common must not come out as equal. What the other list leaves
    # unlisted is no likelier than the last that it lists.
    ceiling = math.exp(theirs.top[-1][1]) if theirs.top else 1.0
    lost = [mass for token, mass in p.items() if token not in q and mass > 2 * ceiling]
    left = max(1 - sum(q.values()), LEAST_MASS)
    pairs += [(mass, min(ceiling, left / (len(lost) + 1))) for mass in lost]
    pairs.append((1 - sum(a for a, _ in pairs), 1 - sum(b for _, b in pairs)))
    return max(0.0, sum(a * math.log(a / max(b, LEAST_MASS)) for a, b in pairs if a > LEAST_MASS))


def _probabilities(token: ScoredToken) -> dict[str, float]:
    return {text: math.exp(value) for text, value in token.top[::-1] if not ODD_TOKEN.search(text)}


def margin(scored: ItemReply, other: ItemReply) -> DistanceSum:
    """Returns how much likelier, in nats, `scored` found its own token than that of `other`."""
    if not _tokens_match_text(scored) or scored.reasoning or other.reasoning:
        return 0.0, 0
    rest, earlier = _bytes(other.text.lstrip()), math.inf
    started, positions = False, 0
    for token in scored.tokens:
        own = _bytes(token.text if started else token.text.lstrip())
        if other.cut and (len(rest) < len(own) or rest.startswith("\ufffd".encode())):
            break
        # Text does not show where its tokens end, so the likeliest reading of it is taken.
        instead = [
            (_bytes(text if started else text.lstrip()), max(0.0, token.logprob - value))
            for text, value in token.top
            if text != token.text
        ]
        fitting = [(text, gap) for text, gap in instead if text and rest.startswith(text)]
        positions += 1
        if not rest.startswith(own):
            if not scored.cut and token is scored.tokens[-1] and not rest.strip():
                break  # the token that ends the turn
            # An unlisted token is no likelier than the last listed, and an ending than the next.
            gaps = [gap for _, gap in instead] or [0.0]
            unlisted = max(gaps) if rest.strip() else min(gaps)
            return min(earlier, unlisted, *(gap for _, gap in fitting)), positions
        earlier = min((gap for text, gap in fitting if len(text) > len(own)), default=math.inf)
        rest, started = rest[len(own) :], started or bool(own)
    return 0.0, positions


def miss(reference: ItemReply, reply: ItemReply) -> DistanceSum:
    """Returns 1 if the texts diverge, with the tokens up to there, estimated from the usage."""
    ours, theirs = reference.output, reply.output
    shared = _shared_length(ours, theirs)
    size = len(_bytes(ours))
    per_byte = (reference.completion_tokens or 0) / size if size else 0
    positions = round(len(_bytes(ours[:shared])) * (per_byte or 1 / BYTES_PER_TOKEN))
    ran_out = any(
        one.cut and shared >= len(text.rstrip("\ufffd")) > 0
        for one, text in ((reference, ours), (reply, theirs))
    )
    return (0.0, positions) if ours == theirs or ran_out else (1.0, positions + 1)


def _shared_length(first: str, second: str) -> int:
    return sum(takewhile(bool, map(str.__eq__, first, second)))


def _bytes(text: str) -> bytes:
    try:
        return text.encode(errors="surrogateescape")
    except UnicodeEncodeError:  # half of a surrogate pair, which JSON allows
        return text.encode(errors="replace")


def _wording_scores(pairs: Sequence[Pair], bounds: Bounds) -> list[Score]:
    by_prompt: defaultdict[str, list[Pair]] = defaultdict(list)
    for pair in pairs:
        if pair.reference.output:
            by_prompt[pair.item.prompt].append(pair)
    texts = [
        ([pair.reference.output for pair in own], [pair.reply.output for pair in own])
        for own in by_prompt.values()
        if len(own) > 1
    ]
    if len(texts) < FEWEST_PROMPTS:
        return [Score(Topic.SAMPLED, Grade.UNTESTED, TOO_FEW_PROMPTS)]
    samples = _SampleSets(texts)
    found, beyond_chance = samples.distance()
    detail = f"Over {sum(len(ours) for ours, _ in texts)} samples of {len(texts)} prompts."
    score = distance_score(Topic.SAMPLED, "wording", found.times(100), bounds, None, detail)
    if score.departs and not beyond_chance:
        score.grade = Grade.MATCHES if 100 * found.high < bounds.differs else Grade.UNTESTED
        score.detail = f"{detail} Chance could explain the distance."
    if score.departs:
        firsts = [own[0] for own in by_prompt.values()][:MOST_EXAMPLES]
        score.examples = [p.example(p.reference.output, p.reply.output) for p in firsts]
    variety = ratio_score(Topic.VARIETY, "sameness", *samples.sameness(), SAMENESS_RANGE, detail)
    return [score, variety]


class _SampleSets:
    """Permutation tests of whether two sets of sampled texts could come from one model.

    Each prompt has at least two texts from the reference and two from the candidate. Both tests
    measure how alike two replies to one prompt are, and find what chance would give by shuffling
    each prompt's replies between the providers.
    """

    def __init__(self, prompts: Sequence[tuple[list[str], list[str]]]) -> None:
        rng = np.random.default_rng(0)
        means = []
        for ours, theirs in prompts:
            real = np.arange(len(ours) + len(theirs)) < len(ours)
            splits = np.vstack([real, rng.permuted(np.tile(real, (PERMUTATIONS, 1)), axis=1)])
            means.append(_mean_similarities(_similarities([*ours, *theirs]), splits))
        # A row for each prompt. The first column is the real one, and the rest are shuffled.
        self._ours, self._theirs, self._between = np.array(means).swapaxes(0, 1)

    def distance(self) -> tuple[Interval, bool]:
        """Returns a maximum mean discrepancy, and whether it is beyond chance.

        It is the share of the similarity within each provider that is lost between the two.
        """
        within = (self._ours + self._theirs) / 2
        lost = within - self._between
        # Otherwise one prompt with few answers would outweigh all the rest.
        weights = 1 / (lost[:, 1:].std(axis=1) + SMOOTHING)
        groups = zip(lost[:, 0] * weights, within[:, 0] * weights, strict=True)
        found = ratio_interval([(float(part), float(whole)) for part, whole in groups])
        return Interval(*(max(0.0, figure) for figure in found)), _is_significant(weights @ lost)

    def sameness(self) -> tuple[Interval, bool]:
        """Returns how many times as alike the candidate's samples are, and if beyond chance."""
        logs = np.log((self._theirs + SMOOTHING) / (self._ours + SMOOTHING))
        found = ratio_interval([(float(log), 1) for log in logs[:, 0]])
        return Interval(*map(math.exp, found)), _is_significant(np.abs(logs.sum(axis=0)))


def _is_significant(figures: np.ndarray) -> bool:
    return bool((figures >= figures[0] - 1e-9).mean() <= WORDING_ALPHA)


def _similarities(texts: Sequence[str]) -> np.ndarray:
    """Returns the cosine of each two texts' sets of n-grams, with zeros on the diagonal."""
    ngrams = [_ngrams(text) for text in texts]
    table = np.array([[len(a & b) / (len(a) * len(b)) ** 0.5 for a in ngrams] for b in ngrams])
    np.fill_diagonal(table, 0)
    return table


def _ngrams(text: str) -> set[str]:
    prefix = " ".join(text.split())[:PREFIX_CHARACTERS].ljust(NGRAM_CHARACTERS)
    starts = range(len(prefix) - NGRAM_CHARACTERS + 1)
    return {prefix[start : start + NGRAM_CHARACTERS] for start in starts}


def _mean_similarities(similarity: np.ndarray, splits: np.ndarray) -> list[np.ndarray]:
    """Returns the mean similarity within each group and between them, for each split."""
    first, second = splits.astype(float), (~splits).astype(float)
    m, n = first[0].sum(), second[0].sum()
    to_first, to_second = first @ similarity, second @ similarity
    return [
        (to_first * first).sum(axis=1) / (m * (m - 1)),
        (to_second * second).sum(axis=1) / (n * (n - 1)),
        (to_first * second).sum(axis=1) / (m * n),
    ]
