"""Scores one provider's replies, against a reference's or alone. It sends nothing."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from llmconform.harness.fidelity.items import EndpointSupport, Item, Part
from llmconform.harness.fidelity.replies import ReplySet
from llmconform.harness.fidelity.sampler_scores import sampler_scores
from llmconform.harness.fidelity.scores import DEFAULT_BOUNDS, Bounds, Grade, Score, Topic
from llmconform.harness.fidelity.text_scores import greedy_scores, length_scores, sampled_scores
from llmconform.harness.fidelity.tool_scores import tool_scores
from llmconform.harness.fidelity.usage_scores import prompt_token_score, thinking_score
from llmconform.harness.reply.failures import ACCOUNT_CAUSES, THROTTLE_CAUSES, FailureCause
from llmconform.harness.results import enough_answered, is_tolerable

TOPICS = {
    Part.SHORT: Topic.SHORT,
    Part.LONG: Topic.LONG,
    Part.SAMPLED: Topic.SAMPLED,
    Part.TOOLS: Topic.TOOL_CHOICE,
}
# Whose fault it is that requests went unanswered.
CAUSE_SENTENCES: dict[str, str] = {
    FailureCause.SERVER: "The server failed, which says nothing of its model.",
    FailureCause.REFUSED: "The server refused the others.",
    FailureCause.UNREACHABLE: "The server could not be reached.",
    **dict.fromkeys(ACCOUNT_CAUSES, "The key or the credit of the account was refused."),
    **dict.fromkeys(THROTTLE_CAUSES, "The others met a rate limit or overload."),
    FailureCause.CONTEXT_WINDOW: "The others did not fit its context window.",
    FailureCause.CONTENT_FILTER: "A content filter stopped the others.",
    FailureCause.MODEL: "The model wrote something that the server could not use.",
}


def compare_replies(
    items: Sequence[Item],
    reference: ReplySet,
    candidate: ReplySet,
    bounds: Mapping[str, Bounds] = DEFAULT_BOUNDS,
) -> list[Score]:
    """Returns the scores of a candidate's replies against the reference's, by topic."""
    # Honest servers show tools to a model in different words, so those prompts are left out.
    plain = [item for item in items if item.part is not Part.TOOLS]
    pairs = reference.paired_with(candidate, plain)
    scores = [prompt_token_score(pairs)] if pairs else []
    for part, own in _by_part(items):
        blockers = _blockers(part, own, reference, candidate)
        scores += blockers or _part_scores(part, own, reference, candidate, bounds)
        if part is Part.SAMPLED:
            sampler = _sampler_scores(own, candidate)
            scores += _allow_reference_sampling(sampler, _sampler_scores(own, reference))
    _escalate_prompt_tokens(scores)
    return sorted(scores, key=lambda score: list(Topic).index(score.topic))


def assess_recording(
    items: Sequence[Item], recording: ReplySet, bounds: Mapping[str, Bounds] = DEFAULT_BOUNDS
) -> list[Score]:
    """Returns the scores of a recording's second pass against its first, and of its sampler."""
    first, second = replace(recording, second_pass={}), recording.repeated
    scores = []
    for part, own in _by_part(items):
        if part is Part.SAMPLED:
            scores += _recording_gaps(part, own, recording) or _sampler_scores(own, recording)
        elif reason := _unsupported_reason(part, recording.support):
            scores.append(Score(TOPICS[part], Grade.UNTESTED, f"It {reason}."))
        elif gaps := _recording_gaps(part, own, recording) or _recording_gaps(part, own, second):
            scores += gaps
        else:
            scores += map(_as_noise, _part_scores(part, own, first, second, bounds))
    return sorted(scores, key=lambda score: list(Topic).index(score.topic))


def _as_noise(score: Score) -> Score:
    """Returns a score that drifts at worst. Noise is no fault, though it blunts comparisons."""
    unsteady = score.departs or score.grade is Grade.UNKNOWN
    detail = score.detail.replace("in the reference", "in the first pass")
    return replace(score, grade=Grade.DRIFTS if unsteady else score.grade, detail=detail)


def _by_part(items: Sequence[Item]) -> Iterator[tuple[Part, list[Item]]]:
    for part in Part:
        if own := [item for item in items if item.part is part]:
            yield part, own


