"""The columns of a benchmark's table of stages, in every format.

To show another figure of a `StageRow`, add a `Column` with a title for each format that should
have it. Each format itself starts a row with the stage's name and its counts of requests.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal, cast

from llmconform.harness.stats import Spread
from llmconform.harness.store.stages import StageRow
from llmconform.harness.wording import number, percent, share


@dataclass(frozen=True)
class Column:
    """One figure of a stage. It appears in the formats for which it has a title.

    The terminal leaves out a column that applies to no stage, and so does HTML.
    """

    key: str  # in a `StageRow`
    percentile: str | None = None  # where the key holds a `Spread`
    terminal: str | None = None  # one line or two
    markdown: str | None = None
    html: str | None = None
    format: Callable[[float | None], str] = number
    # A page's first table has the main figures, and then whole spreads: p50, its interval and p99.
    # The others have a second table, so that the first fits the page.
    html_group: Literal["main", "spread", "more"] = "more"
    only_if: Callable[[StageRow], bool] | None = None  # by default, if the stage has the figure
    estimable: bool = False  # it rests on token counts; the terminal marks estimated ones

    def spread(self, row: StageRow) -> Spread:
        return cast(Spread, row.get(self.key))

    def value(self, row: StageRow) -> float | None:
        value = self.spread(row).get(self.percentile) if self.percentile else row.get(self.key)
        return cast(float | None, value)

    def text(self, row: StageRow) -> str:
        return self.format(self.value(row))

    def applies_to(self, row: StageRow) -> bool:
        if self.html_group == "spread":
            return bool(self.spread(row)["n"])
        return self.only_if(row) if self.only_if else self.value(row) is not None


def _share(value: float | None) -> str:
    return percent(value) if value is None else share(value)


def _generates(row: StageRow) -> bool:
    return row["output_tokens"] != 0


def _thinks_on_average(row: StageRow) -> bool:
    return row["first_answer_ms"]["mean"] != row["ttft_ms"]["mean"]


def _thinks_at_median(row: StageRow) -> bool:
    return row["first_answer_ms"]["p50"] != row["ttft_ms"]["p50"]


# In the order shown. A figure has several entries where the formats show it differently.
COLUMNS = [
    Column("ttft_ms", html="First token", html_group="spread"),
    Column("tpot_ms", html="Per token", html_group="spread"),
    Column("latency_ms", html="Whole reply", html_group="spread"),
    Column("ttft_ms", "p50", terminal="first token\nms p50", markdown="First token, median ms"),
    Column("ttft_ms", "p90", terminal="p90"),
    Column("ttft_ms", "p99", terminal="p99"),
    Column("first_answer_ms", "p50", terminal="answer\nms p50", only_if=_thinks_on_average),
    Column(
        "tpot_ms",
        "p50",
        terminal="per token\nms p50",
        markdown="Per token, median ms",
        estimable=True,
    ),
    Column("tpot_ms", "p99", terminal="p99", estimable=True),
    Column("latency_ms", "p50", terminal="whole reply\nms p50", markdown="Whole reply, median ms"),
    Column("output_tokens", terminal="tokens\neach", only_if=_generates, estimable=True),
    Column("output_tokens_per_s", terminal="tokens/s", only_if=_generates, estimable=True),
    Column("output_tokens_per_s", markdown="Tokens/s"),
    Column("input_tokens_per_s", terminal="input\ntokens/s", only_if=lambda r: not _generates(r)),
    Column("cached_share", terminal="cached", markdown="Cached", format=percent),
    Column("ideal_cached_share", terminal="perfect\ncache", format=percent),
    Column(
        "output_tokens_per_s", html="Output tokens a second", html_group="main", only_if=_generates
    ),
    Column("requests_per_s", terminal="req/s", html="Requests a second", html_group="main"),
    Column("input_tokens", html="Input tokens, mean"),
    Column("output_tokens", html="Output tokens, mean"),
    Column("input_tokens_per_s", html="Input tokens a second", only_if=lambda r: not _generates(r)),
    Column(
        "first_answer_ms",
        "p50",
        html="First token of the answer, median ms",
        only_if=_thinks_at_median,
    ),
    Column("gap_ms", "p99", html="Gap between chunks, p99 ms"),
    Column(
        "goodput_per_s", terminal="req/s in\ntargets", html="Requests a second that met the targets"
    ),
    Column(
        "slo_met",
        terminal="met\ntargets",
        markdown="Met the targets",
        html="Requests that met the targets",
        html_group="main",
        format=_share,
    ),
    Column(
        "cost_per_million_output_tokens",
        terminal="cost of\n1M out",
        html="Cost of a million output tokens",
    ),
]


def html_columns(rows: Sequence[StageRow]) -> dict[str, list[Column]]:
    """Returns the columns of each group that apply to any of these stages."""
    groups: dict[str, list[Column]] = {"main": [], "spread": [], "more": []}
    for column in COLUMNS:
        if column.html and any(map(column.applies_to, rows)):
            groups[column.html_group].append(column)
    return groups
