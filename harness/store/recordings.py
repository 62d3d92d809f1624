"""Reads recorded exchanges from users' files. A bad record costs only itself."""

import io
import json
import re
import sys
from collections.abc import Iterator
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple, TextIO

from llmconform.harness.quoting import show
from llmconform.providers.exchange import Exchange
from llmconform.providers.jsonvalues import Json, as_dict, parse_json
from llmconform.providers.serialisation import load_exchange
from llmconform.providers.vendors.bedrock.recording import as_openai, is_converse

STDIN = Path("-")
UNDECODED = re.compile("[\udc80-\udcff]")
STATUS = re.compile(r'"?[1-9]\d\d(\.0)?"?')  # a data frame may turn 200 into 200.0 or "200"


class Recording(NamedTuple):
    exchange: Exchange
    record: Json  # as stored, with whatever else its writer noted


class Problem(NamedTuple):
    """Something that could not be judged, as one line that says where and why."""

    message: str


def read_recordings(path: Path) -> Iterator[Recording | Problem]:
    """From JSON Lines, one exchange, or an array of them, whatever the file is called."""
    try:
        with _open(path) as file:
            for where, record in _records(file, "standard input" if path == STDIN else str(path)):
                yield record if isinstance(record, Problem) else _load(record, where)
    except OSError as error:
        yield Problem(f"Cannot read {path}: {error.strerror}.")


def _open(path: Path) -> TextIO:
    """Unlike `read_text`, this goes line by line, and a bad byte spoils only its own line."""
    binary = (
        io.BufferedReader(io.BytesIO(sys.stdin.buffer.read())) if path == STDIN else path.open("rb")
    )
    encoding = json.detect_encoding(binary.peek())
    errors = "surrogateescape" if encoding.startswith("utf-8") else "replace"
    return io.TextIOWrapper(binary, encoding, errors)


def _records(file: TextIO, name: str) -> Iterator[tuple[str, Any]]:
    # Files joined with `cat` have a byte order mark at each seam.
    lines = ((number, line.lstrip("\ufeff")) for number, line in enumerate(file, 1))
    lines = ((number, line) for number, line in lines if line.strip(" \t\n\x1a\0"))
    first = next(lines, None)
    if first is None:
        yield name, Problem(f"{name} holds no exchanges.")
    elif first[1].strip() == "{" or first[1].lstrip().startswith("[") or name.endswith(".json"):
        yield from _document([first, *lines], name)
    else:
        yield from _lines(chain([first], lines), name)


def _lines(lines: Iterator[tuple[int, str]], name: str) -> Iterator[tuple[str, Any]]:
    for number, line in lines:
        yield f"{name}, line {number}", _parse([(number, line)], name)


def _document(lines: list[tuple[int, str]], name: str) -> Iterator[tuple[str, Any]]:
    value = _parse(lines, name)
    if isinstance(value, list):
        for number, record in enumerate(value, 1):
            yield f"{name}, item {number}", record
    elif isinstance(value, Problem) and any(_is_record(line) for _, line in lines):
        yield from _lines(iter(lines), name)
    else:
        yield name, value


def _is_record(line: str) -> bool:
    return "request" in as_dict(parse_json(line))


def _parse(lines: list[tuple[int, str]], name: str) -> Any:
    for number, line in lines:
        if not line.isascii() and UNDECODED.search(line):
            return Problem(f"{name}, line {number}: the text is not UTF-8. Save the file as UTF-8.")
    try:
        return json.loads("".join(line for _, line in lines).rstrip())
    except json.JSONDecodeError as error:
        where = f"{name}, line {lines[error.lineno - 1][0]}, column {error.colno}"
        return Problem(f"{where}: not valid JSON: {error.msg.removesuffix(' at')}.")
    except (RecursionError, ValueError) as error:
        return Problem(f"{name}, line {lines[0][0]}: the JSON cannot be read: {error}.")


def _load(record: Any, where: str) -> Recording | Problem:
    if cause := _fault_in(record):
        return Problem(f"{where}: {cause}.")
    try:
        exchange = load_exchange(_normalised(record, where))
    except (KeyError, TypeError, ValueError, AttributeError, RecursionError) as error:
        return Problem(f"{where}: the exchange is damaged: {type(error).__name__}: {error}.")
    return Recording(as_openai(exchange) if is_converse(exchange) else exchange, record)


def _fault_in(record: Any) -> str | None:
    if not isinstance(record, dict):
        return f"expected an exchange, an object with request and response, got {show(record)}"
    for key in ("request", "response"):
        if not isinstance(record.get(key), dict):
            return f"expected the object {key}, got the keys {show(list(record))}"
    path, status = record["request"].get("path"), record["response"].get("status")
    if not isinstance(path, str):
        return f"expected request.path to be a string, got {show(path)}"
    if not STATUS.fullmatch(show(status)) and (status is not None or not record.get("failure")):
        return f"expected response.status to be an HTTP status, got {show(status)}"
    return None


def _normalised(record: Json, where: str) -> Json:
    """Recorders differ in whether a body is text or parsed, and a header one value or a list."""
    request, response = dict(record["request"]), dict(record["response"])
    response["status"] = response.get("status") and int(float(response["status"]))
    request["method"] = request.get("method", "POST").upper()
    if isinstance(request.get("body"), str):
        request["body"] = parse_json(request["body"]) or request["body"]
    if isinstance(response.get("body"), dict | list):
        response["body"] = json.dumps(response["body"])
    response["headers"] = {
        name: ", ".join(value) if isinstance(value, list) else str(value)
        for name, value in (response.get("headers") or {}).items()
    }
    name = str(record["id"]) if record.get("id") is not None else where
    return {**record, "id": name, "request": request, "response": response}
