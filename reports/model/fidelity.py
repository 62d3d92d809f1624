"""Puts a fidelity run's scores into words, for every format."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from llmconform.harness.fidelity.scores import (
    REPLY_TOPICS,
    SAMPLER_TOPICS,
    Bounds,
    Grade,
    Score,
    Topic,
    explain,
)
from llmconform.harness.fidelity.store import FidelityResult, read_results
from llmconform.harness.stats import Interval
from llmconform.harness.store.run import FIDELITY, Run
from llmconform.harness.verdict.reasons import ReasonKind
from llmconform.harness.wording import number
from llmconform.reports.model.features import State

TITLES = {
    Topic.PROMPT_TOKENS: "Prompt tokens",
    Topic.LOGPROBS: "Logprobs",
    Topic.SHORT: "Short prompts",
    Topic.LONG: "Long prompts",
    Topic.SAMPLED: "Sampled replies",
    Topic.VARIETY: "Variety",
    Topic.THINKING: "Thinking",
    Topic.TEMPERATURE: "Temperature",
    Topic.TAIL: "Unlikely tokens",
    Topic.TOOL_CHOICE: "Choice of tool",
    Topic.TOOL_ARGUMENTS: "Tool arguments",
}
TONES = {
    Grade.MATCHES: "good",
    Grade.DRIFTS: "warn",
    Grade.DIFFERS: "bad",
    Grade.UNKNOWN: "unknown",
    Grade.UNTESTED: "quiet",
}


class Statistic(NamedTuple):
    name: str
    meaning: str
    unit: str = ""


STATISTICS = {
    "gap": Statistic("extra tokens", "The usual difference in prompt tokens, and its range."),
    "kl": Statistic(
        "KL",
        "The divergence of the two sides' log probabilities, in thousandths of a nat a token, up "
        "to where each two replies part.",
    ),
    "margin": Statistic(
        "margin",
        "From the log probabilities of one side: how much likelier it found its own tokens than "
        "the other's, in thousandths of a nat a token.",
    ),
    "miss": Statistic(
        "parting rate", "From text alone: how often the replies part, for each token read.", "%"
    ),
    "wording": Statistic(
        "wording",
        "From sampled text alone, the weakest test: how much less alike the replies of the two "
        "sides are than those of one.",
        "%",
    ),
    "ending": Statistic(
        "other length",
        "The replies that are much shorter than the reference's, less those much longer, or the "
        "reverse.",
        "%",
    ),
    "sameness": Statistic(
        "sameness", "How alike its samples of one prompt are, over the reference's.", "×"
    ),
    "length": Statistic("length", "Its hidden thinking, over the reference's.", "×"),
    "temperature": Statistic(
        "fitted", "The temperature that fits its samples and its own log probabilities; 1 is due."
    ),
    "tail": Statistic(
        "seen over due", "Sampled tokens from beyond the listed ones, over the number due.", "×"
    ),
    "choice": Statistic("disagreement", "The items on which the two do not call alike.", "%"),
    "invalid": Statistic(
        "newly invalid", "The items with an invalid call, where the reference made none.", "%"
    ),
}


@dataclass(frozen=True)
class ScoreRow:
    """One score, as a row of a report's table."""

    score: Score
    is_noise: bool  # a recording against its own second pass

    @property
    def title(self) -> str:
        return TITLES[self.score.topic]

    @property
    def state(self) -> State:
        words = {Grade.MATCHES: "steady", Grade.DRIFTS: "noisy"} if self.is_noise else {}
        return State(words.get(self.score.grade, self.score.grade), TONES[self.score.grade])

    @property
    def statistic(self) -> Statistic:
        return STATISTICS.get(self.score.statistic or "", Statistic("", ""))

    @property
    def estimate(self) -> Interval | None:
        value, low, high = self.score.value, self.score.low, self.score.high
        return None if value is None or low is None or high is None else Interval(value, low, high)

    @property
    def figure(self) -> str:
        """Returns the statistic and its value, such as `KL 0.61`."""
        if not self.estimate:
            return ""
        return f"{self.statistic.name} {self._number(self.estimate.value)}{self.statistic.unit}"

    @property
    def interval(self) -> str:
        if not self.estimate or self.estimate.low == self.estimate.high:
            return ""
        return f"{self._number(self.estimate.low)} to {self._number(self.estimate.high)}"

    @property
    def figures(self) -> str:
        """Returns the figure, its interval and its bounds on one line."""
        interval = f" ({self.interval})" if self.interval else ""
        return "; ".join(filter(None, [self.figure + interval, self.limits]))

    @property
    def limits(self) -> str:
        if self.is_noise or not (bounds := self.score.bounds):
            return ""
        text = f"drifts from {bounds.drifts:.3g}, differs from {bounds.differs:.3g}"
        noise = self.score.noise or 0
        return f"{text}; the reference's noise is {self._number(noise)}" if noise >= 0.05 else text

    @property
    def positions(self) -> list[int]:
        """Returns where the value and the ends of its interval lie on a scale, in percent."""
        if not self.estimate or self.score.statistic == "gap":
            return []
        return [round(100 * _scale_position(figure, self.score.bounds)) for figure in self.estimate]

    def _number(self, value: float) -> str:
        if self.score.statistic == "gap":
            return f"{value:+,.0f}" if value else "0"
        if not self.score.bounds:
            return f"{value:.2f}"
        return number(value) if value >= 9.95 else f"{value:.{2 if 0 < value < 0.995 else 1}f}"


