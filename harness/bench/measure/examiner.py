"""Judges and measures replies as they come, keeping a row for each and only a few whole."""

import pickle
from collections import Counter
from dataclasses import dataclass, field, replace
from time import thread_time
from typing import Any, NamedTuple

from llmconform.harness import rules
from llmconform.harness.bench.load.record import Record, Unpacker
from llmconform.harness.bench.measure.condensed import read_briefly
from llmconform.harness.bench.measure.sample import Sample, gaps, is_overcounted, measure
from llmconform.harness.reply import Reply
from llmconform.harness.reply.failures import FailureCause, classify_failure, expectation
from llmconform.harness.results import Finding
from llmconform.harness.rules import RULES, judge
from llmconform.harness.rules.judging import judge_each
from llmconform.harness.sending.tokens import tokens_used
from llmconform.harness.store.samples import CANCELLED
from llmconform.providers.config.fields import ProviderConfig
from llmconform.providers.core.exchange import Exchange, Expect
from llmconform.providers.redaction import masked, redact

KEPT_SUCCESSES, KEPT_FAILURES = 3, 10  # the latter for each kind of error


class Brief(NamedTuple):
    """What an examiner must know of a stage."""

    warmup: int = 0
    from_schedule: bool = False  # a request's clock starts when it was due
    known_valid: bool = True  # the requests are our own, and not from a user's file
    may_overload: bool = False  # the stage is there to find the server's limit


@dataclass
class ReplyTally:
    """What some replies came to. Everything in it is redacted."""

    samples: list[dict[str, Any]] = field(default_factory=list)
    exchanges: list[Exchange] = field(default_factory=list)
    examples: dict[str, Finding] = field(default_factory=dict)  # of the rules newly broken
    breaches: Counter[str] = field(default_factory=Counter)
    problems: dict[str, str] = field(default_factory=dict)  # the first of each kind of error
    causes: Counter[FailureCause] = field(default_factory=Counter)  # of the measured failures
    gaps: Counter[int] = field(default_factory=Counter)
    counts: Counter[str] = field(default_factory=Counter)  # of requests, chunks, tokens and more
    next_index: int = 0
    cpu_seconds: float = 0.0


def has_users_rules() -> bool:
    """Such rules exist only in this process, and may look at every chunk."""
    homes = (getattr(rule.check, "__module__", "") for rule in RULES.values() if rule.check)
    return not all(home.startswith(rules.__name__) for home in homes)


class Examiner:
    def __init__(
        self, brief: Brief, unpacker: Unpacker, config: ProviderConfig, secrets: set[str]
    ) -> None:
        self._brief, self._unpacker, self._config, self._secrets = brief, unpacker, config, secrets
        self._may_condense = not has_users_rules()
        self._broken: set[str] = set()
        self._kept = Counter[str | None]()

    def examine(self, parcels: list[bytes]) -> ReplyTally:
        tally, began = ReplyTally(), thread_time()
        for parcel in parcels:
            self._add_all(pickle.loads(parcel), tally)
        tally.cpu_seconds = thread_time() - began
        return tally

    def _add_all(self, records: list[Record], tally: ReplyTally) -> None:
        """On a core shared with the sender, code stays cached only if it is run again at once."""
        if self._may_condense:
            replies = read_briefly(self._unpacker, records)
        else:
            replies = [Reply(self._unpacker.exchange(record)) for record in records]
        for reply in replies:
            self._note_expectation(reply)
        verdicts = judge_each(replies, sdk=False)
        samples = [
            measure(reply, record, from_schedule=self._brief.from_schedule)
            for reply, record in zip(replies, records, strict=True)
        ]
        for record, reply, sample, findings in zip(
            records, replies, samples, verdicts, strict=True
        ):
            self._add(record, reply, sample, {finding.rule for finding in findings}, tally)
        for reply in replies:
            vars(reply).clear()  # or its cycle with its reader would keep it for the collector

    def _add(
        self, record: Record, reply: Reply, sample: Sample, broken: set[str], tally: ReplyTally
    ) -> None:
        sample.reply_id, sample.finish_reason = masked(
            [sample.reply_id, sample.finish_reason], self._secrets
        )
        tally.breaches.update(broken)
        room = KEPT_FAILURES if sample.error else KEPT_SUCCESSES
        if self._kept[sample.error] < room or not broken <= self._broken:
            self._keep(Reply(self._unpacker.exchange(record)), sample, tally)
        counts = tally.counts
        counts["requests"] += 1
        counts["chunks"] += sample.chunks
        counts["tokens"] += max(tokens_used(reply), sample.chunks)
        counts["resent"] += record.exchange.resent is not None
        counts["kernel_stamped"] += record.kernel_stamped
        tally.next_index = max(tally.next_index, record.index + 1)
        if record.index >= self._brief.warmup:
            sample.index -= self._brief.warmup
            counts["slow_connections"] += sample.connect_ms > 1
            if not sample.error:
                tally.gaps.update(gaps(reply))
                counts["overcounted"] += is_overcounted(reply, sample)
            elif sample.error != CANCELLED and (cause := self._cause(reply)):
                tally.causes[cause] += 1
                counts["server_faults"] += reply.exchange.expect is Expect.SERVED
            tally.samples.append(vars(sample))

    def _note_expectation(self, reply: Reply) -> None:
        cause = self._cause(reply)
        reply.exchange.expect = expectation(cause, known_valid=self._brief.known_valid)

    def _cause(self, reply: Reply) -> FailureCause | None:
        return classify_failure(reply, may_overload=self._config.hosted or self._brief.may_overload)

    def _keep(self, whole: Reply, sample: Sample, tally: ReplyTally) -> None:
        """Messages are worded again from the redacted reply, since they quote it in part."""
        self._note_expectation(whole)
        new = [finding for finding in judge(whole, sdk=False) if finding.rule not in self._broken]
        reply = Reply(redact(whole.exchange, self._secrets))
        tally.exchanges.append(reply.exchange)
        self._kept[sample.error] += 1
        sample.exchange = reply.exchange.id
        if sample.error:
            problem = reply.problem or f"an {sample.error} reply"
            tally.problems.setdefault(sample.error, problem[:300])
        worded = {finding.rule: finding for finding in judge(reply, sdk=False)} if new else {}
        for finding in new:
            plain = replace(finding, message=masked(finding.message, self._secrets))
            tally.examples[finding.rule] = worded.get(finding.rule, plain)
            self._broken.add(finding.rule)
