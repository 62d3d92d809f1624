"""Parses the values of options. The parsers of single values are argparse `type` functions."""

import math
from argparse import ArgumentTypeError
from collections.abc import Callable, Collection, Iterable
from contextlib import suppress
from typing import TypeVar

from llmconform.providers.core.errors import SetupError, suggestion

T = TypeVar("T")
ALL = "all"  # in place of a list of APIs or clients
SECONDS_IN = {"s": 1, "m": 60, "h": 3600}
HIGHEST_PORT = 65535


def whole_number(text: str) -> int:
    return count(text, least=0)


def count(text: str, least: int = 1, most: int | None = None) -> int:
    if not text.strip().isdecimal() or int(text) < least:
        bound = f" of {least} or more" if least else ""
        raise ArgumentTypeError(f"{text!r} is not a whole number{bound}")
    if most is not None and int(text) > most:
        raise ArgumentTypeError(f"{text!r} is more than {most:,}, which is the limit")
    return int(text)


def port(text: str, least: int = 1) -> int:
    if not (text.isdecimal() and least <= int(text) <= HIGHEST_PORT):
        raise ArgumentTypeError(f"{text!r} is not a port from {least} to {HIGHEST_PORT}")
    return int(text)


def amount(text: str, *, zero: bool = False) -> float:
    """Parses a finite number above 0, or from 0 up if `zero` is set."""
    try:
        value = float(text)
    except ValueError:
        value = math.nan
    if not math.isfinite(value) or value < 0 or (value == 0 and not zero):
        raise ArgumentTypeError(f"{text!r} is not a number {'from 0 up' if zero else 'above 0'}")
    return value


def seconds(text: str, *, zero: bool = False) -> float:
    """Parses a duration such as `90`, `90s`, `2m` or `1h`."""
    number, unit = (text[:-1], text[-1]) if text[-1:] in SECONDS_IN else (text, "s")
    with suppress(ArgumentTypeError):
        if math.isfinite(total := amount(number, zero=zero) * SECONDS_IN[unit]):
            return total
    least = "" if zero else " above 0"
    raise ArgumentTypeError(f"{text!r} is not a number of seconds{least}, such as 90 or 2m")


def delay(text: str) -> float:
    """Parses a duration that may be 0."""
    return seconds(text, zero=True)


def several(parse: Callable[[str], T]) -> Callable[[str], list[T]]:
    """Returns a parser for a list of what `parse` reads, with commas between and no repeats."""
    return lambda text: list(dict.fromkeys(parse(part.strip()) for part in text.split(",")))


def split_names(values: Iterable[str]) -> list[str]:
    """Returns the names in an option that may be repeated or hold commas."""
    return [name.strip() for value in values for name in value.split(",") if name.strip()]


def names_or_all(values: Iterable[str], known: Collection[str], noun: str, flag: str) -> list[str]:
    """Returns an option's names in lower case. Raises SetupError unless each is known or `all`."""
    names = [name.lower() for name in split_names(values)]
    for name in names:
        if name not in (*known, ALL):
            hint = suggestion(name, known) or f" Use {', '.join(known)} or {ALL}."
            raise SetupError(f"Unknown {noun} {name!r} in {flag}.{hint}")
    return names
