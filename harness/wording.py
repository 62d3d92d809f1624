"""The wording of figures and lists, shared by every format."""

import hashlib
import re
from collections.abc import Sequence
from typing import NamedTuple

NOTHING = "–"


class Ratio(NamedTuple):
    part: int
    whole: int

    @property
    def percent(self) -> int:
        """Returns the percentage rounded down, so that 100 always means all."""
        return 100 * self.part // self.whole

    def __str__(self) -> str:
        return f"{self.percent}% ({self.part} of {self.whole})" if self.whole else NOTHING


def percent(share: float | None) -> str:
    return NOTHING if share is None else f"{share:.1%}"


def number(value: float | None) -> str:
    """Formats a number to about three significant figures."""
    if value is None:
        return NOTHING
    if 0 < abs(value) < 1:
        return f"{value:#.2g}"
    decimals = 0 if abs(value) >= 99.95 or value == 0 else 1 if abs(value) >= 9.995 else 2
    return f"{value:,.{decimals}f}"


def listed(names: Sequence[str], most: int = 4) -> str:
    rest = f" and {len(names) - most:,} more" if len(names) > most else ""
    return ", ".join(names[:most]) + rest


def in_words(names: Sequence[str]) -> str:
    return " and ".join(filter(None, [", ".join(names[:-1]), *names[-1:]]))


def slug(name: str) -> str:
    """Returns a form of `name` that is safe in any URL or file name, and unique to it."""
    plain = re.sub(r"[^a-z0-9.]+", "-", name.lower()).strip("-.")[:60]
    if name and plain == name:
        return name
    digest = hashlib.sha256(name.encode(errors="backslashreplace")).hexdigest()[:6]
    return f"{plain}-{digest}".lstrip("-")


def plural(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"