def _scale_position(value: float, bounds: Bounds | None) -> float:
    """Returns 0 to 1: a third each for matching, drifting and differing. A ratio has 1 midway."""
    if not bounds:
        return min(1, max(0, 0.5 + math.log2(max(value, 1e-3)) / 4))
    if value <= bounds.drifts:
        return value / bounds.drifts / 3
    if value <= bounds.differs:
        return (1 + (value - bounds.drifts) / (bounds.differs - bounds.drifts)) / 3
    return min(1, (2 + math.log(value / bounds.differs, 20)) / 3)


@dataclass(frozen=True)
class FidelityReport:
    """One provider's fidelity result, in the words that every format uses."""

    result: FidelityResult

    @property
    def name(self) -> str:
        return self.result.info.name

    @property
    def rows(self) -> list[ScoreRow]:
        recording = self.result.is_recording
        return [
            ScoreRow(score, recording and score.topic not in SAMPLER_TOPICS)
            for score in self.result.scores
        ]

    @property
    def verdict_label(self) -> State:
        grade = self.result.grade
        if not self.result.is_recording:
            return State(grade.capitalize(), TONES[grade])
        if grade is Grade.UNKNOWN:
            return State("Incomplete", "unknown")
        if grade is Grade.DIFFERS:
            return State("Recorded, with a faulty sampler", "bad")
        return State("Recorded", "warn" if grade is Grade.DRIFTS else "good")

    @property
    def reference(self) -> str:
        """Returns a name such as `local (SmolLM2), recorded on 2030-01-31`, or "" if none."""
        if self.result.is_recording:
            return ""
        given = self.result.run.manifest.settings["fidelity"]["reference"]
        if "name" not in given:
            return "a reference that this public report does not name"
        model = f" ({given['model']})" if given["model"] not in (None, given["name"]) else ""
        return f"{given['name']}{model}, recorded on {given['started'][:10]}"

    @property
    def explanation(self) -> list[str]:
        """Returns sentences on what differs and why, or on what could not be told."""
        result = self.result
        sentences = [one.sentence for one in result.reasons if one.kind is ReasonKind.PARTIAL]
        if result.is_recording:
            if any(row.is_noise and row.score.departs for row in self.rows):
                sentences.append("Its two passes differ, so comparisons with it will see less.")
            return sentences + explain([s for s in result.scores if s.topic in SAMPLER_TOPICS])
        for grade, lead in ((Grade.DIFFERS, "Differs in"), (Grade.DRIFTS, "Drifts in")):
            if titles := self._titles(grade):
                sentences.append(f"{lead}: {titles}.")
        sentences += explain(result.scores)
        if titles := self._titles(Grade.UNKNOWN):
            sentences.append(f"Could not be judged: {titles}.")
        elif result.grade_of_scores is Grade.UNKNOWN:
            sentences.append("No comparison of its replies with the reference's reached a verdict.")
        if result.grade is Grade.MATCHES:
            sentences.append("No test found a difference.")
        if titles := self._titles(Grade.UNTESTED):
            sentences.append(f"Not tested: {titles}.")
        used = {s.statistic for s in result.scores if s.topic in REPLY_TOPICS and s.statistic}
        if result.grade is Grade.MATCHES and used == {"wording"}:
            sentences.append("Only sampled text could be compared, which shows only gross faults.")
        return sentences

    @property
    def statistics(self) -> list[Statistic]:
        return list(dict.fromkeys(row.statistic for row in self.rows if row.estimate))

    @property
    def example_rows(self) -> list[ScoreRow]:
        """Returns the rows with examples of a difference. Even a matching row may have examples."""
        return [row for row in self.rows if row.score.examples and row.score.departs]

    def _titles(self, grade: Grade) -> str:
        titles = (row.title.lower() for row in self.rows if row.score.grade is grade)
        return ", ".join(dict.fromkeys(titles))


def fidelity_reports(runs: Sequence[Run]) -> list[FidelityReport]:
    """Returns a report for each label in the fidelity runs among `runs`, from its latest."""
    own = [run for run in runs if run.manifest.command == FIDELITY]
    latest = {
        result.info.name: FidelityReport(result)
        for run in sorted(own, key=lambda run: run.manifest.started)
        for result in read_results(run)
    }
    return list(latest.values())
