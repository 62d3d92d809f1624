"""Says what the scores show. A distance by itself names no cause, so most of them get none."""

from collections.abc import Iterator, Sequence

from llmconform.harness.fidelity.measures.counts import COUNTING_HABIT
from llmconform.harness.fidelity.scores import REPLY_TOPICS, Grade, Score, Topic, worst


def explain(scores: Sequence[Score]) -> list[str]:
    departing = {score.topic: score for score in reversed(scores) if score.departs}
    replies = [score for score in scores if score.topic in REPLY_TOPICS]
    counts = departing.get(Topic.PROMPT_TOKENS)
    return [
        *([_of_prompts(counts, replies)] if counts else _of_replies(replies)),
        *_of_sampler(departing.get(Topic.TEMPERATURE), departing.get(Topic.TAIL)),
        *_of_variety(departing.get(Topic.VARIETY)),
    ]


def _of_prompts(counts: Score, replies: Sequence[Score]) -> str:
    if not any(score.departs for score in replies):
        seen = "its replies match" if worst(replies) is Grade.MATCHES else "nothing else shows"
        return f"It counts prompt tokens differently, but {seen}, so it may only be the counting."
    gap, low, high = (int(figure or 0) for figure in (counts.value, counts.low, counts.high))
    if high - low > COUNTING_HABIT:
        return (
            "Its prompts count differently, and not by a fixed amount, which points at the "
            "tokenizer or the template, or at long prompts being cut."
        )
    return (
        f"Every prompt is about {abs(gap):,} tokens {'longer' if gap > 0 else 'shorter'}, and the "
        "replies change, which points at the chat template or a system prompt."
    )


def _of_replies(replies: Sequence[Score]) -> Iterator[str]:
    departing = [score for score in replies if score.departs]
    statistics = {score.statistic for score in departing}
    short = [score for score in replies if score.topic is Topic.SHORT]
    if not departing:
        return
    if "ending" in statistics:
        yield (
            "Its replies are not as long as the reference's, which points at a token limit or a "
            "stop token on one side, or at another model."
        )
    elif statistics == {"miss"} and any(s.statistic == "kl" for s in short):
        yield (
            "Its log probabilities match, yet it picks other tokens at temperature 0: something "
            "after the model, such as a penalty or a temperature of its own, changes the text."
        )
    elif {score.topic for score in departing} == {Topic.LONG} and worst(short) is Grade.MATCHES:
        yield (
            "Only long prompts are affected, which points at position encoding, the attention "
            "window or the cache."
        )
    elif statistics == {"wording"}:
        yield "Its samples are unlike the reference's. Text cannot show if model or sampler is why."
    else:
        yield (
            "The cause is not known. Other weights, quantisation, and a fault in the template or "
            "the engine can all look like this."
        )


def _of_variety(sameness: Score | None) -> Iterator[str]:
    if sameness:
        yield (
            f"Its samples vary {'less' if (sameness.value or 0) > 1 else 'more'} than the "
            "reference's, as they would with another temperature, top-k, top-p or model."
        )


def _of_sampler(temperature: Score | None, tail: Score | None) -> Iterator[str]:
    if temperature and (temperature.grade is Grade.DIFFERS or not tail):
        yield f"Asked for temperature 1, it samples as if at {temperature.value:.2f}."
    elif temperature and tail and (tail.value or 0) < 1:
        yield "It favours likely tokens: a lower temperature, or a hidden top-k, top-p or min-p."
    elif tail and (tail.value or 0) < 1:
        yield "It cuts off unlikely tokens, as a hidden top-k, top-p or min-p does."
    elif tail:
        yield "It draws unlikely tokens too often, as with a penalty or a higher temperature."
