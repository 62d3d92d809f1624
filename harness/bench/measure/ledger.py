"""Judges and measures a stage's records, keeping a row for each and only a few whole."""

from collections import Counter
from dataclasses import replace
from time import thread_time

from llmconform.harness.bench.load.channel import Channel
from llmconform.harness.bench.load.driver import WorkerLoad
from llmconform.harness.bench.load.record import Record
from llmconform.harness.bench.measure.sample import Sample, gaps_ms, measure
from llmconform.harness.reply import Reply
from llmconform.harness.results import Finding
from llmconform.harness.rules import judge
from llmconform.harness.sending.retry import ACCOUNT_STATUSES
from llmconform.harness.sending.tokens import tokens_used
from llmconform.providers.exchange import Exchange, Expect, FailureKind
from llmconform.providers.redaction import masked, redact

KEPT_SUCCESSES, KEPT_FAILURES = 3, 10  # the latter for each kind of error
BAD_PROMPT = (400, 413, 422)


class Ledger:
    def __init__(self, share: WorkerLoad, channel: Channel) -> None:
        self._share, self._channel = share, channel
        self._secrets = channel.provider.secrets()
        self._examples: dict[str, Finding] = {}
        self._breaches, self._kept = Counter[str](), Counter[str | None]()
        self.samples: list[Sample] = []
        self.exchanges: list[Exchange] = []
        self.gaps_ms = Counter[float]()
        self.problems: dict[str, str] = {}  # the first of each kind of error
        self.requests = self.chunks = self.tokens = self.resent = self.kernel_stamped = 0
        self.next_index = 0
        self.cpu_seconds = 0.0

    @property
    def findings(self) -> list[Finding]:
        """One for each rule that broke, with how often."""
        return [replace(f, count=self._breaches[rule]) for rule, f in self._examples.items()]

    def add(self, record: Record) -> None:
        began, load = thread_time(), self._share.load
        exchange = self._channel.exchange(record)
        exchange.expect = self._expectation(exchange)
        reply = Reply(exchange)
        sample = measure(reply, record, from_schedule=bool(load.rate))
        sample.reply_id, sample.finish_reason = masked(
            [sample.reply_id, sample.finish_reason], self._secrets
        )
        findings = judge(reply, sdk=False)
        self._breaches.update(finding.rule for finding in findings)
        if self._deserves_keeping(sample, findings):
            self._keep(exchange, sample, findings)
        self.requests += 1
        self.next_index = max(self.next_index, record.index + 1)
        self.chunks += sample.chunks
        self.tokens += tokens_used(reply)
        self.resent += record.exchange.resent is not None
        self.kernel_stamped += record.kernel_stamped
        if record.index >= load.warmup:
            sample.index -= load.warmup
            self.samples.append(sample)
            if not sample.error:
                self.gaps_ms.update(gaps_ms(reply))
        self.cpu_seconds += thread_time() - began

    def _expectation(self, exchange: Exchange) -> Expect | None:
        excused = ACCOUNT_STATUSES + (BAD_PROMPT if self._share.workload.prompts else ())
        unsent = exchange.failure and exchange.failure.kind == FailureKind.UNREACHABLE
        return None if unsent or exchange.status in excused else Expect.SERVED

    def _deserves_keeping(self, sample: Sample, findings: list[Finding]) -> bool:
        room = self._kept[sample.error] < (KEPT_FAILURES if sample.error else KEPT_SUCCESSES)
        return room or any(finding.rule not in self._examples for finding in findings)

    def _keep(self, exchange: Exchange, sample: Sample, findings: list[Finding]) -> None:
        """Messages are worded again from the redacted reply, since they quote it in part."""
        reply = Reply(redact(exchange, self._secrets))
        self.exchanges.append(exchange)
        self._kept[sample.error] += 1
        sample.exchange = exchange.id
        if sample.error:
            problem = reply.problem or f"an {sample.error} reply"
            self.problems.setdefault(sample.error, problem[:300])
        if new := [finding for finding in findings if finding.rule not in self._examples]:
            worded = {finding.rule: finding for finding in judge(reply, sdk=False)}
            for finding in new:
                plain = replace(finding, message=masked(finding.message, self._secrets))
                self._examples[finding.rule] = worded.get(finding.rule, plain)
