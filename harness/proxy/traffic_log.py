"""Judges an application's exchanges as they end, and writes them to a run folder."""

import asyncio
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import asdict, replace

from llmconform.harness.config.targets import label_in
from llmconform.harness.proxy.tally import OTHER_ROUTES, RouteTally, case_of
from llmconform.harness.reply import Reply
from llmconform.harness.reply.failures import classify_failure, expectation, throttle_of
from llmconform.harness.results import Finding
from llmconform.harness.rules import judge
from llmconform.harness.sending.connect import describe
from llmconform.harness.store.run import TRAFFIC_TABLE, Run, TargetInfo
from llmconform.harness.waivers import Waiver, apply_waivers
from llmconform.providers.apis import CHAT
from llmconform.providers.core.errors import SetupError
from llmconform.providers.core.exchange import Exchange
from llmconform.providers.core.jsonvalues import as_str
from llmconform.providers.provider import Provider
from llmconform.providers.redaction import redact

MOST_WAITING = 32 * 2**20  # bytes of replies, beyond which new requests wait for the judging
MOST_TRAFFIC = 250 * 10**6  # bytes on disk, after which only evidence is kept
SAVE_EVERY = 1.0  # seconds between saves of the counts while more exchanges are waiting
CLIENT_KEY = "API_KEY"  # what a curl line calls the application's own key
SEVERAL_MODELS = "several models"

OnFinding = Callable[[str, Finding], None]  # with its kind of traffic, and the count so far


class TrafficLog:
    """Counts every forwarded request. Judging has a thread of its own, so it holds up no reply."""

    def __init__(
        self,
        run: Run,
        label: str,
        provider: Provider,
        waivers: Sequence[Waiver],
        on_finding: OnFinding,
        on_trouble: Callable[[str], None],
    ) -> None:
        run.make_private()
        self._run, self._label, self._provider, self._waivers = run, label, provider, waivers
        self._on_finding, self._on_trouble = on_finding, on_trouble
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="llmconform-judge")
        self._tallies: dict[tuple[str, str], RouteTally] = {}
        self._others = RouteTally("", OTHER_ROUTES)  # of no API, so filed under the first target
        self._handed = self._judged = 0  # bytes; each belongs to one thread
        self._saved_at, self._keeps_all, self._whole = 0.0, True, True

    async def room(self) -> None:
        while self._handed - self._judged > MOST_WAITING:
            await asyncio.sleep(0.01)

    def add(
        self, exchange: Exchange, secrets: set[str], has_own_key: bool, silence: float | None = None
    ) -> None:
        """Queues an exchange. If the client left, `silence` is the seconds since the last read."""
        size = 1 + len(exchange.request.encode()) + sum(len(read.data) for read in exchange.reads)
        self._handed += size
        judging = self._thread.submit(self._take, exchange, secrets, has_own_key, silence, size)
        judging.add_done_callback(self._note_trouble)

    def close(self) -> None:
        """Finishes the run, unless some exchange went unjudged or unwritten."""
        self._thread.shutdown()
        if not self._run.manifest.targets:  # so that its reports have a verdict to show
            self._target(CHAT.name)
        self._save()
        if self._whole:
            self._run.finish()

    def _note_trouble(self, judging: Future[None]) -> None:
        if (error := judging.exception()) and self._whole:  # the application must not suffer
            self._whole = False
            self._on_trouble(str(error) if isinstance(error, SetupError) else repr(error))

    def _take(
        self,
        exchange: Exchange,
        secrets: set[str],
        has_own_key: bool,
        silence: float | None,
        size: int,
    ) -> None:
        try:
            self._judge(Reply(redact(exchange, secrets)), has_own_key, silence)
        finally:
            self._judged += size
        if self._judged == self._handed or time.monotonic() - self._saved_at > SAVE_EVERY:
            self._save()

    def _judge(self, reply: Reply, has_own_key: bool, silence: float | None) -> None:
        exchange = reply.exchange
        cause = classify_failure(reply, may_overload=self._provider.config.hosted)
        exchange.throttled = throttle_of(cause)
        exchange.expect = expectation(cause, known_valid=False)
        if reply.endpoint is None:
            self._others.add(reply, [], silence)
            return
        tally = self._tally_of(reply, has_own_key)
        findings = findings_of(reply, tally)
        is_evidence = not tally.requests or any(f.rule not in tally.findings for f in findings)
        tally.add(reply, findings, silence)
        self._store(exchange, tally, is_evidence=is_evidence)
        counted = [tally.findings[finding.rule] for finding in findings]
        for finding in apply_waivers(counted, self._waivers, tally.target, tally.case):
            self._on_finding(tally.case, finding)

    def _tally_of(self, reply: Reply, has_own_key: bool) -> RouteTally:
        info = self._target(reply.dialect.name)
        before = replace(info)
        if reply.served and reply.reader.generates:
            model = as_str(reply.request.params.get("model")) or info.model
            info.model = model if info.model in (None, model) else SEVERAL_MODELS
        info.api_key_env = CLIENT_KEY if has_own_key else info.api_key_env
        if info != before:
            self._run.save_manifest()
        case = case_of(reply)
        return self._tallies.setdefault((info.name, case), RouteTally(info.name, case))

    def _target(self, dialect: str) -> TargetInfo:
        targets = self._run.manifest.targets
        if not any(info.dialect == dialect for info in targets):
            info = describe(label_in(self._label, dialect), self._provider, dialect)
            targets.append(replace(info, model=None))
            self._run.save_manifest()
        return next(info for info in targets if info.dialect == dialect)

    def _store(self, exchange: Exchange, tally: RouteTally, *, is_evidence: bool) -> None:
        if is_evidence:
            self._run.add_exchange(exchange, tally.target, tally.case)
            self._save()
        if self._keeps_all:
            self._run.add_exchange(exchange, tally.target, tally.case, TRAFFIC_TABLE)
            self._keeps_all = self._run.table(TRAFFIC_TABLE).stat().st_size < MOST_TRAFFIC
            if not self._keeps_all:
                self._on_trouble(
                    f"{TRAFFIC_TABLE}.jsonl has {MOST_TRAFFIC // 10**6} MB. Later replies are "
                    "judged, but kept only as the first example of a broken rule."
                )

    def _save(self) -> None:
        tallies = list(self._tallies.values())
        if self._others.requests and self._run.manifest.targets:
            tallies.append(replace(self._others, target=self._run.manifest.targets[0].name))
        self._run.rewrite("results", *(asdict(tally.result(self._waivers)) for tally in tallies))
        self._saved_at = time.monotonic()


def findings_of(reply: Reply, tally: RouteTally) -> list[Finding]:
    """Judges a reply. Only a rule's first breach is replayed through the SDK, which is slow."""
    findings = [] if reply.exchange.throttled else judge(reply, sdk=False)
    return judge(reply) if any(f.rule not in tally.findings for f in findings) else findings
