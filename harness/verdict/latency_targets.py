"""Whether a benchmark met its `--slo`. Some stage of each workload must: heavier ones may miss."""

from collections.abc import Iterator, Sequence

from llmconform.harness.store.stages import StageRow, load_of
from llmconform.harness.verdict.reasons import Reason, ReasonKind


def target_misses(stages: Sequence[StageRow]) -> Iterator[Reason]:
    """Yields a reason for each workload in which no stage surely met the targets."""
    aimed = [row for row in stages if row["meets_slo"] is not None]
    for workload in dict.fromkeys(row["workload"] for row in aimed):
        own = [row for row in aimed if row["workload"] == workload]
        if any(row["meets_slo"] and not row["slo_in_doubt"] for row in own):
            continue
        # Whatever its heavier stages say, the lightest had the best chance.
        lightest, best = min(own, key=load_of), max(own, key=lambda row: row["slo_met"] or 0)
        if lightest["slo_in_doubt"] or best["meets_slo"]:
            yield Reason(ReasonKind.TARGETS_IN_DOUBT, workload)
        else:
            share = best["slo_met"] or 0
            yield Reason(ReasonKind.TARGETS_MISSED, workload, stage=best["stage"], share=share)
