"""Judges and counts what became of an application's requests to each route."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field, replace
from itertools import pairwise
from typing import Self

from llmconform.harness.reply import Reply
from llmconform.harness.reply.failures import (
    CONTENT_CAUSES,
    THROTTLE_CAUSES,
    FailureCause,
    classify_failure,
)
from llmconform.harness.results import (
    CaseResult,
    Finding,
    Outcome,
    decide_outcome,
    enough_answered,
    is_tolerable,
)
from llmconform.harness.rules import judge
from llmconform.harness.stats import Distribution, nearest_rank
from llmconform.harness.store.run import TRAFFIC_TABLE, AmendedRun, Run, reporting_damage
from llmconform.harness.verdict.criteria import said_nothing
from llmconform.harness.waivers import Waiver, apply_waivers
from llmconform.harness.wording import show
from llmconform.providers.core.exchange import Exchange, load_exchange
from llmconform.providers.core.jsonvalues import Json, as_dict, as_list

OTHER_ROUTES = "traffic/other"  # those that no rule covers
# Besides the causes of failures, these say why a request got no answer.
EMPTY = "empty"
STALLED = "stalled"
# The application itself may have brought these about, and a rule judges the server's own faults.
EXPLAINED = (FailureCause.SERVER, FailureCause.REFUSED, FailureCause.ABANDONED, *CONTENT_CAUSES)

# A client that leaves after a silence this many times the usual one gave up on a stalled reply.
STALL_FACTOR = 2
MIN_STALL = 0.1  # seconds
USUAL_QUANTILE = 0.9  # of the answers' longest pauses, which is taken for the usual silence
MAX_PROBLEM_LENGTH = 300  # characters


@dataclass
class RouteTally:
    """Running totals for one route: counts and first examples, which do not grow with traffic."""

    target: str
    case: str
    requests: int = 0
    unanswered: Counter[str] = field(default_factory=Counter)  # by cause
    first_problem: str = ""
    findings: dict[str, Finding] = field(default_factory=dict)  # each rule's first, with a count
    throttled: Counter[str] = field(default_factory=Counter)
    pauses: Counter[float] = field(default_factory=Counter)  # the longest of each answer
    # For each client that left: the silence before that, and whether any output had come.
    hang_ups: Counter[tuple[float, bool]] = field(default_factory=Counter)

    @classmethod
    def resume(cls, result: CaseResult) -> Self:
        """Returns a tally that goes on from a stored result."""
        return cls(
            result.target,
            result.case,
            result.requests,
            Counter(result.unanswered),
            result.reason,
            {finding.kind: finding for finding in result.findings},
            Counter(result.throttled),
        )

    def is_first_breach(self, findings: Sequence[Finding]) -> bool:
        return any(finding.kind not in self.findings for finding in findings)

    def add(self, reply: Reply, findings: Sequence[Finding], silence: float | None = None) -> None:
        """Counts one request. `silence` is given if the client left before the reply's end."""
        self.requests += 1
        if reply.exchange.throttled:
            self.throttled[reply.exchange.throttled] += 1
        for finding in findings:
            first = self.findings.get(finding.kind, replace(finding, count=0))
            self.findings[finding.kind] = replace(first, count=first.count + 1)
        cause: str | None = classify_failure(reply)
        is_finished = reply.streamed and not reply.stopped_short
        if silence is not None and not is_finished and cause in (None, FailureCause.ABANDONED):
            self._add_hang_up(reply, silence)
        elif cause := cause or (EMPTY if said_nothing([reply]) else None):
            self.unanswered[cause] += 1
            problem = reply.problem or "an empty reply"
            self.first_problem = self.first_problem or problem[:MAX_PROBLEM_LENGTH]
        else:
            self._add_pause(reply)

    def result(self, waivers: Sequence[Waiver]) -> CaseResult:
        findings = apply_waivers(self.findings.values(), waivers, self.case)
        unanswered = self.unanswered + self._hang_ups_by_cause()
        return CaseResult(
            self.target,
            self.case,
            decide_outcome(findings, self._ending(unanswered)),
            title=f"The application's own requests: {self.requests:,}.",
            reason=self.first_problem,
            findings=findings,
            exchanges=list(dict.fromkeys(f.exchange for f in findings if f.exchange)),
            throttled=dict(self.throttled),
            requests=self.requests,
            unanswered=dict(unanswered),
        )

    def _ending(self, unanswered: Counter[str]) -> Outcome | None:
        if unanswered[FailureCause.UNREACHABLE]:
            return Outcome.ERROR
        if self.case == OTHER_ROUTES:  # applications try routes that a server may well lack
            failed = unanswered[FailureCause.SERVER] + unanswered[STALLED]
            return Outcome.INCONCLUSIVE if is_tolerable(failed, self.requests) else Outcome.ERROR
        unexplained = sum(count for cause, count in unanswered.items() if cause not in EXPLAINED)
        works = enough_answered(self.requests - unanswered.total(), self.requests)
        throttled = sum(unanswered[cause] for cause in THROTTLE_CAUSES)
        are_few = is_tolerable(unexplained, self.requests, throttled=throttled)
        return None if works and are_few else Outcome.ERROR

    def _add_pause(self, reply: Reply) -> None:
        moments = [0.0, *(reply.output_times or [reply.exchange.seconds])]
        self.pauses[_rounded(max(later - earlier for earlier, later in pairwise(moments)))] += 1

    def _add_hang_up(self, reply: Reply, silence: float) -> None:
        times = reply.output_times
        # Keep-alive comments do not end a silence.
        without_output = reply.exchange.seconds + silence - (times[-1] if times else 0.0)
        self.hang_ups[_rounded(without_output), bool(times)] += 1
        if times:
            self._add_pause(reply)

    def _hang_ups_by_cause(self) -> Counter[str]:
        """Returns the clients that left without their answer, as stalled or as abandoned.

        One that stops a reply while it is flowing has had what it wanted.
        """
        pauses = Distribution(self.pauses)
        usual = pauses.ranked(nearest_rank(pauses.n, USUAL_QUANTILE)) or 0.0
        longest = max(MIN_STALL, STALL_FACTOR * usual)
        causes = Counter[str]()
        for (silence, had_output), count in self.hang_ups.items():
            if silence > longest:
                causes[STALLED] += count
            elif not had_output:
                causes[FailureCause.ABANDONED] += count
        return causes


