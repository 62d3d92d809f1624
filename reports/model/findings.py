"""The broken rules of all providers, each once and worst first."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from llmconform.harness.results import Level
from llmconform.harness.rules import RULES, Rule
from llmconform.harness.verdict.summary import BrokenRule
from llmconform.harness.wording import plural, slug
from llmconform.reports.model.evidence import Evidence, Reproduction
from llmconform.reports.model.providers import ProviderReport
from llmconform.reports.text.escaping import code, code_block


@dataclass
class Occurrence:
    """One provider's breach of one rule."""

    provider: ProviderReport
    broken: BrokenRule

    @property
    def anchor(self) -> str:
        return finding_anchor(self.provider, self.broken.rule)

    @cached_property
    def waivers(self) -> dict[str, str]:
        """Returns the waiver's reason for each case in which the rule is waived."""
        return {
            result.case: finding.waived
            for result in self.provider.summary.results
            for finding in result.findings
            if finding.rule == self.broken.rule and finding.waived is not None
        }

    @property
    def extent(self) -> str:
        """Returns how many cases broke the rule, counting the waived ones apart."""
        waived = len(self.waivers)
        if not self.provider.checks:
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
        run, summary, _ = self.provider.source_of(self.broken.example_case)
        return Reproduction.of_rule(run, summary, self.broken)

    @property
    def bug_report(self) -> str:
        """Returns Markdown to paste into the provider's issue tracker."""
        broken, evidence, rule = self.broken, self.evidence, RULES.get(self.broken.rule)
        run, summary, _ = self.provider.source_of(broken.example_case)
        where = f" ({code(broken.example.place)})" if broken.example.place else ""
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
    """A broken rule, with every provider that broke it."""

    id: str
    occurrences: list[Occurrence]

    @property
    def rule(self) -> Rule | None:
        """Returns the rule, or None for a user's own rule or one from a later release."""
        return RULES.get(self.id)

    @property
    def level(self) -> Level:
        return min((one.broken.level for one in self.occurrences), key=list(Level).index)

    @property
    def waived(self) -> bool:
        return all(occurrence.broken.waived for occurrence in self.occurrences)


def rule_reports(providers: Sequence[ProviderReport]) -> list[RuleReport]:
    def rank(report: RuleReport) -> tuple[int, bool, int, str]:
        cases = sum(len(occurrence.broken.cases) for occurrence in report.occurrences)
        return list(Level).index(report.level), report.waived, -cases, report.id

    by_rule = defaultdict(list)
    for provider in providers:
        for broken in provider.summary.broken:
            by_rule[broken.rule].append(Occurrence(provider, broken))
    return sorted((RuleReport(*item) for item in by_rule.items()), key=rank)


def finding_anchor(provider: ProviderReport, rule: str) -> str:
    """Returns an id that is the same in every report, so that links outlive a rebuild."""
    return f"finding-{slug(provider.name)}-{slug(rule)}"
