"""The broken rules of all providers, each once and worst first."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from llmconform.harness.results import Level
from llmconform.harness.rules import RULES, Rule
from llmconform.harness.verdict.summary import BrokenRule
from llmconform.harness.wording import plural, slug
from llmconform.reports.model.evidence import Evidence
from llmconform.reports.model.providers import ProviderReport
from llmconform.reports.model.reproduction import Reproduction
from llmconform.reports.text.escaping import code, code_block


@dataclass
class Occurrence:
    """One provider's breach of one rule."""

    subject: ProviderReport
    broken: BrokenRule

    @property
    def anchor(self) -> str:
        return finding_anchor(self.subject, self.broken.rule)

    @property
    def place(self) -> str:
        return self.broken.example.place

    @cached_property
    def waivers(self) -> dict[str, str]:
        """The reason, for each case in which the rule is waived."""
        return {
            result.case: finding.waived
            for result in self.subject.summary.results
            for finding in result.findings
            if finding.rule == self.broken.rule and finding.waived is not None
        }

    @property
    def extent(self) -> str:
        """The cases that broke it, with those that are waived apart."""
        waived = len(self.waivers)
        if not self.subject.checks:
            return plural(self.broken.count, "time") + (", waived" if self.broken.waived else "")
        if self.broken.waived:
            return f"{plural(waived, 'case')}, waived"
        failing = plural(len(self.broken.cases) - waived, "case")
        return f"{failing}, and {waived} waived" if waived else failing

    @cached_property
    def evidence(self) -> Evidence | None:
        example = self.broken.example
        exchange = self.reproduction.stored.get(example.exchange or "")
        return Evidence(exchange, example.event) if exchange else None

    @cached_property
    def reproduction(self) -> Reproduction:
        run, summary, _ = self.subject.source_of(case := self.broken.example_case)
        result = next(result for result in summary.results if result.case == case)
        return Reproduction(run.manifest, run.exchanges, summary.info, result, self.broken.example)

    @property
    def bug_report(self) -> str:
        """Markdown to paste into the provider's issue tracker."""
        broken, evidence, rule = self.broken, self.evidence, RULES.get(self.broken.rule)
        run, summary, _ = self.subject.source_of(broken.example_case)
        where = f" ({code(self.place)})" if self.place else ""
        parts = [
            f"### {code(broken.rule)} ({broken.level.upper()})",
            f"**Expected:** {rule.statement}" if rule else None,
            f"**What happened:** {code(broken.example.message)}{where}",
            f"**Why it matters:** {rule.breaks}" if rule and rule.breaks else None,
            broken.example.sdk and f"**In the official SDK:** {code(broken.example.sdk)}",
        ]
        if evidence:
            parts += ["**To reproduce:**", code_block(self.reproduction.script(), "sh")]
            parts += [
                f"**The reply** ({code(evidence.status)}):",
                code_block(evidence.quoted_reply),
            ]
        if upstream := evidence and evidence.upstream:
            parts += ["**The upstream got:**", code_block(upstream.request)]
            parts += [f"**It sent** ({code(upstream.status)}):", code_block(upstream.quoted_reply)]
        if command := self.reproduction.command:
            parts += ["**To run the case again:**", code_block(command, "sh")]
        parts.append(
            f"Seen in {plural(len(broken.cases), 'case')}, such as {code(broken.example_case)}, "
            f"with the model {code(summary.info.model or 'unknown')}, on "
            f"{run.manifest.started[:10]}, by llmconform {run.release}."
        )
        return "\n\n".join(filter(None, parts))


@dataclass
class RuleReport:
    id: str
    occurrences: list[Occurrence]

    @property
    def rule(self) -> Rule | None:
        """None for a user's own rule, or one from a later release."""
        return RULES.get(self.id)

    @property
    def level(self) -> Level:
        return min((found.broken.level for found in self.occurrences), key=list(Level).index)

    @property
    def waived(self) -> bool:
        return all(found.broken.waived for found in self.occurrences)


def rule_reports(subjects: Sequence[ProviderReport]) -> list[RuleReport]:
    def rank(report: RuleReport) -> tuple[int, bool, int, str]:
        cases = sum(len(found.broken.cases) for found in report.occurrences)
        return list(Level).index(report.level), report.waived, -cases, report.id

    by_rule = defaultdict(list)
    for subject in subjects:
        for broken in subject.summary.broken:
            by_rule[broken.rule].append(Occurrence(subject, broken))
    return sorted((RuleReport(*item) for item in by_rule.items()), key=rank)


def finding_anchor(subject: ProviderReport, rule: str) -> str:
    """The same in every report of that provider, so that links outlive a rebuild."""
    return f"finding-{slug(subject.name)}-{slug(rule)}"
