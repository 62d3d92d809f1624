"""Judges an application's exchanges as they end. It holds only counts, so it can run for ever."""

import asyncio
import time
from collections import Counter
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import asdict, dataclass, field, replace

from llmconform.harness.config.targets import label_in
from llmconform.harness.reply import Reply
from llmconform.harness.results import CaseResult, Finding, Outcome, decide, enough_answered
from llmconform.harness.rules import judge
from llmconform.harness.sending.connect import describe
from llmconform.harness.sending.throttling import throttle_of
from llmconform.harness.store.run import TRAFFIC_TABLE, Run, TargetInfo
from llmconform.harness.verdict.proof import said_nothing
from llmconform.harness.waivers import Waiver, apply_waivers
from llmconform.providers.errors import SetupError
from llmconform.providers.exchange import Exchange, Expect, FailureKind
from llmconform.providers.jsonvalues import as_str
from llmconform.providers.provider import Provider
from llmconform.providers.redaction import masked, redact

MOST_WAITING = 32 * 2**20  # bytes of replies, beyond which new requests wait for the judging
MOST_TRAFFIC = 250 * 10**6  # bytes on disk, after which only evidence is kept
SAVE_EVERY = 1.0  # seconds
CLIENT_KEY = "API_KEY"  # what a curl line calls the application's own key
SEVERAL_MODELS = "several models"

OnFinding = Callable[[str, Finding], None]  # with its kind of traffic, and the count so far


@dataclass
class _Kind:
    """The requests to one route, plain or streamed."""

    target: str
    case: str
    requests: int = 0
    unanswered: int = 0
    first_problem: str = ""
    findings: dict[str, Finding] = field(default_factory=dict)  # each rule's first, with a count
    throttled: Counter[str] = field(default_factory=Counter)

    def result(self, waivers: Sequence[Waiver]) -> CaseResult:
        findings = apply_waivers(self.findings.values(), waivers, self.target, self.case)
        works = enough_answered(self.requests - self.unanswered, self.requests)
        reason = f"{self.unanswered:,} of {self.requests:,} got no answer, as with "
        return CaseResult(
            self.target,
            self.case,
            decide(findings, None if works else Outcome.ERROR),
            title=f"The application's own requests: {self.requests:,}.",
            reason=reason + self.first_problem if self.unanswered else "",
            findings=findings,
            exchanges=list(dict.fromkeys(f.exchange for f in findings if f.exchange)),
            throttled=dict(self.throttled),
            requests=self.requests,
        )


