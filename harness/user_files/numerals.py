"""Reads the numbers in a user's file, as programs and spreadsheets in any country write them."""

import math
import re
from collections.abc import Iterable

# By decimal mark. The other mark, a space or an apostrophe may group the digits.
NUMBER_PATTERNS = {
    mark: re.compile(
        rf"(?P<sign>[-+]?)(?=[{mark}]?\d)"
        rf"(?P<whole>\d*|[1-9]\d?\d?(?:[{other} '\u2019\u00a0\u202f]\d{{3}})+(?![eE]))"
        rf"(?:[{mark}](?P<fraction>\d*))?(?P<exponent>[eE][-+]?\d+)?"
    )
    for mark, other in (".,", ",.")
}


def interpretations(value: object) -> dict[str, float]:
    """Returns the finite number that `value` is under each decimal mark that fits it."""
    numbers = {}
    for mark, pattern in NUMBER_PATTERNS.items():
        if found := pattern.fullmatch(str(value).strip()):
            whole = re.sub(r"\D", "", found["whole"])
            text = f"{found['sign']}0{whole}.{found['fraction'] or 0}{found['exponent'] or ''}"
            if math.isfinite(number := float(text)):
                numbers[mark] = number
    return numbers


def decimal_mark(column: Iterable[object]) -> str | None:
    """Returns the decimal mark of the first cell that fits only one, if there is such a cell."""
    fits = (
        interpretations(cell) for cell in column if isinstance(cell, str) and not cell.isdecimal()
    )
    return next((mark for marks in fits if len(marks) == 1 for mark in marks), None)


def read_number(name: str, value: object, mark: str | None = None) -> float:
    """Returns `value` as a number. `mark` decides 1,234 and 1.234. Raises ValueError."""
    if type(value) is float and math.isfinite(value):
        return value
    numbers = interpretations(value)
    if not numbers:
        raise ValueError(f"{name} is {str(value)!r:.60}. Write a number, such as 0.5.")
    if len(set(numbers.values())) == 1:
        return numbers.popitem()[1]
    if mark or "," not in str(value):
        return numbers[mark or "."]
    raise ValueError(f"{name} is {value!r:.60}. Write {numbers['.']:g} or {numbers[',']:g}.")


def whole_number(name: str, value: object, least: int | None = 0, most: int | None = None) -> int:
    """Returns `value` as an integer within the bounds. Raises ValueError."""
    if re.fullmatch(r"-?[0-9]{1,20}", text := str(value).strip()):
        numbers = {int(text)}  # a float would round a long seed
    else:
        marks = interpretations(value)
        is_fraction = not marks.get(".", 0.0).is_integer()  # 1.024 is never taken for 1,024
        numbers = {int(n) for n in marks.values() if n.is_integer() and not is_fraction}
    if len(numbers) != 1 or (least is not None and min(numbers) < least):
        bound = "" if least is None else f" of {least} or more"
        raise ValueError(f"{name} is {value!r:.60}. Write a whole number{bound}, in digits only.")
    if most is not None and max(numbers) > most:
        raise ValueError(f"{name} is {value!r:.60}, and the limit is {most:,}.")
    return numbers.pop()
