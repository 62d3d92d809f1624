"""The self-checks: why a stage's figures cannot be trusted, or should be read with care."""

from collections.abc import Iterator, Sequence
from statistics import median_low

from llmconform.harness.bench.load.driver import ClientCost, WorkerLoad
from llmconform.harness.bench.measure.ledger import Ledger
from llmconform.harness.bench.workload.requests import Workload
from llmconform.harness.bench.workload.text import corpus_of
from llmconform.harness.compare.lengths import LENGTH_TOLERANCE
from llmconform.harness.reply.failures import THROTTLE_CAUSES
from llmconform.harness.store.stages import StageRow, mostly_served
from llmconform.providers.core.jsonvalues import as_int

LEAST_LAG_LIMIT_MS = 10
LAG_SHARE_OF_TTFT = 0.1
IDLE_SHARE_OF_LATENCY, LEAST_IDLE_LIMIT_MS = 0.05, 2
BUSIEST = 0.9
# A server's gauge lags, so it may still count some requests that have ended.
LEAST_SPARE_REQUESTS = 1
SPARE_SHARE = 0.25
ADVICE = "Add --processes or --ray, or use a quieter machine."


def load_problems(row: StageRow) -> Iterator[str]:
    if row["failed"] == row["requests"]:
        yield "No request succeeded."
    elif not mostly_served(row):
        yield "Too few requests succeeded to speak for the rest."
    elif row["concurrency"] and _begun(row) < row["concurrency"]:
        yield f"There were fewer requests or conversations than the {row['concurrency']:,} streams."


def _begun(row: StageRow) -> int:
    turns = row["turns"]
    served = turns[0]["requests"] if turns else row["requests"] - row["failed"]
    return served + row["failed"] + row["cancelled"]


def client_problems(
    row: StageRow, max_lag_ms: float | None, efforts: Sequence[ClientCost] = ()
) -> Iterator[str]:
    """The signs that the client, and not the server, set the pace."""
    client = row["client"]
    first_output = row["ttft_ms"]["p50"] or row["latency_ms"]["p50"] or 0
    limit = max_lag_ms or max(LEAST_LAG_LIMIT_MS, LAG_SHARE_OF_TTFT * first_output)
    idle_limit = max_lag_ms or max(
        LEAST_IDLE_LIMIT_MS, IDLE_SHARE_OF_LATENCY * (row["latency_ms"]["mean"] or 0)
    )
    read_lag, send_lag = client["lag_ms"]["p99"] or 0, client["send_lag_ms"]
    signs = []
    if read_lag > limit:
        signs.append(f"it ran {read_lag:,.0f} ms late at p99 (the limit is {limit:,.3g})")
    if row["rate"] and (send_lag["p99"] or 0) > limit:
        signs.append(f"it sent requests {send_lag['p99']:,.0f} ms behind schedule at p99")
    if row["concurrency"] and (send_lag["mean"] or 0) > idle_limit:
        signs.append(f"each stream waited {send_lag['mean']:,.0f} ms for its next request")
    if client["cpu_share"] > BUSIEST and row["seconds"] > 1:
        signs.append(f"it used {client['cpu_share']:.0%} of a core")
    if any(effort.outran_judging for effort in efforts):
        signs.append("requests had to wait for earlier replies to be judged")
    if any(effort.out_of_files for effort in efforts):
        signs.append("requests had to wait for a connection, since `ulimit -n` allows no more")
    if signs:
        yield f"The client was the bottleneck: {'; '.join(signs)}. {ADVICE}"


def other_users(
    row: StageRow, share: WorkerLoad, scrapes: Sequence[tuple[float, dict[str, float]]]
) -> Iterator[str]:
    """Yields a problem if the server's own metrics mostly showed more requests than we sent."""
    began, ended = row["started"], row["started"] + row["seconds"]
    busy = [
        values["running"] + values.get("waiting", 0)
        for moment, values in scrapes
        if began <= moment <= ended and "running" in values
    ]
    if not busy or share.load.cancel:  # a server may go on with a request that we left
        return
    # A server counts each input of a batch, and each choice, as a request.
    choices = (as_int(prompt.get("n")) or 1 for prompt in share.workload.prompts)
    ours = row["peak_concurrency"] * max(share.workload.batch, *choices, 1)
    if (theirs := median_low(busy)) > ours + max(LEAST_SPARE_REQUESTS, SPARE_SHARE * ours):
        yield (
            f"Others were using the server: its metrics showed {theirs:,.0f} requests running or "
            f"waiting, and at most {ours:,} were ours."
        )