class TrafficLog:
    """Judging has a thread of its own, so that it holds up no reply."""

    def __init__(
        self,
        run: Run,
        label: str,
        provider: Provider,
        waivers: Sequence[Waiver],
        on_finding: OnFinding,
        on_trouble: Callable[[str], None],
    ) -> None:
        self._run, self._label, self._provider, self._waivers = run, label, provider, waivers
        self._on_finding, self._on_trouble = on_finding, on_trouble
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="llmconform-judge")
        self._kinds: dict[tuple[str, str], _Kind] = {}
        self._handed = self._judged = 0  # bytes; each belongs to one thread
        self._saved_at, self._keeps_all, self._whole = 0.0, True, True

    async def room(self) -> None:
        while self._handed - self._judged > MOST_WAITING:
            await asyncio.sleep(0.01)

    def add(self, exchange: Exchange, secrets: set[str], has_own_key: bool) -> None:
        size = len(exchange.request.encode()) + sum(len(read.data) for read in exchange.reads)
        self._handed += size
        judging = self._thread.submit(self._judge, exchange, secrets, has_own_key)
        judging.add_done_callback(lambda done: self._settle(done, size))

    def close(self) -> None:
        """The run stays partial if any exchange went unjudged or unwritten."""
        self._thread.shutdown()
        self._save()
        if self._whole:
            self._run.finish()

    def _settle(self, judging: Future[None], size: int) -> None:
        self._judged += size
        if (error := judging.exception()) and self._whole:  # the application must not suffer
            self._whole = False
            self._on_trouble(str(error) if isinstance(error, SetupError) else repr(error))

    def _judge(self, exchange: Exchange, secrets: set[str], has_own_key: bool) -> None:
        reply = Reply(self._completed(exchange, secrets))
        if reply.hung_up and reply.status is None:
            return  # the client left before there was anything to judge
        kind = self._kind_of(reply, has_own_key)
        kind.requests += 1
        if not reply.served or said_nothing([reply]):
            kind.unanswered += 1
            kind.first_problem = kind.first_problem or (reply.problem or "an empty reply")[:300]
        if exchange.throttled:
            kind.throttled[exchange.throttled] += 1
        findings = [] if exchange.throttled else judge(reply, sdk=False)
        if is_new := any(finding.rule not in kind.findings for finding in findings):
            findings = judge(reply)  # what the SDK makes of it costs too much to ask every time
        for finding in findings:
            first = kind.findings.get(finding.rule)
            kind.findings[finding.rule] = (
                replace(first, count=first.count + 1) if first else finding
            )
        self._store(exchange, kind, is_evidence=is_new or kind.requests == 1)
        counted = [kind.findings[finding.rule] for finding in findings]
        for finding in apply_waivers(counted, self._waivers, kind.target, kind.case):
            self._on_finding(kind.case, finding)

    def _completed(self, exchange: Exchange, secrets: set[str]) -> Exchange:
        request = exchange.request
        raw = request.raw and masked(request.raw.decode("latin-1"), secrets).encode("latin-1")
        exchange.request = replace(request, path=masked(request.path, secrets), raw=raw)
        exchange.throttled = throttle_of(exchange, self._provider.config)
        # A request may be invalid, which excuses a 4xx but never a crash or half an answer.
        unsent = exchange.failure and exchange.failure.kind is FailureKind.UNREACHABLE
        refused = 300 <= (exchange.status or 0) < 500 or exchange.status == 501
        exchange.expect = None if unsent or refused or exchange.throttled else Expect.SERVED
        return redact(exchange, secrets)

    def _kind_of(self, reply: Reply, has_own_key: bool) -> _Kind:
        info = self._target(reply.dialect.name)
        before = replace(info)
        if reply.served and reply.reader.generates:
            model = as_str(reply.request.params.get("model")) or info.model
            info.model = model if info.model in (None, model) else SEVERAL_MODELS
        info.api_key_env = CLIENT_KEY if has_own_key else info.api_key_env
        if info != before:
            self._run.save_manifest()
        route = reply.endpoint.name.lower().replace("_", "-") if reply.endpoint else "other"
        case = f"traffic/{route}[{'stream' if reply.request.streamed else 'plain'}]"
        return self._kinds.setdefault((info.name, case), _Kind(info.name, case))

    def _target(self, dialect: str) -> TargetInfo:
        targets = self._run.manifest.targets
        if not any(info.dialect == dialect for info in targets):
            info = describe(label_in(self._label, dialect), self._provider, dialect)
            targets.append(replace(info, model=None))
            self._run.save_manifest()
        return next(info for info in targets if info.dialect == dialect)

    def _store(self, exchange: Exchange, kind: _Kind, *, is_evidence: bool) -> None:
        if is_evidence:
            self._run.add_exchange(exchange, kind.target, kind.case)
        if is_evidence or time.monotonic() - self._saved_at > SAVE_EVERY:
            self._save()
        if self._keeps_all:
            self._run.add_exchange(exchange, kind.target, kind.case, TRAFFIC_TABLE)
            self._keeps_all = self._run.table(TRAFFIC_TABLE).stat().st_size < MOST_TRAFFIC
            if not self._keeps_all:
                self._on_trouble(
                    f"{TRAFFIC_TABLE}.jsonl has {MOST_TRAFFIC // 10**6} MB. Later replies are "
                    "judged, but kept only as the first example of a broken rule."
                )

    def _save(self) -> None:
        results = (kind.result(self._waivers) for kind in self._kinds.values())
        self._run.rewrite("results", *map(asdict, results))
        self._saved_at = time.monotonic()
