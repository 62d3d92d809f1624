"""Writes a run as JUnit XML, which most CI systems show as a list of tests."""

from collections.abc import Iterator
from xml.etree.ElementTree import Element, SubElement, indent, tostring

from llmconform.harness.fidelity.scores import Grade
from llmconform.harness.results import CaseResult, Finding, Outcome
from llmconform.harness.store.run import Run, TargetInfo
from llmconform.harness.verdict.reasons import (
    BASELINE_REASONS,
    CASE_REASONS,
    CLIENT_REASONS,
    Reason,
    Verdict,
)
from llmconform.harness.verdict.summary import TargetSummary, summarise
from llmconform.reports.model.evidence import Reproduction
from llmconform.reports.model.fidelity import FidelityReport, fidelity_reports
from llmconform.reports.text.escaping import xml_safe

TAGS = {
    Outcome.FAIL: "failure",
    Outcome.ERROR: "error",
    Outcome.WAIVED: "skipped",
    Outcome.UNSUPPORTED: "skipped",
    Outcome.INCONCLUSIVE: "skipped",
}
GRADE_TAGS = {Grade.DIFFERS: "failure", Grade.UNKNOWN: "error", Grade.UNTESTED: "skipped"}
VERDICT_TAGS = {Verdict.FAILED: "failure", Verdict.INCOMPLETE: "error"}
COUNTERS = {"failures": "failure", "errors": "error", "skipped": "skipped"}


def junit_xml(run: Run) -> str:
    root = Element("testsuites", name="llmconform")
    if reports := fidelity_reports([run]):
        root.extend(map(_fidelity_suite, reports))
    else:
        root.extend(_suite(target, run) for target in summarise(run).targets)
    _count(root)
    for element in root.iter():
        element.attrib = {name: xml_safe(value) for name, value in element.items()}
        element.text = element.text and xml_safe(element.text)
    indent(root)
    return f'<?xml version="1.0" encoding="utf-8"?>\n{tostring(root, encoding="unicode")}\n'


def _suite(target: TargetSummary, run: Run) -> Element:
    name = target.info.name
    suite = Element("testsuite", name=name, timestamp=run.manifest.started[:19])
    suite.extend([_case(result, target.info, run) for result in target.results])
    # What keeps a run from passing must show as a test, or CI would list nothing but successes.
    for reason in (reason for reason in target.reasons if reason.kind not in CASE_REASONS):
        text = reason.sentence
        case = SubElement(suite, "testcase", classname=f"{name}.run", name=text, time="0")
        problem = SubElement(case, VERDICT_TAGS[reason.verdict], message=text)
        problem.text = "\n".join(_evidence(reason, target))
    _count(suite)
    return suite


def _fidelity_suite(report: FidelityReport) -> Element:
    suite = Element(
        "testsuite", name=report.name, timestamp=report.result.run.manifest.started[:19]
    )
    tests = [
        (f"{row.score.topic} {row.statistic.name}", row.score.grade, row.figures, row.score.detail)
        for row in report.rows
    ]
    verdict = (
        "verdict",
        report.result.grade,
        report.verdict_label.word,
        " ".join(report.explanation),
    )
    for name, grade, figures, detail in [verdict, *tests]:
        classname = f"{report.name}.fidelity"
        case = SubElement(suite, "testcase", classname=classname, name=name.strip(), time="0")
        if tag := GRADE_TAGS.get(grade):
            SubElement(case, tag, message=figures or detail).text = detail
        else:
            SubElement(case, "system-out").text = f"{grade}: {figures}. {detail}"
    _count(suite)
    return suite


def _evidence(reason: Reason, target: TargetSummary) -> Iterator[str]:
    """Yields the lines behind a reason that is about the baseline or a client."""
    if reason.kind in BASELINE_REASONS and target.baseline:
        for title, lines, blocks in target.baseline.sections:
            yield from (f"{title}: {line}" for line in lines if blocks)
    for client in target.clients if reason.kind in CLIENT_REASONS else ():
        if client.profile.title == reason.subject:
            yield from (f"{harm.finding.rule}: {harm.how}" for harm in client.issues)
            yield from map(str, filter(None, [client.blocker, *client.unknowns]))


def _case(result: CaseResult, target: TargetInfo, run: Run) -> Element:
    classname = f"{target.name}.{result.case.partition('/')[0]}"
    case = Element("testcase", classname=classname, name=result.case, time=f"{result.seconds:.3f}")
    strict = bool(run.manifest.settings.get("strict"))
    gating = [finding for finding in result.findings if finding.gates(strict)]
    if tag := TAGS.get(result.outcome):
        rules = ", ".join(dict.fromkeys(finding.rule for finding in gating))
        message = f"{result.outcome}: {rules or result.reason}"
        SubElement(case, tag, message=message).text = "\n".join(
            _details(gating, result, target, run)
        )
    if remarks := [_line(finding) for finding in result.findings if not finding.gates(strict)]:
        SubElement(case, "system-out").text = "\n".join(remarks)
    return case


def _details(
    findings: list[Finding], result: CaseResult, target: TargetInfo, run: Run
) -> Iterator[str]:
    yield from map(_line, findings)
    if findings:
        reproduction = Reproduction(run.manifest, run.exchanges, target, result, findings[0])
        yield f"\n{reproduction.shortest or ''}"


def _line(finding: Finding) -> str:
    waiver = "" if finding.waived is None else f" (waived: {finding.waived})"
    return f"{finding.level.upper()} {finding.rule}: {finding.message}{waiver}"


def _count(element: Element) -> None:
    cases = list(element.iter("testcase"))
    element.set("tests", str(len(cases)))
    for counter, tag in COUNTERS.items():
        element.set(counter, str(len(list(element.iter(tag)))))
    element.set("time", f"{sum(float(case.attrib['time']) for case in cases):.3f}")
