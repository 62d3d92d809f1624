"""Whether replies were about as long, without which their latencies and rates do not compare."""

from collections import defaultdict
from collections.abc import Iterable

from llmconform.harness.store.stages import StageRow

LENGTH_TOLERANCE = 0.1


def length_warnings(rows: Iterable[StageRow]) -> list[str]:
    """One for each pair of targets that differ in some stage."""
    by_stage: defaultdict[str, dict[str, float]] = defaultdict(dict)
    for row in rows:
        if tokens := row["output_tokens"]:
            by_stage[row["stage"]][row["target"]] = tokens
    warnings: dict[tuple[str, str], str] = {}
    for stage, lengths in by_stage.items():
        short, long = min(lengths, key=lengths.__getitem__), max(lengths, key=lengths.__getitem__)
        if lengths[long] > lengths[short] * (1 + LENGTH_TOLERANCE):
            warnings.setdefault(
                (long, short),
                f"Replies averaged {lengths[long]:,.0f} tokens from {long} but "
                f"{lengths[short]:,.0f} from {short} in {stage}, so their "
                "latencies and rates do not compare.",
            )
    return list(warnings.values())
