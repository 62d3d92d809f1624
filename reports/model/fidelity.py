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
    worst_grade,
)
from llmconform.harness.fidelity.store import FidelityResult, read_results
from llmconform.harness.stats import Interval
from llmconform.harness.store.run import FIDELITY, Run
from llmconform.harness.verdict.reasons import ReasonKind
from llmconform.harness.wording import number
from llmconform.reports.model.features import State

TITLES = {
    Topic.PROMPT_TOKENS: "Prompt tokens",
    Topic.LOGPROBS: "Log probabilities",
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
GREEDY_TOPICS = (Topic.SHORT, Topic.LONG)
SAMPLING_TOPICS = {Topic.SAMPLED, Topic.VARIETY, *SAMPLER_TOPICS}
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
        "distance",
        "How far apart the two sides' probabilities for each token are, where 0 is identical. It "
        "is 1,000 times their KL divergence.",
    ),
    "margin": Statistic(
        "surprise",
        "Only one side gave probabilities. This is how much it prefers its own tokens to the "
        "other's, where 0 is not at all.",
    ),
    "miss": Statistic(
        "different tokens",
        "From the words alone: how often the two sides choose a different next token.",
        "%",
    ),
    "wording": Statistic(
        "difference in wording",
        "How much less alike the samples of the two sides are than those of one side. It is the "
        "weakest test.",
        "%",
    ),
    "ending": Statistic(
        "other length",
        "The replies that are much shorter than the reference's, less those much longer, or the "
        "reverse.",
        "%",
    ),
    "sameness": Statistic(
        "sameness", "How alike its samples of one prompt are, where 1 is as for the reference.", "×"
    ),
    "length": Statistic("length", "How long it thinks, where 1 is as long as the reference.", "×"),
    "temperature": Statistic(
        "actual temperature", "The temperature that its samples show, when it is asked for 1."
    ),
    "tail": Statistic(
        "unlikely tokens",
        "How often it draws an unlikely token, where 1 is as often as its probabilities say.",
        "×",
    ),
    "choice": Statistic("disagreement", "The prompts for which the two call different tools.", "%"),
    "invalid": Statistic(
        "newly invalid", "The prompts with an invalid call, where the reference made none.", "%"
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
        """Returns the statistic and its value, such as `distance 0.61`."""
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
            if grade is Grade.MATCHES and self._is_weak:
                return State("Matches, on weak evidence", "note")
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
            return "an unnamed recording"
        model = f" ({given['model']})" if given["model"] not in (None, given["name"]) else ""
        return f"{given['name']}{model}, recorded on {given['started'][:10]}"

    @property
    def conclusion(self) -> str:
        """Returns a sentence on whether it is the reference's model, and how sure that is."""
        result = self.result
        if result.is_recording:
            return "It was recorded as a reference, so it was compared only with itself."
        if result.grade is Grade.UNKNOWN:
            return "The tests could not tell whether it serves the reference's model."
        if result.grade is Grade.MATCHES:
            if self._is_weak:
                return (
                    "No difference from the reference was found, but the tests that it allows "
                    "show only gross faults. It could still be another model, or a quantised one."
                )
            if "kl" in self._reply_statistics:
                return "It very likely serves the reference's model: their probabilities agree."
            return (
                "It probably serves the reference's model. Only the replies' words could be "
                "compared, which can miss a small change such as light quantisation."
            )
        departing = {score.topic for score in result.scores if score.departs}
        by_probability = [score for score in result.scores if score.statistic == "kl"]
        by_choice = {score.topic for score in result.scores if score.statistic == "miss"}
        if (
            worst_grade(by_probability) is Grade.MATCHES
            and departing <= SAMPLING_TOPICS | by_choice
        ):
            return (
                "It very likely has the reference's weights, since their probabilities agree, but "
                "it picks tokens differently."
            )
        greedy = [score for score in result.scores if score.topic in GREEDY_TOPICS]
        if departing <= SAMPLING_TOPICS and worst_grade(greedy) is Grade.MATCHES:
            return "It seems to serve the reference's model, but it samples from it differently."
        if departing <= set(SAMPLER_TOPICS):
            return "It does not sample as it is asked to. Nothing shows that the model differs."
        if result.grade is Grade.DRIFTS:
            return "It is close to the reference, but measurably different. That still passes."
        return "It does not serve the model as the reference does."

    @property
    def _reply_statistics(self) -> set[str | None]:
        judged = (score for score in self.result.scores if score.grade is not Grade.UNTESTED)
        return {score.statistic for score in judged if score.topic in REPLY_TOPICS}

    @property
    def _is_weak(self) -> bool:
        """Returns whether no replies at temperature 0 were compared."""
        return self._reply_statistics.isdisjoint({"kl", "margin", "miss"})

    @property
    def explanation(self) -> list[str]:
        """Returns the conclusion, and then why and where it differs, or what could not be told."""
        result = self.result
        sentences = [self.conclusion]
        sentences += (one.sentence for one in result.reasons if one.kind is ReasonKind.PARTIAL)
        if result.is_recording:
            if any(row.is_noise and row.score.departs for row in self.rows):
                sentences.append("Its two passes differ, so comparisons with it will see less.")
            return sentences + explain([s for s in result.scores if s.topic in SAMPLER_TOPICS])
        sentences += explain(result.scores)
        for grade, lead in ((Grade.DIFFERS, "Differs in"), (Grade.DRIFTS, "Drifts in")):
            if titles := self._titles(grade):
                sentences.append(f"{lead}: {titles}.")
        if titles := self._titles(Grade.UNKNOWN):
            sentences.append(f"Could not be judged: {titles}.")
        elif result.grade_of_scores is Grade.UNKNOWN:
            sentences.append("No comparison of its replies with the reference's reached a verdict.")
        if titles := self._titles(Grade.UNTESTED):
            sentences.append(f"Not tested: {titles}.")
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
