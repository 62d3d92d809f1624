"""The scores of a comparison: how a figure becomes a grade, and what the grades point at."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from enum import StrEnum
from typing import NamedTuple, Self

from llmconform.harness.stats import Interval
from llmconform.harness.store.run import from_row
from llmconform.providers.core.jsonvalues import Json

Range = tuple[float, float]  # the lowest and the highest

FEWEST_PROMPTS = 8  # an interval from fewer means little
NOISE_FACTOR = 3  # times the reference's noise, below which nothing drifts
PROMPT_MARKER_TOKENS = 3  # tokens by which servers disagree about the markers around one prompt
MOST_EXAMPLES = 3  # pairs of replies kept with a score
TOO_FEW_PROMPTS = f"Fewer than {FEWEST_PROMPTS} prompts can be compared."
TOO_WIDE = " The interval is too wide to tell."


class Grade(StrEnum):
    """The result of one test, or of a whole comparison. Members are declared worst first."""

    DIFFERS = "differs"
    UNKNOWN = "can't tell"
    DRIFTS = "drifts"
    MATCHES = "matches"
    UNTESTED = "not tested"  # it does not apply, or had too little to go on


class Topic(StrEnum):
    """The subject of a score. Members are declared in the order reported."""

    PROMPT_TOKENS = "prompt-tokens"
    LOGPROBS = "logprobs"
    SHORT = "short"
    LONG = "long"
    SAMPLED = "sampled"
    VARIETY = "variety"
    THINKING = "thinking"
    TEMPERATURE = "temperature"
    TAIL = "tail"
    TOOL_CHOICE = "tool-choice"
    TOOL_ARGUMENTS = "tool-arguments"


REPLY_TOPICS = (Topic.SHORT, Topic.LONG, Topic.SAMPLED)
SAMPLER_TOPICS = (Topic.TEMPERATURE, Topic.TAIL)


class Bounds(NamedTuple):
    """The distances from which a provider drifts and differs."""

    drifts: float
    differs: float

    def above(self, noise: float | None) -> "Bounds":
        """Returns these bounds, raised clear of the reference's distance from itself."""
        drifts = max(self.drifts, NOISE_FACTOR * (noise or 0))
        return Bounds(drifts, max(self.differs, 2 * drifts) if noise else self.differs)


# KL and margin are in thousandths of a nat for each token, and the others in percent.
DEFAULT_BOUNDS = {
    "kl": Bounds(3, 20),
    "margin": Bounds(6, 25),
    "miss": Bounds(5.5, 15),
    "wording": Bounds(3, 10),
    "choice": Bounds(15, 35),
    "invalid": Bounds(5, 20),
}


class Example(NamedTuple):
    """Two replies to one prompt."""

    item: str
    prompt: str
    reference: str
    reply: str
    shared: int = 0  # characters at the start of both


@dataclass
class Score:
    """The result of one test: a row of the `scores` table."""

    topic: Topic
    grade: Grade
    detail: str = ""  # sentences of ours, with no words of a provider's or a user's
    statistic: str | None = None
    value: float | None = None
    low: float | None = None  # of the 95% interval
    high: float | None = None
    bounds: Bounds | None = None  # as applied, after any raising for noise
    noise: float | None = None  # the same statistic between the reference's two passes
    problem: str | None = None  # what came instead of an answer, most often
    examples: list[Example] = field(default_factory=list)  # worst first

    @classmethod
    def load(cls, row: Json) -> Self:
        score = from_row(cls, row)
        score.topic, score.grade = Topic(score.topic), Grade(score.grade)
        score.bounds = Bounds(*score.bounds) if score.bounds else None
        score.examples = [Example(*example) for example in score.examples]
        return score

    @property
    def departs(self) -> bool:
        return self.grade in (Grade.DRIFTS, Grade.DIFFERS)


def distance_score(
    topic: Topic, statistic: str, found: Interval, bounds: Bounds, noise: float | None, detail: str
) -> Score:
    """Judges a distance by its size, since two honest engines differ too."""
    raised = bounds.above(noise)
    grade = _distance_grade(found, raised)
    if grade is Grade.MATCHES and raised.drifts >= bounds.differs and noise:
        grade, detail = Grade.UNTESTED, f"{detail} The reference is too unlike itself to tell."
    elif grade in (Grade.UNKNOWN, Grade.UNTESTED):
        detail += TOO_WIDE
    return Score(topic, grade, detail, statistic, *found, raised, noise)


def ratio_score(
    topic: Topic, statistic: str, found: Interval, beyond_chance: bool, near: Range, detail: str
) -> Score:
    grade = ratio_grade(found, beyond_chance, near)
    if grade is Grade.UNTESTED:
        detail += TOO_WIDE
    return Score(topic, grade, detail, statistic, *found)