def _blockers(
    part: Part, items: Sequence[Item], reference: ReplySet, candidate: ReplySet
) -> list[Score]:
    """Returns a score that says why a part cannot be compared, or nothing if it can."""
    for who, replies in (("The reference", reference), ("It", candidate)):
        if reason := _unsupported_reason(part, replies.support):
            return [Score(TOPICS[part], Grade.UNTESTED, f"{who} {reason}.")]
    answered = reference.answered(items)
    if not answered:
        return [Score(TOPICS[part], Grade.UNTESTED, "The reference holds no answers to these.")]
    thinking = {reference.support.thinking, candidate.support.thinking}
    if part is Part.SAMPLED and thinking == {"shown", "hidden"}:
        detail = "One side shows its thinking and the other hides it, so they wrote unlike things."
        return [Score(Topic.SAMPLED, Grade.UNTESTED, detail)]
    if not enough_answered(len(candidate.answers(answered)), len(answered)):
        return [_failure_score(part, answered, candidate)]
    return []


def _unsupported_reason(part: Part, support: EndpointSupport) -> str | None:
    if support.can_answer(part):
        return None
    if part is Part.TOOLS:
        return "is declared to lack tools"
    what = "hides its thinking" if support.thinking == "hidden" else "takes no temperature"
    return f"{what}, so only its samples can be compared"


def _recording_gaps(part: Part, items: Sequence[Item], recording: ReplySet) -> list[Score]:
    """Returns a score if a recording lacks more answers than a pass may overlook."""
    lost = len(items) - len(recording.answers(items))
    return [] if is_tolerable(lost, len(items)) else [_failure_score(part, items, recording)]


def _failure_score(part: Part, items: Sequence[Item], replies: ReplySet) -> Score:
    answered = len(replies.answers(items))
    detail = f"{f'Only {answered}' if answered else 'None'} of {len(items)} requests were answered."
    detail += f" {CAUSE_SENTENCES.get(replies.usual_cause(items) or '', '')}"
    return Score(TOPICS[part], Grade.UNKNOWN, detail.strip(), problem=replies.usual_problem(items))


def _part_scores(
    part: Part,
    items: Sequence[Item],
    reference: ReplySet,
    candidate: ReplySet,
    bounds: Mapping[str, Bounds],
) -> list[Score]:
    pairs = reference.paired_with(candidate, items)
    repeats = reference.paired_with(reference.repeated, items)
    if part is Part.TOOLS:
        scores = tool_scores(pairs, repeats, bounds)
    elif part is not Part.SAMPLED:
        scores = greedy_scores(TOPICS[part], pairs, repeats, bounds)
    else:
        scores = sampled_scores(pairs, bounds)
        if reference.support.thinking == "hidden":
            scores.append(thinking_score(pairs))
    # A provider that hides its thinking is given a higher token limit.
    if part is not Part.TOOLS and reference.support.thinking == candidate.support.thinking:
        scores += length_scores(TOPICS[part], pairs)
    answered = reference.answered(items)
    lost = len(answered) - len(pairs)
    if not is_tolerable(lost, len(answered)):  # the rest can show a difference, but no match
        scores.append(_failure_score(part, answered, candidate))
    elif lost:
        scores[0].detail += f" Left out for want of an answer: {lost}."
        scores[0].problem = candidate.usual_problem(items)
    return scores


def _sampler_scores(items: Sequence[Item], replies: ReplySet) -> list[Score]:
    if not replies.support.takes_temperature:
        return [Score(Topic.TEMPERATURE, Grade.UNTESTED, "It takes no temperature.")]
    answers = replies.answers(items)
    if not any(token.top for reply in answers for token in reply.tokens):
        return [Score(Topic.TEMPERATURE, Grade.UNTESTED, "It gave no log probabilities.")]
    return sampler_scores(answers)


def _allow_reference_sampling(scores: list[Score], references: list[Score]) -> list[Score]:
    """Passes a sampler that departs as the reference's does, as with a vendor's fixed top-k."""
    for score, other in zip(scores, references, strict=False):
        if score.departs and other.departs and _overlap(score, other):
            score.grade = Grade.MATCHES
            score.detail += " That is not as asked, but the reference does the same."
    return scores


def _overlap(first: Score, second: Score) -> bool:
    return max(first.low or 0, second.low or 0) <= min(first.high or 0, second.high or 0)


def _escalate_prompt_tokens(scores: list[Score]) -> None:
    """Grades unequal prompt tokens as differing, if the greedy replies depart too.

    Unequal counts alone may be a way of counting. With other replies, the prompt was changed.
    """
    greedy = [score for score in scores if score.topic in (Topic.SHORT, Topic.LONG)]
    # The first kind only, since the few long prompts may drift by chance.
    departs = any(score.departs for score in greedy if score.topic is greedy[0].topic)
    for score in scores:
        if score.topic is Topic.PROMPT_TOKENS and score.departs and departs:
            score.grade = Grade.DIFFERS
