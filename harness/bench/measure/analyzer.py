"""Judges and measures replies in batches, and adds up what it finds.

The analyzer's own process imports this module, which therefore loads network code only if it must
translate replies.
"""

import os
import pickle
import sys
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass, field, replace
from time import thread_time
from typing import IO, Any, NamedTuple, Self, cast

from llmconform.harness import rules
from llmconform.harness.bench.load.record import ClientCost, Record, Unpacker, read_condensed
from llmconform.harness.bench.measure.sample import gaps, is_overcounted, measure
from llmconform.harness.bench.measure.usability import usability
from llmconform.harness.garbage import few_collections
from llmconform.harness.reply import Reply
from llmconform.harness.reply.failures import (
    THROTTLE_CAUSES,
    FailureCause,
    classify_failure,
    expectation,
)
from llmconform.harness.results import Finding
from llmconform.harness.rules import RULES, judge
from llmconform.harness.rules.judging import judge_each
from llmconform.harness.sending.tokens import tokens_used
from llmconform.harness.signals import ignore_stop_signals
from llmconform.harness.store.reliability import USABLE
from llmconform.harness.store.samples import CANCELLED, Sample, SampleTable
from llmconform.providers.config.fields import ProviderConfig
from llmconform.providers.core.errors import SetupError
from llmconform.providers.core.exchange import Exchange, Expect
from llmconform.providers.redaction import masked, redact

# The numbers of whole exchanges that are kept for each stage and worker.
KEPT_SUCCESSES = 3
KEPT_FAILURES = 10  # of each kind
NICENESS = 15  # on a shared core the sender goes first, yet a busy machine does not starve this


class AnalysisOptions(NamedTuple):
    """The settings of a stage that affect how its replies are judged and measured."""

    warmup: int  # the leading requests that are judged but not measured
    from_schedule: bool  # a request's clock starts when it was due
    known_valid: bool  # the requests are synthetic, and not from a user's file
    may_overload: bool  # the provider is hosted, or the stage is there to find its limit
    constraint: str | None = (
        None  # `tools` or `structured`, if each reply is to hold a call or JSON
    )
    thinks_unseen: bool = False  # the model may think, and count that as part of its answer


@dataclass
class StageTotals:
    """Running totals for a stage, or for some of its replies. Everything in it is redacted."""

    # An analyzer returns the first two, to be stored. `merge` keeps only their numbers and ids.
    new_samples: list[dict[str, Any]] = field(default_factory=list)
    new_exchanges: list[Exchange] = field(default_factory=list)
    samples: SampleTable = field(default_factory=SampleTable)
    exchange_ids: list[str] = field(default_factory=list)

    examples: dict[str, Finding] = field(default_factory=dict)  # the first of each broken rule
    breaches: Counter[str] = field(default_factory=Counter)  # by `Finding.kind`
    error_messages: dict[str, str] = field(default_factory=dict)  # the first of each kind
    causes: Counter[FailureCause] = field(default_factory=Counter)  # of the measured failures
    gaps: Counter[int] = field(default_factory=Counter)  # between chunks, in 0.01 ms
    counts: Counter[str] = field(default_factory=Counter)  # of requests, chunks, tokens and more
    next_index: int = 0
    analysis_seconds: float = 0.0  # of CPU time

    # These describe the whole stage, and are not merged.
    started: float = 0.0  # Unix time
    workers: int = 1
    lost_workers: int = 0
    client_costs: list[ClientCost] = field(default_factory=list)
    cut_short: list[str] = field(default_factory=list)  # why, in sentences that quote nothing
    details: list[str] = field(default_factory=list)  # of that, which may name an address

    @property
    def findings(self) -> list[Finding]:
        """Returns a finding for each rule that broke, with how often it did."""
        return [replace(f, count=self.breaches[kind] or 1) for kind, f in self.examples.items()]

    @property
    def throttled(self) -> int:
        """Returns how many requests met a rate limit or an overloaded server."""
        return sum(self.causes[cause] for cause in THROTTLE_CAUSES)

    def merge(self, part: Self) -> None:
        """Adds what an analyzer found in some more replies."""
        for sample in part.new_samples:
            self.samples.add(sample)
        self.exchange_ids += [exchange.id for exchange in part.new_exchanges]
        for kind, example in part.examples.items():
            self.examples.setdefault(kind, example)
        self.error_messages = part.error_messages | self.error_messages
        self.breaches.update(part.breaches)
        self.causes.update(part.causes)
        self.gaps.update(part.gaps)
        self.counts.update(part.counts)
        self.next_index = max(self.next_index, part.next_index)
        self.analysis_seconds += part.analysis_seconds


