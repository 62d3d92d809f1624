"""Decides why a stage is no pass, though no rule may have broken."""

from typing import NamedTuple

from llmconform.harness.bench.measure.ledger import Ledger
from llmconform.harness.reply.failures import THROTTLE_CAUSES, FailureCause
from llmconform.harness.results import Outcome, enough_answered, is_tolerable
from llmconform.harness.store.stages import StageRow, mostly_served

ACCOUNT_REFUSALS = {
    FailureCause.KEY: "the key was not accepted",
    FailureCause.CREDIT: "the account is out of credit",
}


class StageEnding(NamedTuple):
    outcome: Outcome | None
    reason: str = ""


def account_refused(ledger: Ledger) -> str | None:
    """Returns why the provider turned the account away, if it did."""
    return next((why for cause, why in ACCOUNT_REFUSALS.items() if ledger.causes[cause]), None)


def stage_ending(row: StageRow, ledger: Ledger, *, may_overload: bool) -> StageEnding:
    """Returns the outcome of a stage that did not show the provider at work, and the reason.

    With `may_overload` the stage is there to find the provider's limit, so being turned away is
    a result.
    """
    if refusal := account_refused(ledger):
        return StageEnding(Outcome.ERROR, f"{refusal.capitalize()}: {_failures(row, ledger)}")
    if ledger.cut_short:
        return StageEnding(Outcome.ERROR, " ".join([*ledger.cut_short, *ledger.details]))
    if ledger.causes[FailureCause.UNREACHABLE]:
        return StageEnding(Outcome.ERROR, _failures(row, ledger, FailureCause.UNREACHABLE))
    if not row["failed"]:
        return (
            StageEnding(None)
            if row["requests"]
            else StageEnding(Outcome.ERROR, "No request was measured.")
        )
    reason = _failures(row, ledger)
    throttled = sum(ledger.causes[cause] for cause in THROTTLE_CAUSES)
    if throttled == row["failed"] and (may_overload or row["meets_slo"]):
        too_high = StageEnding(Outcome.UNSUPPORTED, f"The load is too high: {reason}")
        return StageEnding(None) if mostly_served(row) else too_high
    if row["failed"] == row["requests"]:
        return StageEnding(Outcome.ERROR, reason)
    judged = ledger.counts["server_faults"]  # they fail the stage, unless their rule is waived
    if _are_too_many(row["failed"], judged, throttled, row["requests"]):
        return StageEnding(Outcome.INCONCLUSIVE, reason)
    begun, broken_off = ledger.samples.every("turn").count(1), ledger.causes.total()
    if begun and _are_too_many(broken_off, judged, throttled, begun):
        lost = f"{broken_off:,} of {begun:,} conversations broke off"
        return StageEnding(Outcome.INCONCLUSIVE, f"{lost}, since {reason}")
    return StageEnding(None)


def _are_too_many(failed: int, judged: int, throttled: int, asked: int) -> bool:
    are_few = is_tolerable(failed - judged, asked, throttled=throttled)
    return not (are_few and enough_answered(asked - failed, asked))


def _failures(row: StageRow, ledger: Ledger, kind: str | None = None) -> str:
    """Words the failures of one kind, by default the commonest."""
    errors = row["errors"]
    kind = kind or max(errors, key=errors.__getitem__)
    return f"{errors[kind]:,} of {row['requests']:,} requests got {ledger.problems.get(kind, kind)}"
