"""Writes the remarks on how to read a stage's figures. None of them makes the stage invalid."""

from collections.abc import Iterator

from llmconform.harness.bench.measure.analyzer import StageTotals
from llmconform.harness.bench.workload.plan import Price, WorkerLoad
from llmconform.harness.bench.workload.requests import Workload
from llmconform.harness.bench.workload.text import corpus_of
from llmconform.harness.store.run import TargetInfo
from llmconform.harness.store.stages import StageRow
from llmconform.harness.verdict.compare_speed import LENGTH_TOLERANCE

# The flag without which an engine leaves cached tokens out of its usage.
CACHE_FLAGS = {"vLLM": "--enable-prompt-tokens-details", "SGLang": "--enable-cache-report"}


def notes(
    row: StageRow, stage: WorkerLoad, totals: StageTotals, target: TargetInfo, price: Price | None
) -> Iterator[str]:
    yield from stage.workload.remarks
    yield from _load_notes(row, stage, totals)
    yield from _length_notes(row, stage.workload)
    if overcounted := totals.counts["overcounted"]:
        yield (
            f"{overcounted:,} of the replies were counted far more tokens than they showed, as "
            "when a model thinks unseen or goes on past its end. Their tokens a second count those."
        )
    if withheld := int(sum(totals.samples.served_values("tpot_withheld"))):
        yield (
            f"{withheld:,} of the replies have no time per token, since the provider does not say "
            "how many of their tokens it showed."
        )
    if any(totals.samples.served_values("tokens_only_in_total")):
        yield "Only `total_tokens` has the thinking, so it counts in the cost and in no rate."
    yield from _cache_notes(row, stage.workload, totals, target)
    is_unpriced = price and price.input and price.written is None
    if is_unpriced and any(totals.samples.served_values("cache_write_tokens")):
        yield "Cache writes are priced as other input. If they cost more, add written=P to --price."


def _load_notes(row: StageRow, stage: WorkerLoad, totals: StageTotals) -> Iterator[str]:
    if stage.load.cancel:
        yield f"The client hung up on {row['cancelled']:,} more requests, which are not measured."
    if stage.workload.multi_turn and row["failed"]:
        yield "A conversation ends at a request that is not served."
    if throttled := totals.throttled:
        yield f"{throttled:,} of the requests met a rate limit or overload. None was sent again."
    streams = None if stage.workload.multi_turn else row["concurrency"]  # a user may be thinking
    if streams and row["requests"] >= streams > row["peak_concurrency"]:
        yield f"At most {row['peak_concurrency']:,} of the requests were in flight at once."
    if resent := totals.counts["resent"]:
        yield f"{resent:,} of the requests found the connection closed and took a new one."
    if row["rate"] and (slow := totals.counts["slow_connections"]):
        yield f"{slow:,} of the requests waited for a connection, which counts in their timings."


def _length_notes(row: StageRow, workload: Workload) -> Iterator[str]:
    made, asked = row["output_tokens"], row["asked_output_tokens"]
    if row["tokens_estimated"]:
        yield "The provider sent no usable token counts, so tokens are estimates."
    is_whole = not workload.trace or len(workload.trace.rows) == row["requests"] - row["failed"]
    if (extra := workload.capabilities.thinking_tokens) and workload.constrained:
        yield f"The model thinks, so each limit was raised by {extra:,} tokens."
    elif extra:
        yield (
            f"The model thinks unseen, so each limit was raised by "
            f"{extra:,} tokens, and the wait for the first token includes the thinking."
        )
    elif made and is_whole and workload.kind in ("text", "completions", "trace"):
        shortest, longest = workload.output_tokens
        least, most = shortest * (1 - LENGTH_TOLERANCE), longest * (1 + LENGTH_TOLERANCE)
        if not least - 0.5 < made < most + 0.5:
            yield f"Replies averaged {made:,.0f} tokens, where {asked:,} were asked for."
            if workload.forced and made < least:
                yield "The server takes `ignore_eos` in this API, but lets replies end early."
    if _came_at_once(row):
        yield "Each reply came at once, as through a buffer, so the time per token means little."


def _cache_notes(
    row: StageRow, workload: Workload, totals: StageTotals, target: TargetInfo
) -> Iterator[str]:
    if workload.file_entries and workload.offset + totals.next_index > workload.file_entries:
        yield "Prompts were sent more than once, so a prefix cache may have shortened the timings."
    is_intended = workload.shared_prefix or workload.multi_turn or workload.trace
    if not is_intended and (row["cached_share"] or 0) > 0.5:
        yield "The provider says that most of each prompt came from its cache."
    if row["ideal_cached_share"] and row["cached_share"] is None:
        yield "The provider does not count cached tokens, so only the timings can show its cache."
        if flag := CACHE_FLAGS.get(engine := target.deployment.get("engine", "")):
            yield f"{engine} counts them if it is started with {flag}."
    elif row["ideal_cached_share"] and not row["cached_share"]:
        if workload.cache_mark:
            yield (
                "Nothing came from the cache, though the prompts were marked for it. Hosted "
                "providers cache no prefix below 1,024 tokens, or 4,096 for some models."
            )
        else:
            yield "No prompt was marked for caching, and some providers cache only up to a mark."
    if workload.text and workload.input_tokens.high > corpus_of(workload.text).size:
        yield "Prompts are longer than the text, so they repeat it. Give a longer one to --text."


def _came_at_once(row: StageRow) -> bool:
    first, last = row["ttft_ms"]["p50"] or 0, row["latency_ms"]["p50"] or 0
    is_long = (row["output_tokens"] or 0) >= 20 and first > 50
    return is_long and last - first < 0.01 * first