def has_user_rules() -> bool:
    """Returns whether the user registered a rule.

    Such a rule exists only in this process, and may look at every chunk.
    """
    modules = (getattr(rule.check, "__module__", "") for rule in RULES.values() if rule.check)
    return not all(module.startswith(rules.__name__) for module in modules)


class ReplyAnalyzer:
    """Judges and measures one stage's replies as they come, and keeps only a few whole."""

    def __init__(self, options: AnalysisOptions, unpacker: Unpacker, secrets: set[str]) -> None:
        self._options, self._unpacker, self._secrets = options, unpacker, secrets
        self._may_condense = not has_user_rules()
        self._broken: set[str] = set()  # the rules that have an example
        self._kept = Counter[str | None]()  # exchanges, by their kind of failure

    def analyze(self, batches: list[bytes]) -> StageTotals:
        totals, began = StageTotals(), thread_time()
        for batch in batches:
            self._add_batch(pickle.loads(batch), totals)
        totals.analysis_seconds = thread_time() - began
        return totals

    def _add_batch(self, records: list[Record], totals: StageTotals) -> None:
        """Takes all the records through each step before the next.

        On a core shared with the sender, code stays in the cache only if it is run again at once.
        """
        if self._may_condense:
            replies = read_condensed(self._unpacker, records)
        else:
            replies = [Reply(self._unpacker.exchange(record)) for record in records]
        for reply in replies:
            self._set_expectation(reply)
        all_findings = judge_each(replies, sdk=False)
        samples = [
            measure(
                reply,
                record,
                from_schedule=self._options.from_schedule,
                thinks_unseen=self._options.thinks_unseen,
            )
            for reply, record in zip(replies, records, strict=True)
        ]
        for record, reply, sample, findings in zip(
            records, replies, samples, all_findings, strict=True
        ):
            if constraint := self._options.constraint:
                cause, wants_call = self._cause(reply), constraint == "tools"
                sample.output = usability(reply, sample, cause, findings, wants_call=wants_call)
            self._add(record, reply, sample, {finding.kind for finding in findings}, totals)
        for reply in replies:
            vars(reply).clear()  # or its cycle with its reader would keep it for the collector

    def _add(
        self, record: Record, reply: Reply, sample: Sample, broken: set[str], totals: StageTotals
    ) -> None:
        sample.reply_id, sample.finish_reason = masked(
            [sample.reply_id, sample.finish_reason], self._secrets
        )
        totals.breaches.update(broken)
        most_kept = KEPT_FAILURES if _failure_kind(sample) else KEPT_SUCCESSES
        if self._kept[_failure_kind(sample)] < most_kept or not broken <= self._broken:
            self._keep(Reply(self._unpacker.exchange(record)), sample, totals)
        counts = totals.counts
        counts["requests"] += 1
        counts["chunks"] += sample.chunks
        counts["tokens"] += max(tokens_used(reply), sample.chunks)
        counts["resent"] += record.exchange.resent is not None
        counts["kernel_stamped"] += record.kernel_stamped
        totals.next_index = max(totals.next_index, record.index + 1)
        if record.index >= self._options.warmup:
            sample.index -= self._options.warmup
            counts["slow_connections"] += sample.connect_ms > 1
            if not sample.error:
                totals.gaps.update(gaps(reply))
                counts["overcounted"] += is_overcounted(reply, sample)
            elif sample.error != CANCELLED and (cause := self._cause(reply)):
                totals.causes[cause] += 1
                counts["server_faults"] += reply.exchange.expect is Expect.SERVED
            totals.new_samples.append(vars(sample))

    def _set_expectation(self, reply: Reply) -> None:
        cause = self._cause(reply)
        reply.exchange.expect = expectation(cause, known_valid=self._options.known_valid)

    def _cause(self, reply: Reply) -> FailureCause | None:
        return classify_failure(reply, may_overload=self._options.may_overload)

    def _keep(self, whole: Reply, sample: Sample, totals: StageTotals) -> None:
        """Keeps a whole exchange, and an example of each rule that it is the first to break.

        The redacted reply is judged again for its messages, since they may quote part of a secret.
        """
        self._set_expectation(whole)
        new = [finding for finding in judge(whole, sdk=False) if finding.kind not in self._broken]
        reply = Reply(redact(whole.exchange, self._secrets))
        totals.new_exchanges.append(reply.exchange)
        self._kept[_failure_kind(sample)] += 1
        sample.exchange = reply.exchange.id
        if sample.error:
            problem = reply.problem or f"an {sample.error} reply"
            totals.error_messages.setdefault(sample.error, problem[:300])
        redacted = {finding.kind: finding for finding in judge(reply, sdk=False)} if new else {}
        for finding in new:
            fallback = replace(finding, message=masked(finding.message, self._secrets))
            totals.examples[finding.kind] = redacted.get(finding.kind, fallback)
            self._broken.add(finding.kind)