def case_of(reply: Reply) -> str:
    """Returns the id under which waivers and reports know a request's route."""
    if reply.endpoint is None:
        return OTHER_ROUTES
    route = reply.endpoint.name.lower().replace("_", "-")
    form = "stream" if reply.request.streamed else "plain"
    return f"traffic/{route}[{'websocket' if reply.request.socket else form}]"


def breach_row(reply: Reply, tally: RouteTally, findings: Sequence[Finding]) -> Json:
    """Returns what a developer needs to find a request that broke rules in their own logs."""
    exchange, last = reply.exchange, as_list(reply.asked.params.get("messages"))[-1:]
    return {
        "target": tally.target,
        "case": tally.case,
        "exchange": exchange.id,
        "started": exchange.started,
        "reply_id": show(reply.id) if reply.id else "",
        "last_message": show(as_dict(last[0]).get("content")) if last else "",
        "rules": [finding.rule for finding in findings],
    }


def _rounded(seconds: float) -> float:
    """Keeps two significant figures, so that there are few distinct values to count."""
    return float(f"{seconds:.2g}")


def findings_of(reply: Reply, tally: RouteTally, whole: Exchange) -> list[Finding]:
    """Judges a reply. Only for a rule's first breach is it read whole, and by the SDK."""
    findings = [] if reply.exchange.throttled else judge(reply, sdk=False)
    return judge(Reply(whole)) if tally.is_first_breach(findings) else findings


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
                findings = findings_of(reply, tally, reply.exchange)
                if tally.is_first_breach(findings):
                    evidence.append(row)
                tally.add(reply, findings)
    results = [asdict(tally.result(run.waivers_for(tally.target))) for tally in tallies.values()]
    return AmendedRun(run, added={"exchanges": evidence}, replaced={"results": results})
