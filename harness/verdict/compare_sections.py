"""Puts a comparison into words, for the run folder, the terminal and Markdown."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import replace

from llmconform.harness.rules.core.registry import title_of
from llmconform.harness.store.run import BaselineResult, LineSubject, Section
from llmconform.harness.verdict.broken import weight_of
from llmconform.harness.verdict.compare import Comparison, TargetComparison
from llmconform.harness.verdict.compare_cases import (
    Change,
    FaultChange,
    ModelScoreChange,
)
from llmconform.harness.verdict.compare_speed import SpeedChange
from llmconform.harness.verdict.reliability import causes_text
from llmconform.harness.wording import listed, number, plural

FAULT_TITLES = {
    Change.NEW: "New findings that do not fail the gate",
    Change.FIXED: "Fixed",
    Change.UNCHANGED: "Unchanged",
    Change.FLAKY: "In one run only, but known to come and go",
    Change.UNCHECKED: "In the baseline, and not checked this time",
    Change.UNMATCHED: "Findings that the baseline could not have shown",
}


def results_by_target(
    comparison: Comparison, labels: list[str], started: str
) -> Iterator[BaselineResult]:
    """Yields each provider's part of a comparison. A blocker of both runs counts against each."""
    for label in labels:
        own = replace(comparison, targets=[one for one in comparison.targets if one.name == label])
        sections = [section for _, group in sections_by_target(own) for section in group]
        yield BaselineResult(label, started, own.exit_status, sections)


def sections_by_target(comparison: Comparison) -> Iterator[tuple[str, list[Section]]]:
    """Yields each provider's sections, worst first and without the empty ones."""
    blockers = Section("Not comparable", comparison.blockers, True)
    groups = [(target.name, _sections(target)) for target in comparison.targets]
    for name, sections in [*groups, ("Both runs", [blockers, Section("Notes", comparison.notes)])]:
        if shown := [section for section in sections if section.lines]:
            yield name, shown


def _sections(target: TargetComparison) -> list[Section]:
    regressions = [item for item in target.faults if target.is_regression(item)]
    others = [item for item in target.faults if not target.is_regression(item)]
    by_cause = defaultdict(list)
    for what, why in target.losses:
        by_cause[why].append(what)
    lost = [f"{listed(names)}: {why}" for why, names in by_cause.items()]
    slower = [_speed_line(change) for change in target.speed if change.regressed]
    steady = [_speed_line(change) for change in target.speed if not change.regressed]
    return [
        Section("What changed in the deployment", target.deployment),
        _fault_section("New findings", regressions, blocks=True),
        Section(
            "Worked in the baseline, and not now",
            lost,
            True,
            [*map(LineSubject, by_cause.values())],
        ),
        Section("The model does worse", _model_lines(target.model_score, fell=True), True),
        Section("Fewer usable replies", _reliability_lines(target, fell=True), True),
        Section("Slower", slower, True),
        Section("More failures", target.failing_stages, True),
        _case_section(
            "Missing from the new run, or errors in it", target.missing_cases, blocks=True
        ),
        Section("Not comparable", target.blockers, True),
        *(
            _fault_section(title, [item for item in others if item.change == change])
            for change, title in FAULT_TITLES.items()
        ),
        Section("Remove these waivers, or they would hide a relapse", target.needless_waivers),
        _case_section("New cases", target.new_cases),
        Section("No clear fall in usable replies", _reliability_lines(target, fell=False)),
        Section("No slower than allowed", steady),
        Section("Notes", [*target.notes, *_model_lines(target.model_score, fell=False)]),
    ]


def _fault_section(title: str, items: Iterable[FaultChange], *, blocks: bool = False) -> Section:
    """Returns a section with a line for each fault, worst first."""
    entries = []
    for item in items:
        change, fault, seen = item
        example = next(iter(item.unwaived), seen[0].finding)
        waived = not item.unwaived and change in (Change.NEW, Change.UNCHANGED)
        cases = [case for case, _ in seen]
        line = f"{example.level.upper()} {fault} in {listed(cases)}"
        line += ", waived" if waived else ""
        line += f": {example.message}" if change in (Change.NEW, Change.UNMATCHED) else ""
        line = f"{title_of(fault.rule).replace('`', '')}. {line}"
        subject = LineSubject(cases, fault.rule, example.puppet_fault, change is Change.NEW)
        entries.append(((example.level.rank, waived, -weight_of(fault.rule, cases)), line, subject))
    entries.sort()
    return Section(title, [one[1] for one in entries], blocks, [one[2] for one in entries])


def _case_section(title: str, cases: list[str], *, blocks: bool = False) -> Section:
    lines = [f"{plural(len(cases), 'case')}: {listed(cases, most=12)}"] if cases else []
    return Section(title, lines, blocks, [LineSubject(cases)])


def _model_lines(change: ModelScoreChange | None, *, fell: bool) -> list[str]:
    if not change or change.before == change.after or change.is_clear_fall != fell:
        return []
    line = (
        f"The model's own score went from {change.before} to {change.after} of the same "
        f"{plural(change.cases, 'case')}"
    )
    if fell:
        return [f"{line}. Wrong now: {listed(change.lost)}."]
    return [f"{line}, which is no clear fall." if change.after < change.before else f"{line}."]


def _reliability_lines(target: TargetComparison, *, fell: bool) -> list[str]:
    return [
        f"{stage}: {now['usable']:,} of {now['replies']:,} were usable, and {was['usable']:,} of "
        f"{was['replies']:,} in the baseline. {causes_text(now) if fell else ''}".rstrip()
        for stage, was, now, is_clear_fall in target.reliability
        if is_clear_fall == fell
    ]


def _speed_line(change: SpeedChange) -> str:
    slower = change.slowdown >= 0
    share = change.slowdown if slower else 1 / (1 + change.slowdown) - 1
    return (
        f"{change.stage} {change.metric}: {number(change.before)} to {number(change.after)} "
        f"{change.unit}, {share:.0%} {'slower' if slower else 'faster'} "
        f"(up to {change.allowed:.0%} slower passes)"
    )
