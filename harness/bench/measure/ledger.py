"""Adds up a stage's tallies, whichever workers they come from."""

from collections import Counter
from dataclasses import dataclass, field, replace

from llmconform.harness.bench.load.driver import ClientCost
from llmconform.harness.bench.measure.examiner import ReplyTally
from llmconform.harness.reply.failures import FailureCause
from llmconform.harness.results import Finding
from llmconform.harness.store.samples import SampleTable


@dataclass
class Ledger:
    started: float = 0.0  # Unix time
    workers: int = 1
    lost_workers: int = 0
    efforts: list[ClientCost] = field(default_factory=list)
    cut_short: list[str] = field(default_factory=list)  # why, in sentences of our own
    details: list[str] = field(default_factory=list)  # of that, which may name an address
    samples: SampleTable = field(default_factory=SampleTable)
    exchanges: list[str] = field(default_factory=list)  # the ids of those kept
    examples: dict[str, Finding] = field(default_factory=dict)
    breaches: Counter[str] = field(default_factory=Counter)
    problems: dict[str, str] = field(default_factory=dict)
    causes: Counter[FailureCause] = field(default_factory=Counter)
    gaps: Counter[int] = field(default_factory=Counter)
    counts: Counter[str] = field(default_factory=Counter)
    next_index: int = 0
    judging_seconds: float = 0.0

    @property
    def findings(self) -> list[Finding]:
        """One for each rule that broke, with how often."""
        return [replace(f, count=self.breaches[rule] or 1) for rule, f in self.examples.items()]

    def add(self, tally: ReplyTally) -> None:
        for sample in tally.samples:
            self.samples.add(sample)
        self.exchanges += [exchange.id for exchange in tally.exchanges]
        for rule, example in tally.examples.items():
            self.examples.setdefault(rule, example)
        self.problems = tally.problems | self.problems
        self.breaches.update(tally.breaches)
        self.causes.update(tally.causes)
        self.gaps.update(tally.gaps)
        self.counts.update(tally.counts)
        self.next_index = max(self.next_index, tally.next_index)
        self.judging_seconds += tally.cpu_seconds
