"""Follows a server's Prometheus metrics during a stage, and sets them beside our own figures."""

import math
import re
import threading
import urllib.request
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from http.client import HTTPException
from operator import itemgetter
from statistics import fmean
from time import time

from llmconform.harness.store.stages import SliceFigures
from llmconform.providers.config.urls import proxy_for
from llmconform.providers.core.errors import SetupError, suggestion

# Ours, and then the names in vLLM, SGLang, llama.cpp and TGI.
KNOWN = {
    "running": (
        *("vllm:num_requests_running", "sglang:num_running_reqs"),
        *("llamacpp:requests_processing", "tgi_batch_current_size"),
    ),
    "waiting": (
        *("vllm:num_requests_waiting", "sglang:num_queue_reqs"),
        *("llamacpp:requests_deferred", "tgi_queue_size"),
    ),
    "cache_usage": (
        *("vllm:kv_cache_usage_perc", "vllm:gpu_cache_usage_perc", "sglang:token_usage"),
        "llamacpp:kv_cache_usage_ratio",
    ),
    "cache_hits_total": ("vllm:prefix_cache_hits_total", "sglang:cached_tokens_total"),
    "preemptions_total": ("vllm:num_preemptions_total",),
}
AVERAGED = ("cache_usage",)  # over a metric's label sets; the others are summed
SERIES = re.compile(r"^([A-Za-z_:][\w:]*)(?:\{.*\})?[ \t]+(\S+)", re.MULTILINE)
EVERY_SECONDS, TIMEOUT, MOST_BYTES = 0.5, 2, 2**23

Scrape = tuple[float, dict[str, float]]  # Unix time, and each value


class ServerMetrics:
    def __init__(self, url: str, more: Sequence[str] = ()) -> None:
        """Scrapes once, so that a wrong address or name is found before any load."""
        self._url = url
        self._names = {name: ours for ours, names in KNOWN.items() for name in names}
        self._names |= {name: name for name in more}
        proxies = dict.fromkeys(("http", "https"), proxy) if (proxy := proxy_for(url)) else {}
        self._opener = urllib.request.build_opener(urllib.request.ProxyHandler(proxies))
        try:
            offered = {name for name, _ in SERIES.findall(self._fetch())}
        except (OSError, ValueError, HTTPException) as error:
            raise SetupError(
                f"Cannot read --metrics: {getattr(error, 'reason', error)}."
            ) from error
        for name in (name for name in more if name not in offered):
            raise SetupError(f"The server has no metric {name}.{suggestion(name, offered)}")
        if offered.isdisjoint(self._names):
            raise SetupError("--metrics shows no metric that is known. Name some with --metric.")

    @contextmanager
    def followed(self) -> Iterator[list[Scrape]]:
        """A scrape that fails leaves a gap."""
        scrapes: list[Scrape] = []
        ending = threading.Event()

        def follow() -> None:
            while not ending.is_set():
                with suppress(OSError, ValueError, HTTPException):
                    scrapes.append((time(), self._values(self._fetch())))
                ending.wait(EVERY_SECONDS)

        threading.Thread(target=follow, daemon=True).start()
        try:
            yield scrapes
        finally:
            ending.set()

    def _fetch(self) -> str:
        with self._opener.open(self._url, timeout=TIMEOUT) as response:
            return str(response.read(MOST_BYTES).decode(errors="replace"))

    def _values(self, text: str) -> dict[str, float]:
        found = defaultdict(list)
        for series in SERIES.finditer(text):
            if series[1] in self._names and math.isfinite(value := float(series[2])):
                found[self._names[series[1]]].append(value)
        return {name: (fmean if name in AVERAGED else sum)(found[name]) for name in found}


def add_to_slices(slices: list[SliceFigures], scrapes: list[Scrape], started: float) -> None:
    """A gauge gives its mean in each slice, and a counter its rise in a second."""
    seen: defaultdict[tuple[int, str], list[float]] = defaultdict(list)
    for (earlier, before), (moment, values) in zip(scrapes[:1] + scrapes, scrapes, strict=False):
        number = bisect_right(slices, moment - started, key=itemgetter("start_s")) - 1
        if number < 0 or moment - started > slices[-1]["start_s"] + slices[-1]["seconds"]:
            continue
        for name, value in values.items():
            if not name.endswith("_total"):
                seen[number, name].append(value)
            elif moment > earlier and value >= before.get(name, math.inf):  # else it restarted
                rise = (value - before[name]) / (moment - earlier)
                seen[number, name.removesuffix("total") + "per_s"].append(rise)
    for (number, name), found in seen.items():
        slices[number]["server"][name] = round(fmean(found), 4)
