"""Starts the metronome, and compares what a benchmark measured with what it really did."""

import json
import subprocess
import sys
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager
from http.client import HTTPConnection
from typing import Any, NamedTuple
from urllib.parse import urlsplit

from llmconform.harness.stats import Spread, spread
from llmconform.providers.core.errors import SetupError


class TimingErrors(NamedTuple):
    """The differences, in either direction, between each request's figures and the true ones."""

    ttft_ms: Spread
    tpot_percent: Spread


@contextmanager
def running_metronome(
    ttft_ms: float, tpot_ms: float, prefill_ms: float = 0, cache_tokens: int = 0
) -> Iterator[str]:
    """Runs the metronome in a process of its own, and gives its base URL."""
    timing = ["--ttft-ms", str(ttft_ms), "--tpot-ms", str(tpot_ms)]
    timing += ["--prefill-ms", str(prefill_ms), "--cache-tokens", str(cache_tokens)]
    command = [sys.executable, "-m", "llmconform.harness.bench.calibration.metronome", *timing]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            if not (url := process.stdout and process.stdout.readline().strip()):
                raise SetupError("The metronome did not start.")
            yield url
        finally:
            process.kill()


def fetch_truth(url: str) -> dict[str, Any]:
    """Returns the true timings of the replies that the metronome sent since it was last asked."""
    with closing(HTTPConnection(urlsplit(url).netloc, timeout=30)) as connection:
        connection.request("GET", "/truth")
        truth: dict[str, Any] = json.load(connection.getresponse())
    return truth


def timing_errors(samples: Iterable[dict[str, Any]], truth: dict[str, Any]) -> TimingErrors:
    pairs = [(row, truth["replies"][row["reply_id"]]) for row in samples if not row["error"]]
    return TimingErrors(
        spread(abs(row["ttft_ms"] - real["ttft_ms"]) for row, real in pairs),
        spread(abs(row["tpot_ms"] / real["tpot_ms"] - 1) * 100 for row, real in pairs),
    )
