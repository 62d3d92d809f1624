"""The ranges and units that describe a workload. `--help` imports them, so they stay light."""

from typing import NamedTuple

# Each unit of a trace's timestamps has its name, and how many make a second.
TIME_UNITS = {
    "s": ("seconds", 1),
    "ms": ("milliseconds", 10**3),
    "us": ("microseconds", 10**6),
    "ns": ("nanoseconds", 10**9),
}


class Length(NamedTuple):
    """A number of tokens, drawn evenly between two bounds."""

    low: int
    high: int

    @property
    def mean(self) -> int:
        return (self.low + self.high) // 2

    def __str__(self) -> str:
        return str(self.low) if self.low == self.high else f"{self.low}-{self.high}"
