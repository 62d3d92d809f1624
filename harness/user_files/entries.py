"""Reads the entries of a user's file with their places: JSON Lines, indented JSON or arrays."""

import json
import re
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

from llmconform.harness.files import SAVE_AS
from llmconform.harness.wording import plural
from llmconform.providers.core.errors import SetupError
from llmconform.providers.core.jsonvalues import (
    MAX_DEPTH,
    TOO_DEEP,
    as_dict,
    is_too_deep,
    load_json,
    parse_json,
)

Entries = Iterator[tuple[str, Any]]  # a place such as "line 3", and the value there

# Files that were joined have a byte order mark at each seam. DOS ends a file with 0x1A.
PADDING = " \t\n\ufeff\x1a\0"
GAP = re.compile(f"[{PADDING}]*")
UNDECODED = re.compile("[\udc80-\udcff]")
DECODER = json.JSONDecoder()
PLAIN_NAME = re.compile(r"[a-z][a-z0-9]{0,19}(_[a-z0-9]{1,20}){0,2}")
MAX_REQUEST_TOKENS = 10**7  # in one prompt with its history, or in one reply
MAX_LISTED_NAMES = 20  # in one remark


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
            records = [one for n, line in enumerate(group, start) for one in _parse([line], n)]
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
    start, continues = 1, False
    for number, line in enumerate(lines, 1):
        content = line.strip(PADDING)
        if content and not continues and content[0] not in "]},:" and group:
            yield start, group
            group = []
        if content:
            start, continues = start if group else number, content[-1] in "[{,:"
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
        return [JsonRecord(f"line {line}", problem=f"the text is not UTF-8. {SAVE_AS}")]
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


@contextmanager
def locate_errors(path: str, place: str) -> Iterator[None]:
    """Turns a ValueError about an entry into a message with its file and place."""
    try:
        yield
    except ValueError as error:
        raise SetupError(f"{path}, {place}: {error}") from error
    except RecursionError:  # from JSON that a string held
        raise SetupError(f"{path}, {place}: a value is {TOO_DEEP}, which is the limit.") from None


def field_name(name: str) -> str:
    """Normalises a name, so that `Max Tokens` and `max-tokens` are both `max_tokens`."""
    return "_".join(name.lower().replace("-", " ").split())


def field_list(names: Collection[str]) -> str:
    """Lists fields for a published remark, and only counts those that do not look like names."""
    shown = [name for name in names if PLAIN_NAME.fullmatch(name)][:MAX_LISTED_NAMES]
    hidden = len(names) - len(shown)
    return ", ".join([*shown, plural(hidden, "other")] if hidden else shown)


def nonblank_lines(text: str) -> Iterator[tuple[int, str]]:
    """Yields numbered lines. `splitlines` would also break at separators within a line."""
    return ((n, line.strip()) for n, line in enumerate(text.split("\n"), 1) if line.strip())


def is_json(text: str) -> bool:
    """Returns whether the text begins with an object or array that has its lines to itself."""
    if not re.match(r"\s*[\[{]", text):
        return False
    first = next(json_records(_lines_with_ends(text), lambda _: True))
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
    # An array stays in one piece, since it may be a gigabyte.
    pieces = [text] if text.startswith("[") else _lines_with_ends(text)
    for place, value, problem in json_records(pieces, is_conversation):
        if problem:
            raise SetupError(f"{path}, {place}: {problem}")
        yield place, value


def _lines_with_ends(text: str) -> Iterator[str]:
    return (line[0] for line in re.finditer(r".*\n|.+", text))


def json_cell(name: str, value: Any) -> Any:
    """Returns a list or an object that may be written as text, as in a table. Raises ValueError."""
    try:
        return load_json(value) if isinstance(value, str) else value
    except ValueError as error:
        is_syntax = isinstance(error, json.JSONDecodeError)
        cause = "Write it as JSON" if is_syntax else str(error).capitalize()
        raise ValueError(f"{name} is {value!r:.60}. {cause}.") from None
