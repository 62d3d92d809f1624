"""Scores the token counts in `usage`, which show the template and how long a model thinks."""

from collections.abc import Sequence
from statistics import median_low

from llmconform.harness.fidelity.replies import Pair
from llmconform.harness.fidelity.scores import (
    FEWEST_PROMPTS,
    PROMPT_MARKER_TOKENS,
    Grade,
    Score,
    Topic,
)
from llmconform.harness.stats import ratio_interval

THINKING_DRIFTS = 1.25  # times as long, or as short
THINKING_DIFFERS = 2.0  # times as long, or as short


def prompt_token_score(pairs: Sequence[Pair]) -> Score:
    """Compares prompt tokens. It drifts at worst, since a faithful server may miscount."""
    counts = {
        pair.item.prompt: pair.reply.prompt_tokens - pair.reference.prompt_tokens
        for pair in pairs
        if pair.reply.prompt_tokens and pair.reference.prompt_tokens
    }
    if not counts:
        return Score(Topic.PROMPT_TOKENS, Grade.UNTESTED, "One side does not count them.")
    gaps = list(counts.values())
    usual, low, high = median_low(gaps), min(gaps), max(gaps)
    if low == high:
        detail = f"{_gap(usual)} in each of {len(gaps)} prompts."
    else:
        unequal = sum(gap != 0 for gap in gaps)
        detail = f"{unequal} of {len(gaps)} counts are not the reference's."
    grade = Grade.DRIFTS if max(-low, high) > PROMPT_MARKER_TOKENS else Grade.MATCHES
    return Score(Topic.PROMPT_TOKENS, grade, detail, "gap", usual, low, high)


def _gap(tokens: int) -> str:
    if not tokens:
        return "As many as the reference"
    return f"{abs(tokens):,} {'more' if tokens > 0 else 'fewer'} than the reference"


def thinking_score(pairs: Sequence[Pair]) -> Score:
    """Compares the length of hidden thinking, which a lower effort shortens."""
    totals: dict[str, tuple[int, int]] = {}
    for item, reference, reply in pairs:
        if reply.reasoning_tokens is not None and reference.reasoning_tokens is not None:
            theirs, ours = totals.get(item.prompt, (0, 0))
            totals[item.prompt] = theirs + reply.reasoning_tokens, ours + reference.reasoning_tokens
    theirs, ours = (sum(total[place] for total in totals.values()) for place in (0, 1))
    if len(totals) < FEWEST_PROMPTS or not ours:
        return Score(Topic.THINKING, Grade.UNTESTED, "One side does not count its thinking.")
    found = ratio_interval(list(totals.values()))

    def beyond(factor: float, low: float, high: float) -> bool:
        return low >= factor or high <= 1 / factor

    grade = Grade.MATCHES
    if beyond(THINKING_DRIFTS, found.low, found.high):
        far = beyond(THINKING_DIFFERS, found.value, found.value)
        grade = Grade.DIFFERS if far else Grade.DRIFTS
    elif beyond(THINKING_DIFFERS, found.high, found.low):
        grade = Grade.UNTESTED
    detail = f"It thought for {theirs:,} tokens, and the reference for {ours:,}."
    return Score(Topic.THINKING, grade, detail, "length", *found)
