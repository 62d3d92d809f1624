"""Says in sentences what the stages of one workload show about one provider."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

from llmconform.harness.bench.rate_search import SEARCH_PRECISION
from llmconform.harness.store.reliability import Reliability
from llmconform.harness.store.run import BenchSettings
from llmconform.harness.store.stages import StageRow, load_of, mostly_served
from llmconform.harness.verdict.reliability import causes_text
from llmconform.harness.wording import capitalised, in_words, number, percent, share
from llmconform.reports.model.escaping import quoted_if_odd
from llmconform.reports.model.loads import (
    at_load,
    rate_text,
    rounded,
    targets_text,
)

NOTABLE_FAILURES = 0.01  # of a stage's requests; with more, the figures of the rest look too good


def caveat(row: StageRow) -> str:
    """Returns the warning that must accompany a stage's figures everywhere, or "" if none."""
    caveats = [] if row["valid"] else ["invalid"]
    if _has_failures(row):
        caveats.append(f"{100 * row['failed'] // row['requests']}% failed")
    return ", ".join(caveats)


def _has_failures(row: StageRow) -> bool:
    return row["failed"] > NOTABLE_FAILURES * row["requests"]


def _failures_text(row: StageRow) -> str:
    return f"{row['failed']:,} of {row['requests']:,} requests failed"


def judged_on_targets(row: StageRow) -> bool:
    """Returns whether a stage shows if the targets are met. A late client spoils that."""
    return row["meets_slo"] is not None and (row["valid"] or not mostly_served(row))


def reliability_text(rate: Reliability) -> str:
    low, high = map(share, rate["ci"])
    usable = f"{rate['usable']:,} of {rate['replies']:,} replies were usable"
    figures = f"{share(rate['share'])}, with a 95% interval of {low} to {high}"
    return f"{usable}: {figures}. {causes_text(rate)}".rstrip()


def best_throughput(rows: Sequence[StageRow]) -> StageRow | None:
    """Returns the stage with the most tokens a second, of those that miss no target.

    At a given rate it is the client that sets the throughput, so such stages do not count.
    """
    own = [row for row in rows if row["concurrency"] and row["meets_slo"] is not False]
    return max(own, key=throughput_of, default=None)


