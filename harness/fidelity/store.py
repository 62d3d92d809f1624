"""Reads and writes a fidelity run's tables: `items`, `abilities`, `replies` and `scores`."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path

from llmconform.harness.fidelity.items import EndpointSupport, Item
from llmconform.harness.fidelity.replies import ItemReply, ReplySet
from llmconform.harness.fidelity.scores import Grade, Score, overall_grade, worst_grade
from llmconform.harness.store.run import Run, TargetInfo, from_row
from llmconform.harness.verdict.reasons import Reason, ReasonKind, Verdict, verdict_of
from llmconform.providers.core.errors import SetupError

FIDELITY = "fidelity"  # the command, as a manifest names it
GRADE_REASONS = {Grade.DIFFERS: ReasonKind.MODEL_DIFFERS, Grade.UNKNOWN: ReasonKind.MODEL_UNKNOWN}


@dataclass(frozen=True)
class Reference:
    """A recording that other providers are compared with."""

    info: TargetInfo
    started: str
    items: list[Item]
    replies: ReplySet


@dataclass(frozen=True)
class FidelityResult:
    """One provider's scores in a run, and the verdict that follows from them."""

    run: Run
    info: TargetInfo
    scores: list[Score]

    @property
    def is_recording(self) -> bool:
        return "reference" not in self.run.manifest.settings.get("fidelity", {})

    @property
    def grade_of_scores(self) -> Grade:
        return worst_grade(self.scores) if self.is_recording else overall_grade(self.scores)

    @property
    def grade(self) -> Grade:
        """Returns the grade that agrees with the verdict, so a partial run never matches."""
        return Grade.UNKNOWN if self.verdict is Verdict.INCOMPLETE else self.grade_of_scores

    @property
    def reasons(self) -> list[Reason]:
        kind = GRADE_REASONS.get(self.grade_of_scores)
        partial = [Reason(ReasonKind.PARTIAL)] if self.run.partial else []
        return [Reason(kind), *partial] if kind else partial

    @property
    def verdict(self) -> Verdict:
        return verdict_of(self.reasons)


def add_rows(
    run: Run, table: str, target: str, *records: EndpointSupport | ItemReply | Score
) -> None:
    run.append(table, *({"target": target, **asdict(record)} for record in records))


def read_results(run: Run) -> list[FidelityResult]:
    return [
        FidelityResult(run, info, run.read("scores", Score.load, info.name))
        for info in run.manifest.targets
    ]


def read_replies(run: Run, target: str) -> ReplySet:
    support = run.read("abilities", lambda row: from_row(EndpointSupport, row), target)
    replies = run.read("replies", ItemReply.load, target)
    return ReplySet.of(support[0] if support else EndpointSupport(), replies)


def open_reference(argument: str) -> Reference:
    """Opens `RUN`, or `RUN#LABEL` where the run holds several providers."""
    path, mark, label = argument.partition("#")
    if not mark or Path(argument).exists():
        path, label = argument, ""
    run = Run.open(path)
    if run.manifest.command != FIDELITY:
        raise SetupError(
            f"{path} is a run of `{run.manifest.command}`. Record a reference with "
            "`llmconform fidelity --provider NAME --out RUN`."
        )
    if run.partial:
        raise SetupError(f"{path} stopped before its end, so it is no reference. Record it again.")
    info = _named_target(run.manifest.targets, path, label)
    replies, items = read_replies(run, info.name), run.read("items", Item.load)
    if not replies.answers(items):
        raise SetupError(f"{path} holds no answer from {info.name}. Record it again.")
    return Reference(info, run.manifest.started, items, replies)


def _named_target(targets: Sequence[TargetInfo], path: str, label: str) -> TargetInfo:
    named = [info for info in targets if label in ("", info.name)]
    if len(named) != 1:
        names = ", ".join(info.name for info in targets) or "no provider"
        raise SetupError(f"{path} holds {names}. Name one, as in --reference '{path}#LABEL'.")
    return named[0]
