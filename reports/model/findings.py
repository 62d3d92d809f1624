"""The broken rules of all providers, worst first, with the requests and replies that show them."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from llmconform.harness.results import Level
from llmconform.harness.rules import RULES, Rule
from llmconform.harness.verdict.broken import BrokenRule
from llmconform.harness.verdict.causes import Cause
from llmconform.harness.wording import plural, slug
from llmconform.providers.apis import DIALECTS
from llmconform.providers.core.jsonvalues import Json
from llmconform.reports.model.contrast import Table, contrast_table, gateway_table
from llmconform.reports.model.escaping import code, code_block, markdown_table
from llmconform.reports.model.evidence import Evidence
from llmconform.reports.model.providers import ProviderReport
from llmconform.reports.model.reproduction import Reproduction


@dataclass
class Occurrence:
    """One provider's breach of one rule, with all that a bug report needs."""

    provider: ProviderReport
    cause: Cause
    # A rule may follow from several causes, and links lead to the first of them.
    is_anchor: bool = True
    is_rule_anchor: bool = False  # for a rule that is a finding of its own for no provider
    consequences: Sequence["Occurrence"] = ()

    @property
    def broken(self) -> BrokenRule:
        return self.cause.broken

    @cached_property
    def waivers(self) -> dict[str, str]:
        """Returns the waiver's reason for each case in which the rule is waived."""
        return {
            result.case: finding.waived
            for result in self.provider.summary.results
            for finding in result.findings
            if (finding.rule, finding.puppet_fault) == (self.broken.rule, self.broken.kind)
            and finding.waived is not None
        }

    @property
    def anchor(self) -> str:
        return finding_anchor(self.provider, self.broken.rule, self.broken.kind)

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
        run, summary, *_ = self.provider.sources_by_case[self.broken.example_case]
        return Reproduction.of_rule(run, summary, self.broken, self.provider.summary.causes)

    @cached_property
    def counterpart(self) -> Evidence | None:
        """Returns the other side of a fault that takes several requests to see."""
        other = self.reproduction.counterpart
        return Evidence(other) if other else None

    @cached_property
    def table(self) -> Table | None:
        """Returns what a gateway changed, or how the example differs from its counterpart."""
        if self.broken.fields:
            return gateway_table(
                self.broken, self.provider.summary.results, self.reproduction.stored
            )
        if self.evidence and self.counterpart:
            return contrast_table(self.evidence.reply, self.counterpart.reply)
        return None

    @property
    def requests(self) -> list[Json]:
        """Returns the application's own requests that broke the rule, oldest first."""
        rows = (row for source in self.provider.current for row in source.breaches)
        return [row for row in rows if self.broken.rule in row["rules"]]

    @property
    def is_new(self) -> bool:
        """Returns whether it has a fault that the baseline did not."""
        sections = (section for one in self.provider.baselines for section in one.sections)
        new = {
            (one.rule, one.kind) for section in sections for one in section.subjects if one.is_new
        }
        return any(one.key in new for one in self.cause.rules)

    @property
    def bug_report(self) -> str:
        """Returns Markdown to paste into the provider's issue tracker."""
        broken, evidence, rule = self.broken, self.evidence, RULES.get(self.broken.rule)
        run, summary, *_ = self.provider.sources_by_case[broken.example_case]
        where = f" ({code(broken.example.place)})" if broken.example.place else ""
        server = (
            ", ".join(filter(None, [summary.info.deployment_text, summary.info.model])) or "unknown"
        )
        parts = [
            f"### {broken.title}",
            f"**Server:** {code(server)}, through {DIALECTS[summary.info.dialect].title}",
            f"**Expected:** {rule.statement}" if rule else None,
            f"**What happened:** {code(broken.example.message)}{where}",
            f"**Why it matters:** {rule.breaks}" if rule and rule.breaks else None,
            f"**When:** {self.cause.trigger.sentence}" if self.cause.trigger else None,
            broken.example.sdk and f"**In the official SDK:** {code(broken.example.sdk)}",
        ]
        if self.table:
            rows = [[code(cell) for cell in row] for row in self.table.rows]
            parts.append(markdown_table(self.table.heads, rows))
        if evidence:
            for title, text in evidence.puppet.items():
                parts += [f"**{title}:**", code_block(text)]
            parts += ["**To reproduce:**", code_block(self.reproduction.script(), "sh")]
            parts.append(f"**The reply** ({code(evidence.status)}):")
            parts.append(code_block(evidence.quoted_reply))
        if other := self.counterpart:
            parts += [
                f"**The other request's reply** ({code(other.status)}):",
                code_block(other.quoted_reply),
            ]
        if upstream := evidence and evidence.upstream:
            parts += ["**The upstream got:**", code_block(upstream.request)]
            parts += [f"**It sent** ({code(upstream.status)}):", code_block(upstream.quoted_reply)]
        if command := self.reproduction.command:
            parts += ["**To run the case again:**", code_block(command, "sh")]
        parts.append(
            f"Seen in {plural(len(broken.cases), 'case')}, such as {code(broken.example_case)}, "
            f"on {run.manifest.started[:10]}, by llmconform {run.release}. "
            f"The rule is {code(broken.name)}, a {broken.level.upper()}."
        )
        return "\n\n".join(filter(None, parts))


@dataclass
class RuleReport:
    """A broken rule, with every provider that broke it."""

    id: str
    kind: str  # of the fault, under a puppet's rules
    occurrences: list[Occurrence]

    @property
    def rule(self) -> Rule | None:
        """Returns the rule, or None for a user's own rule or one from a later release."""
        return RULES.get(self.id)

    @property
    def title(self) -> str:
        return self.occurrences[0].broken.title

    @property
    def level(self) -> Level:
        return min((one.cause.level for one in self.occurrences), key=lambda one: one.rank)

    @property
    def waived(self) -> bool:
        return all(occurrence.broken.waived for occurrence in self.occurrences)


def rule_reports(providers: Sequence[ProviderReport]) -> list[RuleReport]:
    def rank(report: RuleReport) -> tuple[bool, int, bool, float, str]:
        own = report.occurrences
        stops = any(one.provider.summary.clients_stopped_by(one.cause) for one in own)
        weight = sum(one.cause.weight for one in own)
        return not stops, report.level.rank, report.waived, -weight, report.id

    by_rule = defaultdict(list)
    linked = {cause.broken.key for provider in providers for cause in provider.summary.causes}
    for provider in providers:
        own = {cause.broken.key for cause in provider.summary.causes}
        for cause in provider.summary.causes:
            following = [
                Occurrence(provider, Cause(one), one.key not in own, one.key not in linked)
                for one in cause.consequences
            ]
            own |= {one.key for one in cause.consequences}
            linked |= own
            by_rule[cause.broken.key].append(Occurrence(provider, cause, consequences=following))
    return sorted((RuleReport(*key, found) for key, found in by_rule.items()), key=rank)


def finding_anchor(provider: ProviderReport, rule: str, kind: str = "") -> str:
    """Returns an id that is the same in every report, so that links outlive a rebuild."""
    return f"finding-{slug(provider.name)}-{slug(f'{rule} {kind}'.strip())}"
