"""Judges an application's exchanges as they end, and writes them to a run folder."""

import asyncio
import time
from collections import Counter
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import asdict, replace

from llmconform.harness.config.targets import label_for_api
from llmconform.harness.proxy.tally import OTHER_ROUTES, RouteTally, case_of
from llmconform.harness.reply import Reply
from llmconform.harness.reply.failures import classify_failure, expectation, throttle_of
from llmconform.harness.results import Finding
from llmconform.harness.rules import judge
from llmconform.harness.sending.connect import target_info
from llmconform.harness.store.run import (
    TRAFFIC_TABLE,
    AmendedRun,
    Run,
    TargetInfo,
    reporting_damage,
)
from llmconform.harness.waivers import Waiver, apply_waivers
from llmconform.providers.apis import CHAT
from llmconform.providers.core.errors import SetupError
from llmconform.providers.core.exchange import Exchange, load_exchange
from llmconform.providers.core.jsonvalues import as_str
from llmconform.providers.provider import Provider
from llmconform.providers.redaction import redact

MAX_QUEUED_BYTES = 32 * 2**20  # beyond which new requests wait for the judging
MAX_TRAFFIC_BYTES = 250 * 10**6  # on disk, after which only evidence is kept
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
        on_error: Callable[[str], None],
    ) -> None:
        run.make_private()
        self._run, self._label, self._provider, self._waivers = run, label, provider, waivers
        self._on_finding, self._on_error = on_finding, on_error
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="llmconform-judge")
        self._tallies: dict[tuple[str, str], RouteTally] = {}
        self._other_routes = RouteTally("", OTHER_ROUTES)  # saved under the first target
        self._queued = self._judged = 0  # bytes; each belongs to one thread
        self._saved_at, self._keeps_all, self._is_complete = 0.0, True, True

    async def wait_for_capacity(self) -> None:
        """Holds up a new request while too many bytes are waiting to be judged."""
        while self._queued - self._judged > MAX_QUEUED_BYTES:
            await asyncio.sleep(0.01)

    def add(
        self, exchange: Exchange, secrets: set[str], has_own_key: bool, silence: float | None = None
    ) -> None:
        """Queues an exchange. If the client left, `silence` is the seconds since the last read."""
        size = 1 + len(exchange.request.encode()) + sum(len(read.data) for read in exchange.reads)
        self._queued += size

        def judge_and_save() -> None:
            try:
                self._judge(Reply(redact(exchange, secrets)), has_own_key, silence)
            finally:
                self._judged += size
            if self._judged == self._queued or time.monotonic() - self._saved_at > SAVE_EVERY:
                self._save()

        self._thread.submit(judge_and_save).add_done_callback(self._report_error)

    def close(self) -> None:
        """Finishes the run, unless some exchange went unjudged or unwritten."""
        self._thread.shutdown()
        if not self._run.manifest.targets:  # so that its reports have a verdict to show
            self._target(CHAT.name)
        self._save()
        if self._is_complete:
            self._run.finish()

    def _report_error(self, judging: Future[None]) -> None:
        if (error := judging.exception()) and self._is_complete:  # the application must not suffer
            self._is_complete = False
            self._on_error(str(error) if isinstance(error, SetupError) else repr(error))

    def _judge(self, reply: Reply, has_own_key: bool, silence: float | None) -> None:
        exchange = reply.exchange
        cause = classify_failure(reply, may_overload=self._provider.config.hosted)
        exchange.throttled = throttle_of(cause)
        exchange.expect = expectation(cause, known_valid=False)
        if reply.endpoint is None:
            self._other_routes.add(reply, [], silence)
            return
        tally = self._tally_of(reply, has_own_key)
        findings = _findings_of(reply, tally)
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
            info = target_info(label_for_api(self._label, dialect), self._provider, dialect)
            targets.append(replace(info, model=None))
            self._run.save_manifest()
        return next(info for info in targets if info.dialect == dialect)

    def _store(self, exchange: Exchange, tally: RouteTally, *, is_evidence: bool) -> None:
        if is_evidence:
            self._run.add_exchange(exchange, tally.target, tally.case)
            self._save()
        if self._keeps_all:
            self._run.add_exchange(exchange, tally.target, tally.case, TRAFFIC_TABLE)
            self._keeps_all = self._run.table(TRAFFIC_TABLE).stat().st_size < MAX_TRAFFIC_BYTES
            if not self._keeps_all:
                self._on_error(
                    f"{TRAFFIC_TABLE}.jsonl has {MAX_TRAFFIC_BYTES // 10**6} MB. Later replies are "
                    "judged, but kept only as the first example of a broken rule."
                )

    def _save(self) -> None:
        tallies = list(self._tallies.values())
        if self._other_routes.requests and self._run.manifest.targets:
            tallies.append(replace(self._other_routes, target=self._run.manifest.targets[0].name))
        self._run.rewrite("results", *(asdict(tally.result(self._waivers)) for tally in tallies))
        self._saved_at = time.monotonic()


def _findings_of(reply: Reply, tally: RouteTally) -> list[Finding]:
    """Judges a reply. Only a rule's first breach is replayed through the SDK, which is slow."""
    findings = [] if reply.exchange.throttled else judge(reply, sdk=False)
    return judge(reply) if any(f.rule not in tally.findings for f in findings) else findings


def recovered(run: Run) -> Run:
    """Returns the run with the requests that a killed `serve` had stored and not yet counted."""
    tallies = {(result.target, result.case): RouteTally.resume(result) for result in run.results()}
    seen, evidence = Counter[tuple[str, str]](), []
    with reporting_damage(run.table(TRAFFIC_TABLE)):
        for row in run.rows(TRAFFIC_TABLE):
            route = row["target"], row["case"]
            tally = tallies.setdefault(route, RouteTally(*route))
            seen[route] += 1
            if seen[route] > tally.requests:
                reply = Reply(load_exchange(row))
                findings = _findings_of(reply, tally)
                if any(finding.rule not in tally.findings for finding in findings):
                    evidence.append(row)
                tally.add(reply, findings)
    results = [asdict(tally.result(run.waivers)) for tally in tallies.values()]
    return AmendedRun(run, added={"exchanges": evidence}, replaced={"results": results})
