"""Judges the share of usable replies: by itself, against a lighter load, and against a baseline."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import NamedTuple

from llmconform.harness.results import enough_answered
from llmconform.harness.stats import FALSE_ALARM_RATE, exact_test
from llmconform.harness.store.reliability import (
    CAUSES,
    Blame,
    Reliability,
    Unusable,
    causes_by_blame,
)
from llmconform.harness.store.stages import StageRow, StoredStage, load_of
from llmconform.harness.verdict.compare_speed import workload_mismatch
from llmconform.harness.verdict.reasons import Reason, ReasonKind

GATE_FALSE_ALARMS = 0.002  # the chance for a whole comparison, shared out among its tests
LEAST_FALL = 0.01  # of the replies; a smaller change passes, however certain it is
# Failed requests have a rule of their own, which may be waived.
UNANSWERED = (Unusable.FAILED, Unusable.REFUSED)


class ReliabilityChange(NamedTuple):
    stage: str
    before: Reliability
    after: Reliability
    is_clear_fall: bool


def reliability_changes(
    before: Mapping[str, StoredStage], after: Mapping[str, StoredStage], targets: int = 1
) -> list[ReliabilityChange]:
    """Compares the stages that both runs have, for one of `targets`. A slow client is no bar."""
    rates = [
        (name, was, now)
        for name, old in before.items()
        if (new := after.get(name)) and not workload_mismatch(old.row, new.row)
        if (was := old.row["reliability"]) and (now := new.row["reliability"])
    ]
    chance = GATE_FALSE_ALARMS / max(1, len(rates)) / targets
    return [ReliabilityChange(*one, is_clear_fall(*one[1:], chance)) for one in rates]


def is_clear_fall(before: Reliability, after: Reliability, chance: float) -> bool:
    """Returns whether fewer replies are usable, by more than `chance` explains.

    A weak model's slips would hide a rare fault of the server, so each cause that may be the
    server's is also tested alone.
    """
    if after["share"] >= before["share"]:
        return False
    counts = [(before["replies"] - before["usable"], after["replies"] - after["usable"])]
    for name in before["causes"] | after["causes"]:
        if CAUSES[name].blame is not Blame.MODEL:
            counts.append((before["causes"].get(name, 0), after["causes"].get(name, 0)))
    return any(
        now / after["replies"] - was / before["replies"] >= LEAST_FALL
        and exact_test(now, after["replies"], was, before["replies"]) <= chance / len(counts)
        for was, now in counts
    )


def causes_text(reliability: Reliability) -> str:
    """Returns a sentence for each party that has unusable replies."""
    return " ".join(
        f"{blame}: {', '.join(f'{n:,} {cause.phrase}' for cause, n in causes.items())}."
        for blame, causes in causes_by_blame(reliability).items()
        if causes
    )


def unreliable_stages(stages: Sequence[StageRow]) -> Iterator[Reason]:
    """Yields a reason for a stage with too few usable replies, or fewer than at a lighter load."""
    sweeps = defaultdict[tuple[str, str], list[tuple[StageRow, Reliability]]](list)
    for row in sorted(stages, key=load_of):
        if rate := row["reliability"]:
            sweeps[row["workload"], row["mode"]].append((row, _of_answered(rate)))
    for (light, at_light), *heavier in sweeps.values():
        for row, rate in [(light, at_light), *heavier]:
            reason = partial(Reason, stage=row["stage"], part=rate["usable"], whole=rate["replies"])
            are_alike = _sent_every_prompt(light) and _sent_every_prompt(row)
            if are_alike and rate["replies"] and is_clear_fall(at_light, rate, FALSE_ALARM_RATE):
                lighter = f"{at_light['usable']:,} of {at_light['replies']:,} in {light['stage']}"
                yield reason(ReasonKind.WORSE_UNDER_LOAD, lighter)
            elif rate["replies"] and not enough_answered(rate["usable"], rate["replies"]):
                yield reason(ReasonKind.FEW_USABLE)


def _of_answered(rate: Reliability) -> Reliability:
    causes = {name: count for name, count in rate["causes"].items() if name not in UNANSWERED}
    replies = rate["usable"] + sum(causes.values())
    return {**rate, "replies": replies, "share": rate["usable"] / max(1, replies), "causes": causes}


def _sent_every_prompt(row: StageRow) -> bool:
    """Returns whether no stage can have had easier prompts than another."""
    prompts = row["shape"].get("prompts") or row["shape"].get("tools") or 1
    return bool(row["requests"] % prompts == 0 or row["requests"] >= 10 * prompts)