def ratio_grade(found: Interval, beyond_chance: bool, near: Range) -> Grade:
    """Grades a figure that should be 1. Within `near`, a real departure only drifts."""
    if beyond_chance:
        return Grade.DRIFTS if near[0] < found.value < near[1] else Grade.DIFFERS
    return Grade.MATCHES if near[0] < found.low and found.high < near[1] else Grade.UNTESTED


def _distance_grade(found: Interval, bounds: Bounds) -> Grade:
    if found.value >= bounds.differs:
        return Grade.DIFFERS if found.low >= bounds.drifts else Grade.UNKNOWN
    if found.value >= bounds.drifts and found.low >= bounds.drifts / 2:
        return Grade.DRIFTS
    return Grade.MATCHES if found.high < bounds.differs else Grade.UNTESTED


def worst_grade(scores: Sequence[Score]) -> Grade:
    return min((score.grade for score in scores), key=list(Grade).index, default=Grade.UNTESTED)


def overall_grade(scores: Sequence[Score]) -> Grade:
    """Returns the worst grade. Counts and sampler tests alone are not enough for a match."""
    grade = worst_grade(scores)
    decisive = [score for score in scores if score.topic in REPLY_TOPICS] or [
        score for score in scores if score.topic is Topic.TOOL_CHOICE
    ]
    if grade is not Grade.DIFFERS and worst_grade(decisive) is Grade.UNTESTED:
        return Grade.UNKNOWN
    return grade


def explain(scores: Sequence[Score]) -> list[str]:
    """Returns sentences on the likely causes. A distance by itself names none, so most get none."""
    departing = {score.topic: score for score in reversed(scores) if score.departs}
    replies = [score for score in scores if score.topic in REPLY_TOPICS]
    counts = departing.get(Topic.PROMPT_TOKENS)
    causes = [_prompt_cause(counts, replies)] if counts else list(_reply_causes(replies))
    causes += _sampler_causes(departing.get(Topic.TEMPERATURE), departing.get(Topic.TAIL))
    if sameness := departing.get(Topic.VARIETY):
        causes.append(
            f"Its samples vary {'less' if (sameness.value or 0) > 1 else 'more'} than the "
            "reference's, as they would with another temperature, top-k, top-p or model."
        )
    return causes


def _prompt_cause(counts: Score, replies: Sequence[Score]) -> str:
    if not any(score.departs for score in replies):
        match = worst_grade(replies) is Grade.MATCHES
        seen = "its replies match" if match else "nothing else shows"
        return f"It counts prompt tokens differently, but {seen}, so it may only be the counting."
    gap, low, high = (int(figure or 0) for figure in (counts.value, counts.low, counts.high))
    if high - low > PROMPT_MARKER_TOKENS:
        return (
            "Its prompts count differently, and not by a fixed amount, which points at the "
            "tokenizer or the template, or at long prompts being cut."
        )
    return (
        f"Every prompt is about {abs(gap):,} tokens {'longer' if gap > 0 else 'shorter'}, and the "
        "replies change, which points at the chat template or a system prompt."
    )


def _reply_causes(replies: Sequence[Score]) -> Iterator[str]:
    topics = {score.topic for score in replies if score.departs}
    statistics = {score.statistic for score in replies if score.departs}
    short = [score for score in replies if score.topic is Topic.SHORT]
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
    elif topics == {Topic.LONG} and worst_grade(short) is Grade.MATCHES:
        yield (
            "Only long prompts are affected, which points at position encoding, the attention "
            "window or the cache."
        )
    elif statistics == {"wording"} and worst_grade(short) is Grade.MATCHES:
        yield (
            "Its replies at temperature 0 match, and only its samples differ, which points at the "
            "sampler and not at the weights."
        )
    elif statistics == {"wording"}:
        yield "Its samples are unlike the reference's. Text cannot show if model or sampler is why."
    elif topics:
        yield (
            "The cause is not known. Other weights, quantisation, and a fault in the template or "
            "the engine can all look like this."
        )


def _sampler_causes(temperature: Score | None, tail: Score | None) -> Iterator[str]:
    if temperature and (temperature.grade is Grade.DIFFERS or not tail):
        yield f"Asked for temperature 1, it samples as if at {temperature.value:.2f}."
    elif temperature and tail and max(temperature.value or 0, tail.value or 0) < 1:
        yield "It favours likely tokens: a lower temperature, or a hidden top-k, top-p or min-p."
    elif tail and (tail.value or 0) < 1:
        yield "It cuts off unlikely tokens, as a hidden top-k, top-p or min-p does."
    elif tail:
        yield "It draws unlikely tokens too often, as with a penalty or a higher temperature."
