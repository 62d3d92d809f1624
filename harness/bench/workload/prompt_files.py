"""Reads a user's prompts from JSON Lines, JSON, CSV or plain text, as people save them."""

import csv
import io
import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from llmconform.harness.files import read_text
from llmconform.providers.errors import SetupError, suggestion
from llmconform.providers.jsonvalues import Json

Located = Iterator[tuple[str, Any]]  # each entry, with words that say where it stands

PROMPT_FIELDS = ("messages", "prompt", "question", "instruction", "input", "text", "prompts")
LIMIT_FIELDS = ("max_tokens", "max_completion_tokens", "output_tokens")
KEPT_FIELDS = ("tools", "tool_choice", "response_format", "temperature", "top_p", "stop")
DELIMITERS = ",;\t|"
HEADER_SEARCH_ROWS = 20
NOT_SPACE = re.compile(r"[^ \t\r\n]")


def read_prompts(path: str, field: str | None = None) -> list[Json]:
    """The body fields of each request: `messages`, and perhaps `max_tokens`, `tools` and such."""
    text, suffix = read_text(path), Path(path).suffix.lower()
    wanted = (_key(field),) if field else PROMPT_FIELDS
    if "\0" in text:
        raise SetupError(f"{path} is not text. Save it as JSON Lines, CSV or plain text.")
    if suffix in (".csv", ".tsv"):
        entries = _table(text, wanted, path)
    elif suffix in (".jsonl", ".ndjson", ".json") or (suffix != ".txt" and _is_json(text)):
        entries = _json(text, path)
    else:
        entries = ((f"line {number}", line) for number, line in _lines(text))
    prompts = []
    for place, entry in entries:
        try:
            prompts.append(_prompt(entry, wanted))
        except ValueError as error:
            raise SetupError(f"{path}, {place}: {error}") from error
    if not prompts:
        raise SetupError(f"{path} holds no prompts.")
    return prompts


def _key(name: str) -> str:
    """`Max Tokens` and `max-tokens` are both `max_tokens`."""
    return "_".join(name.lower().replace("-", " ").split())


def _lines(text: str) -> Iterator[tuple[int, str]]:
    # Not `splitlines`, which also breaks at separators that JSON strings may hold.
    return ((n, line.strip()) for n, line in enumerate(text.split("\n"), 1) if line.strip())


def _is_json(text: str) -> bool:
    return text.lstrip().startswith(('{"', "[{", "[\n"))


def _json(text: str, path: str) -> Located:
    """Takes one value after another, so an array and indented objects work as well as lines."""
    decoder, position, line = json.JSONDecoder(), 0, 1
    while True:
        start = found.start() if (found := NOT_SPACE.search(text, position)) else len(text)
        line += text.count("\n", position, start)
        if start == len(text):
            return
        try:
            value, position = decoder.raw_decode(text, start)
        except (ValueError, RecursionError) as error:
            cause = getattr(error, "msg", "nested too deeply, or a number too long")
            place = f"{path}, line {getattr(error, 'lineno', line)}"
            raise SetupError(f"{place}: this is not JSON ({cause}).") from error
        if isinstance(value, list) and not _is_conversation(value):
            yield from ((f"entry {number}", entry) for number, entry in enumerate(value, 1))
        else:
            yield f"line {line}", value
        line += text.count("\n", start, position)


def _is_conversation(value: object) -> bool:
    return (
        isinstance(value, list)
        and bool(value)
        and all(isinstance(turn, dict) and "role" in turn for turn in value)
    )


