"""Sums up a benchmark: how fast a provider is, what rate it holds, and with what caveats."""

from collections.abc import Sequence
from dataclasses import dataclass

from llmconform.harness.bench.rate_search import SEARCH_PRECISION, highest_rate
from llmconform.harness.store.run import BenchSettings
from llmconform.harness.store.stages import StageRow, load_of, mostly_served
from llmconform.harness.wording import number, percent

NOTABLE_FAILURES = 0.01  # of a stage's requests; with more, the figures of the rest look too good


def caveat(row: StageRow) -> str:
    """Returns the warning that must accompany a stage's figures everywhere, or "" if none."""
    caveats = [] if row["valid"] else ["invalid"]
    if row["failed"] > NOTABLE_FAILURES * row["requests"]:
        caveats.append(f"{100 * row['failed'] // row['requests']}% failed")
    return ", ".join(caveats)


@dataclass(frozen=True)
class SpeedSummary:
    """The stages of one workload on one provider, and what they show."""

    workload: str
    rows: list[StageRow]  # lightest first
    settings: BenchSettings

    @property
    def clean_rows(self) -> list[StageRow]:
        return [row for row in self.rows if not caveat(row)]

    @property
    def lightest(self) -> StageRow | None:
        return next(iter(self.clean_rows), None)

    @property
    def fastest(self) -> StageRow | None:
        return max(self.clean_rows, key=lambda row: row["output_tokens_per_s"], default=None)

    @property
    def caveats(self) -> list[str]:
        return [f"{row['stage']}: {caveat(row)}" for row in self.rows if caveat(row)]

    @property
    def targets_met(self) -> str | None:
        """Returns a sentence on the latency targets, if there were any."""
        rows = [row for row in self.rows if row["meets_slo"] is not None]
        if not rows:
            return None
        targets = self._targets()
        met = [row["stage"] for row in rows if row["meets_slo"] and row["valid"]]
        if not met:
            return f"No {'rate tried' if rows[0]['rate'] else 'stage'} met {targets}."
        if (rate := highest_rate(rows)) is None:
            return f"{', '.join(met)} met {targets}."
        return f"It holds {rate:g} requests a second within {targets}. {_upper_limit(rows, rate)}"

    @property
    def cache_use(self) -> str | None:
        """Returns a sentence on the heaviest clean stage, if its prompts shared prefixes."""
        row = self.clean_rows[-1] if self.clean_rows else None
        if not (row and (ideal := row["ideal_cached_share"])):
            return None
        if (share := row["cached_share"]) is None:
            reported = "it did not say how many input tokens were cached"
        else:
            reported = f"it counted {percent(share)} of the input tokens as cached"
        text = f"At {row['stage']}, {reported}, where a perfect cache would give {percent(ideal)}."
        turns = [turn for turn in row["turns"] if turn["ttft_ms"] is not None]
        if len(turns) < 2:
            return text
        ends = (f"{number(t['ttft_ms'])} ms in turn {t['turn']}" for t in (turns[0], turns[-1]))
        return f"{text} The median first token took {' and '.join(ends)}."

    @property
    def conclusions(self) -> list[str]:
        return [sentence for sentence in (self.targets_met, self.cache_use) if sentence]

    def _targets(self) -> str:
        limits = [f"{name} {ms:g} ms" for name, ms in self.settings.get("slo", {}).items()]
        share = self.settings.get("attainment")
        if not (limits and share):
            return "the targets"
        return f"the targets ({', '.join(limits)}, for {100 * share:g}% of requests)"


def speed_summaries(rows: Sequence[StageRow], settings: BenchSettings) -> list[SpeedSummary]:
    return [
        SpeedSummary(
            name, sorted((r for r in rows if r["workload"] == name), key=load_of), settings
        )
        for name in dict.fromkeys(row["workload"] for row in rows)
    ]


def _upper_limit(rows: Sequence[StageRow], rate: float) -> str:
    """Says how far above `rate` the true limit may lie, as when a budget ended the search."""
    decisive = (row for row in rows if row["valid"] or not mostly_served(row))
    missed = min((load_of(row) for row in decisive if load_of(row) > rate), default=None)
    if missed is None:
        return "No higher rate was validly measured, so its limit may be far higher."
    if missed > rate * SEARCH_PRECISION:
        return f"It missed them at {missed:g}, and nothing between was tried."
    return f"It missed them at {missed:g}."
