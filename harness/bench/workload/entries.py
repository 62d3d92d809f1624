"""The entries of a user's JSON or CSV file, each with the place where it stands."""

import csv
import io
import json
import re
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple

from llmconform.providers.errors import SetupError

Entries = Iterator[tuple[str, Any]]  # such as "line 3", and the value there

DELIMITERS = ",;\t|"
HEADER_SEARCH_ROWS = 20
NOT_A_NAME = re.compile(r"[\d.,]+|.*[?!]|.{60,}")
NOT_BLANK = re.compile(r"\S")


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


def field_name(name: str) -> str:
    """`Max Tokens` and `max-tokens` are both `max_tokens`."""
    return "_".join(name.lower().replace("-", " ").split())


def whole_number(name: str, value: object, least: int | None = 0) -> int:
    digits = str(value).strip().removesuffix(".0")
    if re.fullmatch(r"-?[0-9]{1,20}", digits) and (least is None or int(digits) >= least):
        return int(digits)
    bound = "" if least is None else f" of {least} or more"
    raise ValueError(f"{name} is {value!r:.60}. Write a whole number{bound}, in digits only.")


def lines(text: str) -> Iterator[tuple[int, str]]:
    """Those that are not blank. `splitlines` would also break at separators within a line."""
    return ((n, line.strip()) for n, line in enumerate(text.split("\n"), 1) if line.strip())


def is_json(text: str) -> bool:
    """Whether it begins with an object or array that has its lines to itself."""
    text = text.lstrip()
    with suppress(ValueError, RecursionError):
        value, end = json.JSONDecoder().raw_decode(text)
        return isinstance(value, dict | list) and not text[end:].partition("\n")[0].strip()
    return False


def is_conversation(value: object) -> bool:
    return (
        isinstance(value, list)
        and bool(value)
        and all(isinstance(turn, dict) and "role" in turn for turn in value)
    )


def json_entries(text: str, path: str) -> Entries:
    """Takes one value after another, so an array and indented objects work as well as lines."""
    decoder, counted, position, line = json.JSONDecoder(), 0, 0, 1
    while found := NOT_BLANK.search(text, position):
        line += text.count("\n", counted, found.start())
        counted = found.start()
        try:
            value, position = decoder.raw_decode(text, counted)
        except (ValueError, RecursionError) as error:
            cause = getattr(error, "msg", "nested too deeply, or a number too long")
            place = f"{path}, line {getattr(error, 'lineno', line)}"
            raise SetupError(f"{place}: this is not JSON ({cause}).") from error
        if isinstance(value, list) and not is_conversation(value):
            yield from ((f"entry {number}", entry) for number, entry in enumerate(value, 1))
        else:
            yield f"line {line}", value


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
