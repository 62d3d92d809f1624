"""Whether a benchmark met its `--slo`. Some stage of each workload must: heavier ones may miss."""

from collections.abc import Sequence
from typing import NamedTuple

from llmconform.harness.store.stages import StageRow


class TargetMisses(NamedTuple):
    """A sentence for each workload."""

    sure: list[str]
    doubtful: list[str]


def target_misses(stages: Sequence[StageRow]) -> TargetMisses:
    misses = TargetMisses([], [])
    aimed = [row for row in stages if row["meets_slo"] is not None]
    for workload in dict.fromkeys(row["workload"] for row in aimed):
        own = [row for row in aimed if row["workload"] == workload]
        if any(row["meets_slo"] and not _in_doubt(row) for row in own):
            continue
        # Whatever its heavier stages say, the lightest had the best chance.
        lightest = min(own, key=lambda row: row["concurrency"] or row["rate"] or 0)
        best = max(own, key=lambda row: row["slo_met"] or 0)
        if _in_doubt(lightest) or best["meets_slo"]:
            misses.doubtful.append(
                f"No valid stage shows whether the latency targets ({workload}) are met."
            )
        else:
            misses.sure.append(
                f"No stage met the latency targets ({workload}). The nearest was {best['stage']}, "
                f"in which {best['slo_met']:.1%} of the requests did."
            )
    return misses


def _in_doubt(row: StageRow) -> bool:
    return row.get("slo_in_doubt", not row["valid"] and not row["meets_slo"])
