"""Reads a user's text file, and writes a whole file so that a failure leaves the old one."""

import codecs
import io
import os
import re
import shutil
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path

from llmconform.providers.core.errors import SetupError

STDIN = Path("-")
UNICODE = (
    "ascii",
    "utf-8",
    "utf-8-sig",
    *(f"utf-{bits}{byte_order}" for bits in (16, 32) for byte_order in ("", "-le", "-be")),
)
# What spreadsheets save. Each further candidate would make short files easier to misread.
CODE_PAGES = (
    *(f"cp{number}" for number in (874, 932, 949, *range(1250, 1259))),
    "gb18030",
    "big5hkscs",
    "euc_jis_2004",
    "mac-roman",
)
PLAIN_ASCII = re.compile(rb"[\t\n\r -~]*")
CONTEXT_BYTES = 256  # of plain ASCII, before the first byte that tells encodings apart
SAVE_AS = "Save the file as UTF-8."
NOT_ASCII = re.compile(r"[^\0-\x7f]")


@contextmanager
def reporting_os_errors(action: str) -> Iterator[None]:
    """Turns an OSError into a SetupError that says what could not be done, and why."""
    try:
        yield
    except OSError as error:
        raise SetupError(f"Cannot {action}: {error.strerror}.") from error


def write_file(path: str | Path, content: str | bytes) -> None:
    """Writes the whole file in one step, or raises SetupError and leaves the old one."""
    data = content.encode(errors="backslashreplace") if isinstance(content, str) else content
    with reporting_os_errors(f"write {path}"):
        if Path(path).exists() and not Path(path).is_file():
            Path(path).write_bytes(data)  # a pipe, or /dev/stdout
        else:
            _replace(Path(path).resolve(), data)


def _replace(path: Path, data: bytes) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{path.name}.{os.getpid()}.draft")
    try:
        draft.write_bytes(data)
        with suppress(FileNotFoundError):
            shutil.copymode(path, draft)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def read_text(path: str | Path) -> str:
    """Returns the text of a user's file, without a byte order mark and with LF line ends."""
    with reporting_os_errors(f"read {path}"):
        data = Path(path).read_bytes()
    encoding = _detect_encoding(data)
    try:
        text = data.decode(encoding).removeprefix("\ufeff")
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise SetupError(f"{path}, line {line}: this is not text. {SAVE_AS}") from None
    if "\0" in text.rstrip("\0"):
        raise SetupError(f"{path} is not text: it has null bytes. {SAVE_AS}")
    _report_encoding(path, encoding, text)
    return text.replace("\r\n", "\n").replace("\r", "\n")


def read_lines(path: Path) -> Iterator[str]:
    """Yields the lines of a Unicode file of any size. A bad byte becomes a lone surrogate.

    No code page is considered, so that one bad byte cannot change how other lines are read.
    """
    source = io.BytesIO(sys.stdin.buffer.read()) if path == STDIN else path.open("rb", buffering=0)
    with io.BufferedReader(source) as file:
        encoding = _detect_encoding(file.peek(), UNICODE)
        _report_encoding(path, encoding)
        errors = "surrogateescape" if encoding.startswith("utf-8") else "replace"
        yield from io.TextIOWrapper(file, encoding, errors)


def encode_like(original: bytes, text: str) -> bytes:
    """Returns `text` in the encoding and with the line ends of `original`."""
    encoding = _detect_encoding(original)
    before = original.decode(encoding)
    if original.startswith((codecs.BOM_UTF16_BE, codecs.BOM_UTF32_BE)):
        encoding, text = f"{encoding}-be", f"\ufeff{text}"  # or Python writes its own byte order
    line_end = re.search(r"\r\n?|\n", before)
    return text.replace("\n", line_end[0] if line_end else "\n").encode(encoding)


def is_unicode(data: bytes) -> bool:
    """Returns whether a file with these bytes can hold any letter."""
    return _detect_encoding(data) in UNICODE


def _detect_encoding(data: bytes, candidates: tuple[str, ...] = UNICODE + CODE_PAGES) -> str:
    import chardet

    # chardet weighs only the start of what it gets, which in a long file may be all ASCII.
    sample = data[max(0, next(PLAIN_ASCII.finditer(data)).end() - CONTEXT_BYTES) :]
    name = chardet.detect(
        sample,
        max_bytes=len(sample) + 1,
        include_encodings=candidates,
        no_match_encoding="utf-8",
        prefer_superset=False,
        compat_names=False,
    )["encoding"]
    return "utf-8" if name is None or name == "ascii" else name


def _report_encoding(path: str | Path, encoding: str, text: str = "") -> None:
    if encoding in CODE_PAGES and (first := NOT_ASCII.search(text)):
        word = re.split(r"[\0-@]", text[max(0, first.start() - 8) : first.start()])[-1]
        word += re.split(r"[\0-@]", text[first.start() : first.start() + 8])[0]
        name = encoding.replace("cp125", "Windows-125")
        print_notice(
            f"{path} is not UTF-8, and is read as {name}. If {word!r} is not what you typed, "
            "save it as UTF-8."
        )
    elif encoding.startswith(("utf-16", "utf-32")):
        print_notice(f"{path} is read as {encoding.upper()}.")


@cache
def print_notice(message: str) -> None:
    """Prints on stderr how a file was understood, once however often the file is read."""
    text = "".join(char if char.isprintable() else ascii(char)[1:-1] for char in message)
    print(f"llmconform: {text}", file=sys.stderr)
