"""Finds the rows of a table that sum up the others, and are no prompts or requests."""

import math
import re
from statistics import fmean, median

from llmconform.harness.files import tell
from llmconform.harness.user_files.entries import Entries
from llmconform.harness.user_files.numerals import readings
from llmconform.providers.core.jsonvalues import Json

TOTAL_WORDS = "totale?s?|totaal|gesamt(summe)?|razem|celkem|итого|合计|总计|合計|総計|합계"
OTHER_WORDS = "sum|summe|summa|somme|suma|average|avg|mean|median|count|min|max|minimum|maximum"
TOTAL = re.compile(rf"(grand |sub[- ]?)?({TOTAL_WORDS})[\W\d]*(rows|prompts)?\W*", re.IGNORECASE)
SUMMARY = re.compile(
    rf"(\w+[- ]|sub)?({TOTAL_WORDS}|{OTHER_WORDS})( \w+)?[\W\d]*(rows|prompts)?\W*", re.IGNORECASE
)
LONGEST_LABEL = 40  # characters
FEWEST_ROWS = 3  # that must add up to a row without a label; 1 and 2 make 3 by chance


def without_totals(entries: Entries, path: str) -> Entries:
    """Yields the rows of a table but for its totals and averages, which are named on stderr."""
    above: list[Json] = []
    for place, row in entries:
        label = _label(row)
        if label and (TOTAL.fullmatch(label) or _summarises(row, above)):
            tell(f"{path}, {place} is left out as a row of totals: {label!r}.")
        else:
            above.append(row)
            yield place, row
    if len(above) > FEWEST_ROWS and _adds_up(above[-1], above[:-1]):
        tell(f"{path}: the last row is sent, but it looks like a row of totals. If so, remove it.")


def is_summary(cell: object) -> bool:
    """Returns whether a cell is a label such as Total or Average."""
    return isinstance(cell, str) and len(cell) <= LONGEST_LABEL and bool(SUMMARY.fullmatch(cell))


def _label(row: Json) -> str | None:
    """Returns a word such as Total or Average, if the row's other cells are numbers or blank."""
    label = next((cell for cell in row.values() if is_summary(cell)), None)
    if label and all(
        cell == label or not cell.strip("-") or readings(cell) for cell in row.values()
    ):
        return str(label)
    return None


def _summarises(row: Json, above: list[Json]) -> bool:
    return len(above) > 1 and any(
        math.isclose(number, statistic(column), rel_tol=0.02)
        for name in row
        for number in readings(row[name]).values()
        if (column := _column(above, name))
        for statistic in (sum, fmean, median, min, max, len)
    )


def _adds_up(row: Json, above: list[Json]) -> bool:
    numbers = {name: _column([row], name) for name in row}
    sums = [(own[0], sum(_column(above, name))) for name, own in numbers.items() if own]
    return any(number and math.isclose(number, total) for number, total in sums)


def _column(rows: list[Json], name: str) -> list[float]:
    cells = (readings(row.get(name)) for row in rows)
    return [marks.get(".", marks.get(",", 0.0)) for marks in cells if marks]
