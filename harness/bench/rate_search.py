"""What can be concluded from several rows of the `stages` table."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from operator import itemgetter
from typing import Any

Row = dict[str, Any]

LENGTH_TOLERANCE = 0.1
SEARCH_PRECISION = 1.1  # the search ends once a rate that fails is this close to one that holds
MOST_SEARCH_STAGES = 16
MOST_HALVINGS = 3


def length_warnings(rows: Iterable[Row]) -> list[str]:
    """Latency and rates compare only when the replies were about as long."""
    by_stage: defaultdict[str, list[Row]] = defaultdict(list)
    for row in rows:
        if row.get("output_tokens"):
            by_stage[row["stage"]].append(row)
    warnings: dict[tuple[str, str], str] = {}  # one for each pair of targets
    for stage, alike in by_stage.items():
        short, long = (pick(alike, key=itemgetter("output_tokens")) for pick in (min, max))
        if long["output_tokens"] > short["output_tokens"] * (1 + LENGTH_TOLERANCE):
            warnings.setdefault(
                (long["target"], short["target"]),
                f"Replies averaged {long['output_tokens']:,.0f} tokens from {long['target']} but "
                f"{short['output_tokens']:,.0f} from {short['target']} in {stage}, so their "
                "latencies and rates do not compare.",
            )
    return list(warnings.values())


def highest_rate(rows: Iterable[Row]) -> float | None:
    """The highest rate at which a valid stage met the latency targets."""
    met = [row["rate"] for row in rows if row["rate"] and row["valid"] and row["meets_slo"]]
    return max(met, default=None)


def next_rate(rows: Sequence[Row]) -> float | None:
    """Doubles the rate until it fails, then narrows in on the limit. None ends the search."""
    last, holds = rows[-1], highest_rate(rows)
    fails = min((row["rate"] for row in rows if not row["meets_slo"]), default=None)
    if not last["valid"] or len(rows) >= MOST_SEARCH_STAGES:
        return None
    if holds and fails:
        close = fails <= holds * SEARCH_PRECISION
        return None if close else float(f"{(holds * fails) ** 0.5:.3g}")
    if holds:
        return holds * 2
    # When requests that never overlap miss the targets, fewer of them will too.
    hopeless = last["peak_concurrency"] <= 1 or len(rows) > MOST_HALVINGS
    return None if hopeless else float(last["rate"] / 2)