def throughput_of(row: StageRow) -> float:
    """Returns output tokens a second or, for embeddings, input tokens."""
    return row["output_tokens_per_s"] or row["input_tokens_per_s"] or 0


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
    def is_search(self) -> bool:
        return bool(self.settings.get("find_rate"))

    @property
    def highest_met(self) -> StageRow | None:
        """Returns the heaviest valid stage that met the latency targets."""
        return next((r for r in reversed(self.rows) if r["valid"] and r["meets_slo"]), None)

    @property
    def conclusions(self) -> dict[str, list[str]]:
        """Returns its sentences by topic, beginning with the answer to what the user asked."""
        topics: dict[str, Iterable[str | None]] = {
            "Usable replies": [self._least_reliable()],
            "Latency targets": self._targets(),
            "Waiting time": self._latency(),
            "Throughput": [self._throughput()],
            "Cache": [self._cache_use()],
            "Figures left out": dict.fromkeys(self._left_out()),
        }
        return {name: own for name, found in topics.items() if (own := [*filter(None, found)])}

    def _least_reliable(self) -> str | None:
        """Returns sentences on the stage with the fewest usable replies, or else the heaviest."""
        rated = [(rate, row) for row in reversed(self.rows) if (rate := row["reliability"])]
        if not rated:
            return None
        rate, row = min(rated, key=lambda pair: pair[0]["share"])
        usable = f"{rate['usable']:,} of {rate['replies']:,} replies were usable"
        return f"{capitalised(at_load(row))}, {usable}. {causes_text(rate)}".rstrip()

    def _targets(self) -> Iterator[str]:
        if not (rows := [row for row in self.rows if row["meets_slo"] is not None]):
            return
        if best := self.highest_met:
            yield self._load_held(best)
            yield from self._beyond(best)
        elif not judged_on_targets(rows[0]):  # the lightest had the best chance
            yield "There is no answer on the latency targets, since the measurement is invalid."
        else:
            nearest = max(filter(judged_on_targets, rows), key=lambda row: row["slo_met"] or 0)
            met = round((nearest["slo_met"] or 0) * nearest["requests"])
            yield (
                f"It met the latency targets at no load that was tried. It came nearest "
                f"{at_load(nearest)}, where {met:,} of {nearest['requests']:,} requests did."
            )
        if targets := targets_text(self.settings):
            yield f"The targets are: {targets}."

    def _load_held(self, best: StageRow) -> str:
        text = f"It meets the latency targets {at_load(best)}"
        if best["mode"] == "trace":
            text += f", where it serves {rate_text(best['requests_per_s'], self.workload)}"
        elif best["rate"] and best["turns"]:
            turns = sum(one["requests"] for one in best["turns"]) / best["turns"][0]["requests"]
            text += f", or {rate_text(best['rate'] * turns, 'text')}"
        return f"{text}, though {_failures_text(best)}." if _has_failures(best) else f"{text}."

    def _beyond(self, best: StageRow) -> Iterator[str]:
        """Yields what is known of the loads on either side of the heaviest that met the targets."""
        missed = [row for row in self.rows if judged_on_targets(row) and not row["meets_slo"]]
        if lighter := [row for row in missed if load_of(row) < load_of(best)]:
            yield f"It missed them {at_load(lighter[-1])}, which is less, so that is not steady."
        first = next((row for row in missed if load_of(row) > load_of(best)), None)
        limit = load_of(first) if first else float("inf")
        between = [row for row in self.rows if load_of(best) < load_of(row) < limit]
        if first:
            yield f"It misses them {at_load(first)}."
        if between:
            loads = in_words([rounded(load_of(row)) for row in between])
            yield f"The measurement at {loads} gave no answer, so its limit may be higher."
        elif self.is_search and not first:
            yield "No higher rate was tried, so its limit may be far higher."
        elif self.is_search and limit > load_of(best) * SEARCH_PRECISION:
            yield "The search ended before it tried a rate between the two."

    def _latency(self) -> Iterator[str]:
        """Yields the medians of the lightest stage and, without a throughput, the heaviest."""
        rows = self.clean_rows
        has_more = rows[1:] and not rows[-1]["concurrency"] and not self.highest_met
        for row in [*rows[:1], *(rows[-1:] if has_more else [])]:
            first, each, whole = (row[key]["p50"] for key in ("ttft_ms", "tpot_ms", "latency_ms"))
            if first is None:
                text = f"a whole reply typically takes {number(whole)} ms"
            else:
                text = f"the first token typically takes {number(first)} ms"
                text += "" if each is None else f" and each later one {number(each)} ms"
            yield f"{capitalised(at_load(row))}, {text}."

    def _throughput(self) -> str | None:
        if not (row := best_throughput(self.clean_rows)):
            return None
        verb = "writes" if row["output_tokens_per_s"] else "reads"
        figure = f"{number(throughput_of(row))} tokens a second"
        if not self.rows[1:]:
            return f"It {verb} {figure}."
        within = " within the targets" if row["meets_slo"] else ""
        return f"Its best throughput{within} is {figure}, {at_load(row)}."

    def _cache_use(self) -> str | None:
        """Returns sentences on the heaviest good stage, if its prompts shared prefixes."""
        good = [row for row in self.clean_rows if row["meets_slo"]] or self.clean_rows
        row = good[-1] if good else None
        if not (row and (ideal := row["ideal_cached_share"])):
            return None
        if (cached := row["cached_share"]) is None:
            text = "It does not report how much of the input came from its cache."
        else:
            text = (
                f"It reports {percent(cached)} of the input as cached, where a perfect cache "
                f"would hold {percent(ideal)}."
            )
            if cached > ideal:
                text += " That leaves out the chat template's own text, which can be cached too."
        turns = [turn for turn in row["turns"] if turn["ttft_ms"] is not None]
        if len(turns) < 2:
            return text
        ends = (f"{number(t['ttft_ms'])} ms in turn {t['turn']}" for t in (turns[0], turns[-1]))
        return f"{text} {capitalised(at_load(row))}, the first token takes {' and '.join(ends)}."

    def _left_out(self) -> Iterator[str]:
        """Yields why each stage with a caveat supplies no figure, unless that has been said."""
        for row in self.rows:
            if _has_failures(row) and row is not self.highest_met:
                yield f"{capitalised(at_load(row))}, {_failures_text(row)}."
            if not row["valid"] and mostly_served(row):
                yield f"The measurement {at_load(row)} is invalid."
                yield from map(quoted_if_odd, row["problems"])


def speed_summaries(rows: Sequence[StageRow], settings: BenchSettings) -> list[SpeedSummary]:
    ordered = sorted(rows, key=load_of)
    return [
        SpeedSummary(name, [row for row in ordered if row["workload"] == name], settings)
        for name in dict.fromkeys(row["workload"] for row in rows)
    ]