def _table(text: str, wanted: tuple[str, ...], path: str) -> Located:
    csv.field_size_limit(max(csv.field_size_limit(), len(text)))
    skipped, delimiter, header = _find_header(text, wanted, path)
    body = "\n".join(text.split("\n")[skipped:])
    if len(header) == 1 and not any(line.startswith('"') for _, line in _lines(body)):
        yield from ((f"line {skipped + n}", line) for n, line in _lines(body))  # commas and all
        return
    reader = csv.reader(io.StringIO(body), delimiter=delimiter, skipinitialspace=True)
    for cells in reader:
        place = f"line {skipped + reader.line_num}"
        if any(cell.strip() for cell in cells[len(header) :]):
            raise SetupError(
                f"{path}, {place}: there are more cells than the header has. "
                f"Put quotes around a prompt that holds {delimiter!r}."
            )
        if any(cell.strip() for cell in cells) and [_key(cell) for cell in cells] != header:
            yield place, dict(zip(header, (cell.strip() for cell in cells), strict=False))
    if body.count('"') % 2 and _ends_inside_quotes(body, delimiter):
        raise SetupError(f"{path}, {place}: a quote was opened above and never closed.")


def _ends_inside_quotes(body: str, delimiter: str) -> bool:
    rows = csv.reader(io.StringIO(body + "\nend"), delimiter=delimiter, skipinitialspace=True)
    return list(rows)[-1] != ["end"]


def _find_header(text: str, wanted: tuple[str, ...], path: str) -> tuple[int, str, list[str]]:
    """The header's line number, delimiter and names. Titles may stand above it."""
    found = []
    for number, line in enumerate(text.split("\n", HEADER_SEARCH_ROWS)[:HEADER_SEARCH_ROWS], 1):
        for delimiter in DELIMITERS:
            cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
            names = [_key(cell) for cell in cells]
            if any(name in wanted for name in names):
                found.append((number, delimiter, names))
    if not found:
        raise SetupError(f"{path}, line 1: no header names the prompts. {_advice(wanted, [])}")

    def doubt(header: tuple[int, str, list[str]]) -> tuple[int, bool]:
        """A title may be just `Prompts`, so a likelier name or more columns beat an early line."""
        names = [name for name in header[2] if name]
        return min(wanted.index(name) for name in names if name in wanted), len(names) == 1

    return min(found, key=doubt)


def _prompt(entry: object, wanted: tuple[str, ...]) -> Json:
    if not isinstance(entry, dict):
        return {"messages": _messages(entry)}
    if isinstance(entry.get("body"), dict):  # a line of OpenAI's Batch API
        entry = entry["body"]
    given = {_key(name): value for name, value in entry.items() if value is not None}
    fields = {name: value for name, value in given.items() if value != ""}
    name = next((name for name in wanted if name in given), None)
    if name not in fields:
        raise ValueError(f"there is no prompt. {_advice(wanted, list(fields))}")
    messages = _messages(fields[name])
    if name == "instruction" and isinstance(fields.get("input"), str):  # Alpaca's layout
        messages = _messages(f"{fields[name]}\n\n{fields['input']}")
    if isinstance(fields.get("system"), str):
        messages = [{"role": "system", "content": fields["system"]}, *messages]
    prompt: Json = {"messages": messages}
    prompt |= {key: _decoded(fields[key]) for key in KEPT_FIELDS if key in fields}
    if limit := next((key for key in LIMIT_FIELDS if key in fields), None):
        prompt["max_tokens"] = _token_count(limit, fields[limit])
    return prompt


def _messages(value: object) -> list[Json]:
    turns = _decoded(value)
    if _is_conversation(turns):
        return list(turns)
    if isinstance(value, str) and value.strip():
        return [{"role": "user", "content": value}]
    raise ValueError("a prompt should be text, or a list of messages that each have a role.")


def _decoded(value: object) -> Any:
    """A table's cell holds a number or a list as JSON."""
    try:
        return json.loads(value) if isinstance(value, str) else value
    except (ValueError, RecursionError):
        return value


def _token_count(name: str, value: object) -> int:
    digits = str(value).removesuffix(".0")
    if not digits.isdecimal() or int(digits) < 1:
        raise ValueError(f"{name} is {value!r}. Write a whole number above 0, in digits only.")
    return int(digits)


def _advice(wanted: tuple[str, ...], present: list[str]) -> str:
    if len(wanted) == 1:
        return f"Nothing is under {wanted[0]!r}.{suggestion(wanted[0], present)}"
    return "Put them under `prompt` or `messages`, or name their place with --prompt-field."
