"""A stage's requests as columns of numbers, in which a million of them take about 100 MB."""

from array import array
from collections import Counter
from collections.abc import Iterator, Mapping
from itertools import compress, filterfalse
from math import isnan, nan
from typing import Any

COLUMNS = (
    *("start_s", "end_s", "send_lag_ms", "ttft_ms", "first_answer_ms", "tpot_ms", "latency_ms"),
    *("input_tokens", "output_tokens", "cached_tokens", "ideal_cached_tokens", "turn"),
)
CANCELLED = "cancelled"  # the `error` of a request that the client gave up, which is no failure


class SampleTable:
    """Rows of the `samples` table, in the order in which they ended. A missing figure is NaN."""

    def __init__(self) -> None:
        self._columns = {name: array("d") for name in COLUMNS}
        self._is_served = bytearray()
        self._failed_rows = array("L")
        self.errors = Counter[str]()
        self.cancelled = 0
        self.tokens_estimated = False

    def add(self, row: Mapping[str, Any]) -> None:
        for name, column in self._columns.items():
            value = row[name]
            column.append(nan if value is None else value)
        self._is_served.append(not row["error"])
        self.tokens_estimated |= row["tokens_estimated"]
        if row["error"] == CANCELLED:
            self.cancelled += 1
        elif row["error"]:
            self.errors[row["error"]] += 1
            self._failed_rows.append(len(self) - 1)

    def __len__(self) -> int:
        return len(self._is_served)

    @property
    def served_count(self) -> int:
        return self._is_served.count(1)

    def served_rows(self) -> Iterator[int]:
        return compress(range(len(self)), self._is_served)

    def failed_rows(self) -> Iterator[int]:
        return iter(self._failed_rows)

    def every(self, column: str) -> "array[float]":
        return self._columns[column]

    def served(self, *columns: str) -> Iterator[tuple[float, ...]]:
        """These columns of each request that succeeded."""
        return compress(zip(*map(self.every, columns), strict=True), self._is_served)

    def known(self, column: str) -> Iterator[float]:
        """Its values among the requests that succeeded."""
        return filterfalse(isnan, compress(self.every(column), self._is_served))

    def in_order(self, column: str) -> list[float]:
        """The same, in the order sent."""
        order = sorted(self.served_rows(), key=self.every("start_s").__getitem__)
        return list(filterfalse(isnan, map(self.every(column).__getitem__, order)))