def notes(row: StageRow, share: WorkerLoad, ledger: Ledger) -> Iterator[str]:
    yield from share.workload.remarks
    yield from _load_notes(row, share, ledger)
    yield from _length_notes(row, share.workload)
    if overcounted := ledger.counts["overcounted"]:
        yield (
            f"{overcounted:,} of the replies were counted far more tokens than they showed, as "
            "when a model goes on past its end. Their tokens a second may be too high."
        )
    yield from _cache_notes(row, share.workload, ledger)


def _load_notes(row: StageRow, share: WorkerLoad, ledger: Ledger) -> Iterator[str]:
    converses = share.workload.dialogue is not None
    if share.load.cancel:
        yield f"The client hung up on {row['cancelled']:,} more requests, which are not measured."
    if converses and row["failed"]:
        yield "A conversation ends at a request that is not served."
    if limited := sum(ledger.causes[cause] for cause in THROTTLE_CAUSES):
        yield f"{limited:,} of the requests met a rate limit or overload. None was sent again."
    streams = None if converses else row["concurrency"]  # a user may be thinking
    if streams and row["requests"] >= streams > row["peak_concurrency"]:
        yield f"At most {row['peak_concurrency']:,} of the requests were in flight at once."
    if resent := ledger.counts["resent"]:
        yield f"{resent:,} of the requests found their connection closed and took a new one."
    if row["rate"] and (slow := ledger.counts["slow_connections"]):
        yield f"{slow:,} of the requests waited for a connection, which counts in their timings."


def _length_notes(row: StageRow, workload: Workload) -> Iterator[str]:
    made, asked = row["output_tokens"], row["asked_output_tokens"]
    if row["tokens_estimated"]:
        yield "The provider sent no usable token counts, so tokens are estimates."
    is_whole = not workload.trace or len(workload.trace.rows) == row["requests"] - row["failed"]
    if workload.capabilities.thinking_tokens:
        yield (
            f"The model thinks unseen, so each limit was raised by "
            f"{workload.capabilities.thinking_tokens:,} tokens and TTFT includes the thinking."
        )
    elif made and is_whole and workload.kind in ("text", "completions", "trace"):
        shortest, longest = workload.output_tokens
        if (
            not shortest * (1 - LENGTH_TOLERANCE) - 0.5
            < made
            < longest * (1 + LENGTH_TOLERANCE) + 0.5
        ):
            yield f"Replies averaged {made:,.0f} tokens, where {asked:,} were asked for."
    if _came_at_once(row):
        yield "Each reply came all at once, as through a buffer, so its TPOT means little."


def _cache_notes(row: StageRow, workload: Workload, ledger: Ledger) -> Iterator[str]:
    if workload.given and workload.first + ledger.next_index > workload.given:
        yield "Prompts were sent more than once, so a prefix cache may have flattered TTFT."
    is_meant = workload.shared_prefix or workload.dialogue or workload.trace
    if not is_meant and (row["cached_share"] or 0) > 0.5:
        yield "The provider says that most of each prompt came from its cache."
    if row["ideal_cached_share"] and row["cached_share"] is None:
        yield "The provider does not count cached tokens, so only TTFT can show its cache."
    if workload.text and workload.input_tokens.high > corpus_of(workload.text).size:
        yield "Prompts are longer than the text, so they repeat it. Give a longer one to --text."


def _came_at_once(row: StageRow) -> bool:
    first, last = row["ttft_ms"]["p50"] or 0, row["latency_ms"]["p50"] or 0
    is_long = (row["output_tokens"] or 0) >= 20 and first > 50
    return is_long and last - first < 0.01 * first
