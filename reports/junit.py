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
from llmconform.reports.model.escaping import xml_safe
from llmconform.reports.model.fidelity import FidelityReport, fidelity_reports
from llmconform.reports.model.reproduction import Reproduction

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
        suites = [(report.name, _fidelity_tests(report)) for report in reports]
    else:
        suites = [(target.info.name, _tests(run, target)) for target in summarise(run).targets]
    for name, tests in suites:
        suite = SubElement(root, "testsuite", name=name, timestamp=run.manifest.started[:19])
        suite.extend(list(tests))
        _count(suite)
    _count(root)
    for element in root.iter():
        element.attrib = {name: xml_safe(value) for name, value in element.items()}
        element.text = element.text and xml_safe(element.text)
    indent(root)
    return f'<?xml version="1.0" encoding="utf-8"?>\n{tostring(root, encoding="unicode")}\n'


def _tests(run: Run, target: TargetSummary) -> Iterator[Element]:
    yield from (_case(result, target.info, run) for result in target.results)
    # What keeps a run from passing must show as a test, or CI would list nothing but successes.
    for reason in (reason for reason in target.reasons if reason.kind not in CASE_REASONS):
        text = reason.sentence
        case = Element("testcase", classname=f"{target.info.name}.run", name=text, time="0")
        problem = SubElement(case, VERDICT_TAGS[reason.kind.verdict], message=text)
        problem.text = "\n".join(_evidence(reason, target)) or text
        yield case


def _fidelity_tests(report: FidelityReport) -> Iterator[Element]:
    def test(name: str, grade: Grade, figures: str, detail: str) -> Element:
        case = Element("testcase", classname=f"{report.name}.fidelity", name=name, time="0")
        if tag := GRADE_TAGS.get(grade):
            SubElement(case, tag, message=figures or detail).text = detail
        else:
            SubElement(case, "system-out").text = f"{grade}: {figures}. {detail}"
        return case

    explanation = " ".join(report.explanation)
    yield test("verdict", report.result.grade, report.verdict_label.word, explanation)
    for row in report.rows:
        name = f"{row.score.topic} {row.statistic.name}".strip()
        yield test(name, row.score.grade, row.figures, row.score.detail)


def _evidence(reason: Reason, target: TargetSummary) -> Iterator[str]:
    """Yields the lines behind a reason that is about the baseline or a client."""
    if reason.kind in BASELINE_REASONS and target.baseline:
        for title, lines, blocks, _ in target.baseline.sections:
            yield from (f"{title}: {line}" for line in lines if blocks)
    for client in target.clients if reason.kind in CLIENT_REASONS else ():
        if client.profile.title == reason.subject:
            yield from (f"{issue.finding.rule}: {issue.how}" for issue in client.issues)
            yield from map(str, filter(None, [client.blocker, *client.unknowns]))


def _case(result: CaseResult, target: TargetInfo, run: Run) -> Element:
    classname = f"{target.name}.{result.case.partition('/')[0]}"
    case = Element("testcase", classname=classname, name=result.case, time=f"{result.seconds:.3f}")
    gating = [finding for finding in result.findings if finding.gates(run.strict)]
    if tag := TAGS.get(result.outcome):
        rules = ", ".join(dict.fromkeys(finding.rule for finding in gating))
        message = f"{result.outcome}: {rules or result.reason}"
        details = [_line(finding) for finding in gating]
        if gating:
            reproduction = Reproduction(run.manifest, run.exchanges, target, result, gating[0])
            details += ["", reproduction.shortest or ""]
        SubElement(case, tag, message=message).text = (
            "\n".join(details) or message
        )  # GitLab shows only the text
    if remarks := [_line(finding) for finding in result.findings if not finding.gates(run.strict)]:
        SubElement(case, "system-out").text = "\n".join(remarks)
    return case


def _line(finding: Finding) -> str:
    waiver = "" if finding.waived is None else f" (waived: {finding.waived})"
    return f"{finding.level.upper()} {finding.rule}: {finding.message}{waiver}"


def _count(element: Element) -> None:
    cases = list(element.iter("testcase"))
    element.set("tests", str(len(cases)))
    for counter, tag in COUNTERS.items():
        element.set(counter, str(len(list(element.iter(tag)))))
    element.set("time", f"{sum(float(case.attrib['time']) for case in cases):.3f}")
