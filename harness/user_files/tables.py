"""Reads a user's CSV or TSV table, and numbers as spreadsheets in any country write them."""

import csv
import io
import math
import re
from collections.abc import Collection, Iterable, Iterator
from statistics import fmean, median
from typing import NamedTuple

from llmconform.harness.files import print_notice
from llmconform.harness.user_files.entries import Entries, field_name, nonblank_lines
from llmconform.providers.core.errors import SetupError
from llmconform.providers.core.jsonvalues import Json

DELIMITERS = ",;\t|"
HEADER_SEARCH_ROWS = 20
NOT_A_NAME = re.compile(r"[\d.,]+|.*[?!]|.{60,}")

TOTAL_WORDS = "totale?s?|totaal|gesamt(summe)?|razem|celkem|итого|合计|总计|合計|総計|합계"
OTHER_WORDS = "sum|summe|summa|somme|suma|average|avg|mean|median|count|min|max|minimum|maximum"
TOTAL = re.compile(rf"(grand |sub[- ]?)?({TOTAL_WORDS})[\W\d]*(rows|prompts)?\W*", re.IGNORECASE)
SUMMARY = re.compile(
    rf"(\w+[- ]|sub)?({TOTAL_WORDS}|{OTHER_WORDS})( \w+)?[\W\d]*(rows|prompts)?\W*", re.IGNORECASE
)
MAX_LABEL_LENGTH = 40  # characters
MIN_SUMMED_ROWS = 3  # that must add up to a row without a label; 1 and 2 make 3 by chance

# By decimal mark. The other mark, a space or an apostrophe may group the digits.
NUMBER_PATTERNS = {
    mark: re.compile(
        rf"(?P<sign>[-+]?)(?=[{mark}]?\d)"
        rf"(?P<whole>\d*|[1-9]\d?\d?(?:[{other} '\u2019\u00a0\u202f]\d{{3}})+(?![eE]))"
        rf"(?:[{mark}](?P<fraction>\d*))?(?P<exponent>[eE][-+]?\d+)?"
    )
    for mark, other in (".,", ",.")
}


class TableHeader(NamedTuple):
    line: int
    delimiter: str
    names: list[str]


def find_header(text: str, wanted: Collection[str]) -> TableHeader | None:
    """Returns the first line that names a `wanted` column, unless it is a title above that."""
    found = []
    for number, line in enumerate(text.split("\n", HEADER_SEARCH_ROWS)[:HEADER_SEARCH_ROWS], 1):
        for delimiter in DELIMITERS:
            reader = csv.reader([line[:10_000]], delimiter=delimiter, skipinitialspace=True)
            names = [field_name(cell) for cell in next(reader, [])]
            if set(names) & set(wanted) and not any(map(NOT_A_NAME.fullmatch, names)):
                found.append(TableHeader(number, delimiter, names))
                break
    if len(found) > 1 and _is_title(found[0], found[1]):
        return found[1]
    return found[0] if found else None


def _is_title(upper: TableHeader, lower: TableHeader) -> bool:
    words, columns = (list(filter(None, header.names)) for header in (upper, lower))
    is_terse = all(name.count("_") < 2 for name in columns)  # unlike a sentence with commas
    return len(words) == 1 and (words[0].endswith("s") or (len(columns) > 1 and is_terse))


def table_entries(text: str, header: TableHeader, path: str) -> Entries:
    """Yields each row as a dict, without blank rows and repeats of the header."""
    names, body = header.names, "".join(text.split("\n", header.line)[header.line :])
    rows: Iterator[tuple[int, list[str]]]
    if repeated := [name for name in names if name and names.count(name) > 1]:
        raise SetupError(f"{path}, line {header.line}: two columns are named {repeated[0]!r}.")
    if len(names) == 1 and not (body.startswith('"') or '\n"' in body):  # commas and all
        rows = ((header.line + number, [line]) for number, line in nonblank_lines(body))
    else:
        rows = _rows(body, header, path)
    for line, cells in rows:
        cells = [cell.strip() for cell in cells]
        if any(cells[len(names) :]):
            raise SetupError(
                f"{path}, line {line}: there are more cells than the header has. "
                f"Put quotes around a cell that holds {header.delimiter!r}."
            )
        if any(cells) and (len(names) == 1 or list(map(field_name, cells)) != names):
            yield f"line {line}", dict(zip(names, cells, strict=False))


def _rows(body: str, header: TableHeader, path: str) -> Iterator[tuple[int, list[str]]]:
    csv.field_size_limit(max(csv.field_size_limit(), len(body)))
    # A spreadsheet quotes cells between tabs too, but most programs write them as they are.
    as_typed = header.delimiter == "\t" and not _has_valid_quoting(body)
    reader = csv.reader(
        io.StringIO(body),
        delimiter=header.delimiter,
        quoting=csv.QUOTE_NONE if as_typed else csv.QUOTE_MINIMAL,
        skipinitialspace=True,
        strict=True,
    )
    line = header.line + 1
    try:
        for cells in reader:
            yield line, cells
            line = header.line + reader.line_num + 1
    except csv.Error as error:
        raise SetupError(
            f"{path}, line {line}: a quote is never closed, or text follows its close. Put quotes "
            "around the whole cell, and double those within it."
        ) from error


def _has_valid_quoting(body: str) -> bool:
    try:
        rows = list(csv.reader(io.StringIO(body), delimiter="\t", strict=True))
    except csv.Error:
        return False
    return not any(re.search(r"\n\d+\t", cell) for row in rows for cell in row)  # a swallowed row


def without_totals(entries: Entries, path: str) -> Entries:
    """Yields the rows of a table but for its totals and averages, which are named on stderr."""
    above: list[Json] = []
    for place, row in entries:
        label = _label(row)
        if label and (TOTAL.fullmatch(label) or _summarises(row, above)):
            print_notice(f"{path}, {place} is left out as a row of totals: {label!r}.")
        else:
            above.append(row)
            yield place, row
    if len(above) > MIN_SUMMED_ROWS and _adds_up(above[-1], above[:-1]):
        print_notice(
            f"{path}: the last row is sent, but it looks like a row of totals. If so, remove it."
        )


def is_summary(cell: object) -> bool:
    """Returns whether a cell is a label such as Total or Average."""
    return isinstance(cell, str) and len(cell) <= MAX_LABEL_LENGTH and bool(SUMMARY.fullmatch(cell))


def _label(row: Json) -> str | None:
    """Returns a word such as Total or Average, if the row's other cells are numbers or blank."""
    label = next((cell for cell in row.values() if is_summary(cell)), None)
    others = (cell for cell in row.values() if cell != label and cell.strip("-"))
    return label if label and all(map(interpretations, others)) else None


def _summarises(row: Json, above: list[Json]) -> bool:
    return len(above) > 1 and any(
        math.isclose(number, statistic(column), rel_tol=0.02)
        for name in row
        for number in interpretations(row[name]).values()
        if (column := _column(above, name))
        for statistic in (sum, fmean, median, min, max, len)
    )


def _adds_up(row: Json, above: list[Json]) -> bool:
    numbers = {name: _column([row], name) for name in row}
    sums = [(own[0], sum(_column(above, name))) for name, own in numbers.items() if own]
    return any(number and math.isclose(number, total) for number, total in sums)


def _column(rows: list[Json], name: str) -> list[float]:
    cells = (interpretations(row.get(name)) for row in rows)
    return [marks.get(".", marks.get(",", 0.0)) for marks in cells if marks]


# Numbers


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
