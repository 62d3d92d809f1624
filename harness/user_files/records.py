"""Reads the JSON records of a user's file: JSON Lines, indented values, or arrays of them."""

import json
import re
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

from llmconform.providers.core.jsonvalues import MAX_DEPTH, TOO_DEEP, is_too_deep, parse_json

# Files that were joined have a byte order mark at each seam. DOS ends a file with 0x1A.
PADDING = " \t\n\ufeff\x1a\0"
GAP = re.compile(f"[{PADDING}]*")
UNDECODED = re.compile("[\udc80-\udcff]")
DECODER = json.JSONDecoder()


class JsonRecord(NamedTuple):
    place: str  # such as "line 3"
    value: Any = None
    problem: str | None = None  # why there is no value


def json_records(
    lines: Iterable[str],
    is_one_record: Callable[[list[Any]], bool] = lambda _: False,
    depth: int = MAX_DEPTH,
) -> Iterator[JsonRecord]:
    """Yields each value, or each item of an array. A bad line of JSON Lines costs only itself.

    `lines` keep their line ends. Several may come as one, and a fault then costs them all.
    """
    for start, group in _groups(lines):
        records = _parse(group, start)
        if records[0].problem and _is_json_lines(group):
            records = [
                record for n, line in enumerate(group, start) for record in _parse([line], n)
            ]
        group.clear()  # it may be the whole file
        for record in records:
            items = [record]
            if isinstance(record.value, list) and not is_one_record(record.value):
                items = [JsonRecord(f"entry {n}", item) for n, item in enumerate(record.value, 1)]
            for item in items:
                yield _too_deep(item.place) if is_too_deep(item.value, depth) else item


def _groups(lines: Iterable[str]) -> Iterator[tuple[int, list[str]]]:
    """Yields the lines of each value, with the number of the first.

    In JSON, a value goes on past a line break only after `[{,:` or before `]},:`.
    """
    group: list[str] = []
    start, goes_on = 1, False
    for number, line in enumerate(lines, 1):
        content = line.strip(PADDING)
        if content and not goes_on and content[0] not in "]},:" and group:
            yield start, group
            group = []
        if content:
            start, goes_on = start if group else number, content[-1] in "[{,:"
        if content or group:
            group.append(line)
    if group:
        yield start, group


def _is_json_lines(group: list[str]) -> bool:
    """Returns whether whole records were grouped with a line that was cut short."""
    is_array = group[0].lstrip(PADDING).startswith("[") and "".join(group[-9:]).rstrip()[-1:] == "]"
    return not is_array and any(line[0] == "{" and parse_json(line) for line in group)


def _parse(lines: list[str], start: int) -> list[JsonRecord]:
    """Returns the values in these lines, or else their first problem alone."""
    text = "".join(lines).rstrip(PADDING)
    if not text.isascii() and (bad := UNDECODED.search(text)):
        line = start + text.count("\n", 0, bad.start())
        return [
            JsonRecord(f"line {line}", problem="the text is not UTF-8. Save the file as UTF-8.")
        ]
    records, end, line, counted = [], 0, start, 0
    try:
        while (gap := GAP.match(text, end)) and gap.end() < len(text):
            line, counted = line + text.count("\n", counted, gap.end()), gap.end()
            value, end = DECODER.raw_decode(text, counted)
            records.append(JsonRecord(f"line {line}", value))
    except json.JSONDecodeError as error:
        place = f"line {start + error.lineno - 1}, column {error.colno}"
        return [JsonRecord(place, problem=f"not valid JSON: {error.msg.removesuffix(' at')}.")]
    except RecursionError:
        return [_too_deep(f"line {line}")]
    except ValueError:
        return [JsonRecord(f"line {line}", problem="a number has too many digits.")]
    return records


def _too_deep(place: str) -> JsonRecord:
    return JsonRecord(place, problem=f"the JSON is {TOO_DEEP}, which is the limit.")
