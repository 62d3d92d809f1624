"""How fast each provider served the conformance cases."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from typing import Any

from llmconform.harness.results import CaseResult

Figures = dict[str, Any]  # latency_ms, ttft_ms and tokens_per_s, each a number or None

CASE_FIGURES = ["latency_ms", "ttft_ms", "tokens_per_s"]


@dataclass
class CaseTimings:
    """Timings by provider index. A case that sent several requests has their medians."""

    by_case: dict[Any, Figures] = field(default_factory=dict)  # by (index, case)
    medians: dict[Any, Figures] = field(default_factory=dict)
    requests: dict[Any, dict[str, list[float]]] = field(default_factory=dict)  # by column


def case_timings(checks: Sequence[list[CaseResult]]) -> CaseTimings:
    """Returns how fast each provider served its cases. It is no benchmark, as requests differ."""
    rows = [
        {"provider": index, "case": result.case, **asdict(timing)}
        for index, results in enumerate(checks)
        for result in results
        for timing in result.timings
    ]
    if not rows:
        return CaseTimings()
    import pandas as pd  # half a second, which a benchmark's report does not pay

    table = pd.DataFrame(rows).astype({"latency_s": float, "ttft_s": float, "output_tokens": float})
    table = table.assign(
        latency_ms=table.latency_s * 1000,
        ttft_ms=table.ttft_s * 1000,
        tokens_per_s=table.output_tokens / table.latency_s.where(table.latency_s > 0),
    )

    def medians(part: pd.DataFrame, *keys: str) -> dict[Any, Any]:
        middle = part.groupby(list(keys))[CASE_FIGURES].median().round(3)
        return middle.astype(object).where(middle.notna(), None).to_dict("index")

    requests = {
        index: {column: own[column].dropna().tolist() for column in CASE_FIGURES}
        for index, own in table.groupby("provider")
    }
    # Where a case streams, only its streams count, or its first token could follow its end.
    streams = table.groupby(["provider", "case"]).ttft_ms.transform("count")
    alike = table[table.ttft_ms.notna() | (streams == 0)]
    return CaseTimings(medians(alike, "provider", "case"), medians(table, "provider"), requests)
