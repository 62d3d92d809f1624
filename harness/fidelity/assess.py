"""Scores one provider's replies, against a reference's or alone. It sends nothing."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from llmconform.harness.fidelity.abilities import Abilities
from llmconform.harness.fidelity.items import Item, Part
from llmconform.harness.fidelity.measures.calls import call_scores
from llmconform.harness.fidelity.measures.counts import prompt_token_score, thinking_score
from llmconform.harness.fidelity.measures.lengths import length_scores
from llmconform.harness.fidelity.measures.sampler import sampler_scores
from llmconform.harness.fidelity.measures.text import greedy_scores, sampled_scores
from llmconform.harness.fidelity.scores import (
    DEFAULT_BOUNDS,
    Bounds,
    Grade,
    Score,
    Topic,
)
from llmconform.harness.fidelity.sides import Side
from llmconform.harness.reply.failures import ACCOUNT_CAUSES, THROTTLE_CAUSES, FailureCause
from llmconform.harness.results import enough_answered, is_tolerable

TOPICS = {
    Part.SHORT: Topic.SHORT,
    Part.LONG: Topic.LONG,
    Part.SAMPLED: Topic.SAMPLED,
    Part.TOOLS: Topic.TOOL_CHOICE,
}
# Whose fault it is that requests went unanswered.
BLAME: dict[str, str] = {
    FailureCause.SERVER: "The server failed, which says nothing of its model.",
    FailureCause.REFUSED: "The server refused the others.",
    FailureCause.UNREACHABLE: "The server could not be reached.",
    **dict.fromkeys(ACCOUNT_CAUSES, "The key or the credit of the account was refused."),
    **dict.fromkeys(THROTTLE_CAUSES, "The others met a rate limit or overload."),
    FailureCause.CONTEXT_WINDOW: "The others did not fit its context window.",
    FailureCause.CONTENT_FILTER: "A content filter stopped the others.",
    FailureCause.MODEL: "The model wrote something that the server could not use.",
}


def compare_sides(
    items: Sequence[Item],
    reference: Side,
    side: Side,
    bounds: Mapping[str, Bounds] = DEFAULT_BOUNDS,
) -> list[Score]:
    # Honest servers show tools to a model in different words, so those prompts are left out.
    plain = [item for item in items if item.part is not Part.TOOLS]
    pairs = reference.paired_with(side, plain)
    scores = [prompt_token_score(pairs)] if pairs else []
    for part, own in _by_part(items):
        scores += _obstacles(part, own, reference, side) or _compared(
            part, own, reference, side, bounds
        )
        if part is Part.SAMPLED:
            scores += _beside(_sampler(own, side), _sampler(own, reference))
    _weigh_together(scores)
    return sorted(scores, key=lambda score: list(Topic).index(score.topic))


def assess_recording(
    items: Sequence[Item], side: Side, bounds: Mapping[str, Bounds] = DEFAULT_BOUNDS
) -> list[Score]:
    """How far its second pass is from its first, and what its sampler does."""
    again, scores = Side(side.abilities, side.repeats, {}), []
    first = replace(side, repeats={})
    for part, own in _by_part(items):
        if part is Part.SAMPLED:
            scores += _gaps(part, own, side) or _sampler(own, side)
        elif reason := _inability(part, side.abilities):
            scores.append(Score(TOPICS[part], Grade.UNTESTED, f"It {reason}."))
        elif gaps := _gaps(part, own, side) or _gaps(part, own, again):
            scores += gaps
        else:
            scores += map(_as_noise, _compared(part, own, first, again, bounds))
    return sorted(scores, key=lambda score: list(Topic).index(score.topic))


def _as_noise(score: Score) -> Score:
    """Noise is no fault, though it blunts every comparison with this recording."""
    unsteady = score.departs or score.grade is Grade.UNKNOWN
    detail = score.detail.replace("in the reference", "in the first pass")
    return replace(score, grade=Grade.DRIFTS if unsteady else score.grade, detail=detail)


def _by_part(items: Sequence[Item]) -> Iterator[tuple[Part, list[Item]]]:
    for part in Part:
        if own := [item for item in items if item.part is part]:
            yield part, own


def _obstacles(part: Part, items: Sequence[Item], reference: Side, side: Side) -> list[Score]:
    for who, one in (("The reference", reference), ("It", side)):
        if reason := _inability(part, one.abilities):
            return [Score(TOPICS[part], Grade.UNTESTED, f"{who} {reason}.")]
    answered = {reply.item for reply in reference.answers(items)}
    if not answered:
        return [Score(TOPICS[part], Grade.UNTESTED, "The reference holds no answers to these.")]
    thinking = {reference.abilities.thinking, side.abilities.thinking}
    if part is Part.SAMPLED and thinking == {"shown", "hidden"}:
        detail = "One side shows its thinking and the other hides it, so they wrote unlike things."
        return [Score(Topic.SAMPLED, Grade.UNTESTED, detail)]
    return _unanswered(part, [item for item in items if item.id in answered], side)


def _inability(part: Part, abilities: Abilities) -> str | None:
    if abilities.can_answer(part):
        return None
    if part is Part.TOOLS:
        return "is declared to lack tools"
    what = "hides its thinking" if abilities.thinking == "hidden" else "takes no temperature"
    return f"{what}, so only its samples can be compared"


def _unanswered(part: Part, items: Sequence[Item], side: Side) -> list[Score]:
    """Returns a score only if too few were answered for any comparison."""
    if enough_answered(len(side.answers(items)), len(items)):
        return []
    return [_failure_score(part, items, side)]


def _gaps(part: Part, items: Sequence[Item], side: Side) -> list[Score]:
    """Returns a score if a recording lacks more answers than a pass may overlook."""
    lost = len(items) - len(side.answers(items))
    return [] if is_tolerable(lost, len(items)) else [_failure_score(part, items, side)]


def _failure_score(part: Part, items: Sequence[Item], side: Side) -> Score:
    answered = len(side.answers(items))
    detail = f"{f'Only {answered}' if answered else 'None'} of {len(items)} requests were answered."
    detail += f" {BLAME.get(side.usual_cause(items) or '', '')}"
    return Score(TOPICS[part], Grade.UNKNOWN, detail.strip(), problem=side.usual_problem(items))


def _compared(
    part: Part, items: Sequence[Item], reference: Side, side: Side, bounds: Mapping[str, Bounds]
) -> list[Score]:
    pairs, own = reference.paired_with(side, items), reference.paired_with_itself(items)
    if part is Part.TOOLS:
        scores = call_scores(pairs, own, bounds)
    elif part is not Part.SAMPLED:
        scores = greedy_scores(TOPICS[part], pairs, own, bounds)
    else:
        scores = sampled_scores(pairs, bounds)
        if reference.abilities.thinking == "hidden":
            scores.append(thinking_score(pairs))
    # A side that hides its thinking is given a higher token limit.
    if part is not Part.TOOLS and reference.abilities.thinking == side.abilities.thinking:
        scores += length_scores(TOPICS[part], pairs)
    answered = {reply.item for reply in reference.answers(items)}
    lost = len(answered) - len(pairs)
    if not is_tolerable(lost, len(answered)):  # the rest can show a difference, but no match
        scores.append(_failure_score(part, [item for item in items if item.id in answered], side))
    elif lost:
        scores[0].detail += f" Left out for want of an answer: {lost}."
        scores[0].problem = side.usual_problem(items)
    return scores


def _sampler(items: Sequence[Item], side: Side) -> list[Score]:
    if not side.abilities.takes_temperature:
        return [Score(Topic.TEMPERATURE, Grade.UNTESTED, "It takes no temperature.")]
    replies = side.answers(items)
    if not any(token.top for reply in replies for token in reply.tokens):
        return [Score(Topic.TEMPERATURE, Grade.UNTESTED, "It gave no log probabilities.")]
    return sampler_scores(replies)


def _beside(scores: list[Score], references: list[Score]) -> list[Score]:
    """A vendor may fix a top-k for its model. Doing as the reference does is no infidelity."""
    for score, other in zip(scores, references, strict=False):
        if score.departs and other.departs and _overlap(score, other):
            score.grade = Grade.MATCHES
            score.detail += " That is not as asked, but the reference does the same."
    return scores


def _overlap(first: Score, second: Score) -> bool:
    return max(first.low or 0, second.low or 0) <= min(first.high or 0, second.high or 0)


def _weigh_together(scores: list[Score]) -> None:
    """Other counts alone may be a way of counting. With other replies, the prompt was changed."""
    greedy = [score for score in scores if score.topic in (Topic.SHORT, Topic.LONG)]
    # The first kind only, since the few long prompts may drift by chance.
    departs = any(score.departs for score in greedy if score.topic is greedy[0].topic)
    for score in scores:
        if score.topic is Topic.PROMPT_TOKENS and score.departs and departs:
            score.grade = Grade.DIFFERS