def _failure_kind(sample: Sample) -> str | None:
    return sample.error or (None if sample.output == USABLE else sample.output)


class AnalyzerProcess:
    """Runs a `ReplyAnalyzer` in a process of its own, and exchanges pickles with it over pipes.

    It uses `subprocess`, since `multiprocessing` lets no worker process have children.
    """

    def __init__(self) -> None:
        import subprocess  # here, since the analyzer's own process does without it

        command = [sys.executable, "-P", "-c", f"from {__name__} import serve; serve()"]
        self._process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)

    def begin_stage(
        self, options: AnalysisOptions, secrets: set[str], config: ProviderConfig | None
    ) -> None:
        """Starts a new analyzer. It needs the provider's `config` only to translate replies."""
        self._call((options, secrets, config, sys.path))

    def analyze(self, batches: list[bytes]) -> StageTotals:
        return self._call(batches) if batches else StageTotals()

    def close(self) -> None:
        self._process.kill()
        self._process.communicate()

    def _call(self, message: object) -> Any:
        pipe_in, pipe_out = cast(list[IO[bytes]], [self._process.stdin, self._process.stdout])
        try:
            pickle.dump(message, pipe_in, pickle.HIGHEST_PROTOCOL)
            pipe_in.flush()
            answer = pickle.load(pipe_out)
        except (OSError, EOFError, pickle.UnpicklingError) as error:
            raise SetupError("The process that judges the replies died.") from error
        if isinstance(answer, SetupError):
            raise answer
        return answer


def _translating_unpacker(config: ProviderConfig) -> Unpacker:
    from llmconform.harness.bench.load.channel import channel_for
    from llmconform.providers.registry import create_provider

    return channel_for(create_provider(config))


def serve() -> None:
    """Answers the calls of an `AnalyzerProcess`, until the parent process is gone."""
    ignore_stop_signals()
    if hasattr(os, "nice"):
        os.nice(NICENESS)
    calls, answers = sys.stdin.buffer, sys.stdout.buffer
    sys.stdout = sys.stderr
    with suppress(EOFError, BrokenPipeError, pickle.UnpicklingError), few_collections():
        while True:
            answer: object = None
            try:
                match pickle.load(calls):
                    case tuple((options, secrets, config, path)):
                        sys.path[:] = path  # a provider may be the user's own class
                        unpacker = _translating_unpacker(config) if config else Unpacker()
                        analyzer = ReplyAnalyzer(options, unpacker, secrets)
                    case list(batches):
                        answer = analyzer.analyze(batches)
                        batches.clear()  # before the next are read
            except SetupError as error:
                answer = SetupError(str(error))
            pickle.dump(answer, answers, pickle.HIGHEST_PROTOCOL)
            answers.flush()
    os._exit(0)  # nothing is left to flush to
