"""Why a stage is no pass, though no rule may have broken."""

from typing import NamedTuple

from llmconform.harness.bench.load.driver import KEY_STATUSES
from llmconform.harness.results import Outcome
from llmconform.harness.store.stages import StageRow, mostly_served

SHED_LOAD = (429, 503, 529)


class StageEnding(NamedTuple):
    outcome: Outcome | None
    reason: str = ""


def key_refused(row: StageRow) -> int | None:
    """The status with which the provider turned the account away."""
    return next((status for status in KEY_STATUSES if f"http-{status}" in row["errors"]), None)


def stage_ending(row: StageRow, problems: dict[str, str], *, may_overload: bool) -> StageEnding:
    """`problems` words the first failure of each kind. With `may_overload`, the stage is there
    to find the provider's limit, and so being turned away is a result."""
    errors = row["errors"]

    def failures(kind: str) -> str:
        return f"{errors[kind]:,} of {row['requests']:,} requests got {problems.get(kind, kind)}"

    if status := key_refused(row):
        return StageEnding(Outcome.ERROR, f"The key was not accepted: {failures(f'http-{status}')}")
    if "unreachable" in errors:
        return StageEnding(Outcome.ERROR, failures("unreachable"))
    if mostly_served(row):
        return StageEnding(None)
    if not errors:
        return StageEnding(Outcome.ERROR, "No request was measured.")
    reason = failures(max(errors, key=errors.__getitem__))
    if may_overload and errors.keys() <= {f"http-{status}" for status in SHED_LOAD}:
        return StageEnding(Outcome.UNSUPPORTED, f"The load is too high: {reason}")
    nothing_came = row["failed"] == row["requests"]
    return StageEnding(Outcome.ERROR if nothing_came else Outcome.INCONCLUSIVE, reason)
