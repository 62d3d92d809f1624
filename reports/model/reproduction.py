"""How to see a finding again on another machine: the requests that it took, and our own command."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property

from llmconform.harness.results import CaseResult, Finding
from llmconform.harness.rules import RULES
from llmconform.harness.store.run import Manifest, TargetInfo
from llmconform.harness.wording import plural
from llmconform.providers.core.exchange import Exchange, FailureKind
from llmconform.reports.text.command_line import check_line
from llmconform.reports.text.curl import curl

LONGEST_SCRIPT = 2**16  # characters of requests that a page holds for one finding
LONGEST_LINE = 1000  # that a summary prints


@dataclass
class Reproduction:
    manifest: Manifest
    stored: Mapping[str, Exchange]  # by id
    target: TargetInfo
    result: CaseResult
    finding: Finding

    @cached_property
    def exchanges(self) -> list[Exchange]:
        """The one that shows the fault or, where no one can, all that its case had sent."""
        rule = RULES.get(self.finding.rule)
        alone = not self.result.is_case or (rule is not None and rule.check is not None)
        names = [self.finding.exchange or ""] if alone else self.result.exchanges
        return [self.stored[name] for name in names if name in self.stored]

    @property
    def command(self) -> str | None:
        """None where there was no case, and for a run that is shown without its addresses."""
        if not self.result.is_case or not self.exchanges:
            return None
        return check_line(self.manifest, self.target, self.result.case)

    def script(self, room: float = LONGEST_SCRIPT) -> str:
        """A curl line for each distinct request, in the order first sent."""
        lines = Counter(map(self._line, self.exchanges))
        script, left_out = [], 0
        if port := self.manifest.settings.get("upstream"):
            script.append(
                f"# Behind the gateway: llmconform serve --provider scripted --port {port}"
            )
        if len(self.exchanges) > 1:
            script.append(
                f"# The fault shows across {len(self.exchanges)} requests. "
                "The llmconform command also keeps their timing, and compares the replies."
            )
        for line, times in lines.items():
            if len(line) > room:
                left_out += times
                continue
            room -= len(line)
            script += [f"# {plural(times, 'time')}:", line] if times > 1 else [line]
        if left_out:
            script.append(f"# Too long to show: {plural(left_out, 'request')}.")
        return "\n".join(script)

    @property
    def shortest(self) -> str | None:
        """One line, for a summary: the request if it is alone and short, or else our command."""
        if any(exchange.upstream is not None for exchange in self.exchanges):
            return self.command  # which also stands behind the gateway
        if len(self.exchanges) == 1 and len(line := self._line(self.exchanges[0])) <= LONGEST_LINE:
            return line
        return self.command

    def _line(self, exchange: Exchange) -> str:
        line = curl(self.target, exchange.request)
        hung_up = exchange.failure and exchange.failure.kind is FailureKind.HUNG_UP
        return f"{line}  # hung up after {len(exchange.body):,} bytes" if hung_up else line
