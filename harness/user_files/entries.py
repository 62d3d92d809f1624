"""The entries of a user's JSON or CSV file, each with the place where it stands."""

import csv
import io
import re
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from json import JSONDecodeError
from typing import Any, NamedTuple

from llmconform.harness.user_files.records import json_records
from llmconform.harness.wording import plural
from llmconform.providers.core.errors import SetupError
from llmconform.providers.core.jsonvalues import TOO_DEEP, as_dict, load_json

Entries = Iterator[tuple[str, Any]]  # such as "line 3", and the value there

DELIMITERS = ",;\t|"
HEADER_SEARCH_ROWS = 20
NOT_A_NAME = re.compile(r"[\d.,]+|.*[?!]|.{60,}")
PLAIN_NAME = re.compile(r"[a-z][a-z0-9]{0,19}(_[a-z0-9]{1,20}){0,2}")
MOST_TOKENS = 10**7  # in one prompt with its history, or in one reply
MOST_NAMES = 20  # in one remark


class TableHeader(NamedTuple):
    line: int
    delimiter: str
    names: list[str]


@contextmanager
def located(path: str, place: str) -> Iterator[None]:
    """Turns a ValueError about an entry into a message with its file and place."""
    try:
        yield
    except ValueError as error:
        raise SetupError(f"{path}, {place}: {error}") from error
    except RecursionError:  # from JSON that a string held
        raise SetupError(f"{path}, {place}: a value is {TOO_DEEP}, which is the limit.") from None


def field_name(name: str) -> str:
    """`Max Tokens` and `max-tokens` are both `max_tokens`."""
    return "_".join(name.lower().replace("-", " ").split())


def field_list(names: Collection[str]) -> str:
    """Returns the names for a remark, which is published, so only those that look like names."""
    shown = [name for name in names if PLAIN_NAME.fullmatch(name)][:MOST_NAMES]
    hidden = len(names) - len(shown)
    return ", ".join([*shown, plural(hidden, "other")] if hidden else shown)


def lines(text: str) -> Iterator[tuple[int, str]]:
    """Those that are not blank. `splitlines` would also break at separators within a line."""
    return ((n, line.strip()) for n, line in enumerate(text.split("\n"), 1) if line.strip())


def is_json(text: str) -> bool:
    """Returns whether it begins with an object or array that has its lines to itself."""
    if not re.match(r"\s*[\[{]", text):
        return False
    first = next(json_records(_with_ends(text), lambda _: True))
    return first.problem is None or TOO_DEEP in first.problem


def is_conversation(value: object) -> bool:
    return (
        isinstance(value, list)
        and bool(value)
        and all("role" in turn or {"from", "value"} <= turn.keys() for turn in map(as_dict, value))
    )


def json_entries(text: str, path: str) -> Entries:
    """Yields each record with its place. The first that is not JSON stops the command."""
    text = text.rstrip()
    pieces = [text] if text.startswith("[") else _with_ends(text)  # an array may be a gigabyte
    for place, value, problem in json_records(pieces, is_conversation):
        if problem:
            raise SetupError(f"{path}, {place}: {problem}")
        yield place, value


def _with_ends(text: str) -> Iterator[str]:
    return (line[0] for line in re.finditer(r".*\n|.+", text))


def json_cell(name: str, value: Any) -> Any:
    """Returns a list or an object that may be written as text, as in a table. Raises ValueError."""
    try:
        return load_json(value) if isinstance(value, str) else value
    except ValueError as error:
        cause = (
            "Write it as JSON" if isinstance(error, JSONDecodeError) else str(error).capitalize()
        )
        raise ValueError(f"{name} is {value!r:.60}. {cause}.") from None


def find_header(text: str, wanted: Collection[str]) -> TableHeader | None:
    """The first line that names one of the `wanted` columns, unless it is a title above that."""
    found = []
    for number, line in enumerate(text.split("\n", HEADER_SEARCH_ROWS)[:HEADER_SEARCH_ROWS], 1):
        for delimiter in DELIMITERS:
            cells = next(
                csv.reader([line[:10_000]], delimiter=delimiter, skipinitialspace=True), []
            )
            names = [field_name(cell) for cell in cells]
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
    """Each row as a dict, without blank rows and repeats of the header."""
    names, body = header.names, "".join(text.split("\n", header.line)[header.line :])
    rows: Iterator[tuple[int, list[str]]]
    for name in (name for name in names if name and names.count(name) > 1):
        raise SetupError(f"{path}, line {header.line}: two columns are named {name!r}.")
    if len(names) == 1 and not (body.startswith('"') or '\n"' in body):  # commas and all
        rows = ((header.line + number, [line]) for number, line in lines(body))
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
    as_typed = header.delimiter == "\t" and not _is_quoted_soundly(body)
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


def _is_quoted_soundly(body: str) -> bool:
    try:
        rows = list(csv.reader(io.StringIO(body), delimiter="\t", strict=True))
    except csv.Error:
        return False
    return not any(re.search(r"\n\d+\t", cell) for row in rows for cell in row)  # a swallowed row
