"""What a comparison concludes: a score for each thing measured, and a grade for the provider."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from enum import StrEnum
from typing import NamedTuple, Self

from llmconform.harness.stats import Interval
from llmconform.harness.store.run import from_row
from llmconform.providers.core.jsonvalues import Json

FEWEST_PROMPTS = 8  # an interval from fewer means little
NOISE_FACTOR = 3


class Grade(StrEnum):
    """Declared worst first."""

    DIFFERS = "differs"
    UNKNOWN = "can't tell"
    DRIFTS = "drifts"
    MATCHES = "matches"
    UNTESTED = "not tested"  # it does not apply, or had too little to go on


class Topic(StrEnum):
    PROMPT_TOKENS = "prompt-tokens"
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
        """Raised clear of the reference's distance from itself."""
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
    grade = _grade(found, raised)
    if grade is Grade.MATCHES and raised.drifts >= bounds.differs and noise:
        grade, detail = Grade.UNTESTED, f"{detail} The reference is too unlike itself to tell."
    elif grade in (Grade.UNKNOWN, Grade.UNTESTED):
        detail = f"{detail} The interval is too wide to tell."
    return Score(topic, grade, detail, statistic, *found, raised, noise)


def ratio_score(
    topic: Topic,
    statistic: str,
    found: Interval,
    beyond_chance: bool,
    near: tuple[float, float],
    detail: str,
) -> Score:
    """Judges a figure that should be 1. Within `near`, a real departure only drifts."""
    if beyond_chance:
        grade = Grade.DRIFTS if near[0] < found.value < near[1] else Grade.DIFFERS
    elif near[0] < found.low and found.high < near[1]:
        grade = Grade.MATCHES
    else:
        grade, detail = Grade.UNTESTED, f"{detail} The interval is too wide to tell."
    return Score(topic, grade, detail, statistic, *found)


def _grade(found: Interval, bounds: Bounds) -> Grade:
    if found.value >= bounds.differs:
        return Grade.DIFFERS if found.low >= bounds.drifts else Grade.UNKNOWN
    if found.value >= bounds.drifts and found.low >= bounds.drifts / 2:
        return Grade.DRIFTS
    return Grade.MATCHES if found.high < bounds.differs else Grade.UNTESTED


def worst(scores: Sequence[Score]) -> Grade:
    return min((score.grade for score in scores), key=list(Grade).index, default=Grade.UNTESTED)


def overall(scores: Sequence[Score]) -> Grade:
    """A provider matches only if its replies were seen to, and not just its counts or sampler."""
    grade = worst(scores)
    telling = [score for score in scores if score.topic in REPLY_TOPICS] or [
        score for score in scores if score.topic is Topic.TOOL_CHOICE
    ]
    return (
        Grade.UNKNOWN if grade is not Grade.DIFFERS and worst(telling) is Grade.UNTESTED else grade
    )
