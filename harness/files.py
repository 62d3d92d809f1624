"""Reads a user's text file, and writes a whole file so that a failure leaves the old one."""

import codecs
import os
import shutil
from contextlib import suppress
from pathlib import Path

from llmconform.providers.errors import SetupError


def write_file(path: str | Path, content: str | bytes) -> None:
    data = content.encode(errors="backslashreplace") if isinstance(content, str) else content
    try:
        if Path(path).exists() and not Path(path).is_file():
            Path(path).write_bytes(data)  # a pipe, or /dev/stdout
        else:
            _replace(Path(path).resolve(), data)
    except OSError as error:
        raise SetupError(f"Cannot write {path}: {error.strerror}.") from error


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


# UTF-32 comes first because its little-endian mark begins with UTF-16's.
MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}


def read_text(path: str | Path) -> str:
    """The text without a byte order mark and with LF line ends, or a SetupError saying why not."""
    try:
        data = Path(path).read_bytes()
    except OSError as error:
        raise SetupError(f"Cannot read {path}: {error.strerror}.") from error
    encoding = encoding_of(data)
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError as error:
        line = data[: error.start].decode(encoding, errors="replace").count("\n") + 1
        raise SetupError(
            f"{path}, line {line}: the text is not {encoding.upper()}. Save the file as UTF-8."
        ) from error
    return text.removeprefix("\ufeff").replace("\r\n", "\n").replace("\r", "\n")


def encoding_of(data: bytes) -> str:
    for mark, encoding in MARKS.items():
        if data.startswith(mark):
            return encoding
    # Without a mark, UTF-16 shows in the zero half of each ASCII character.
    even_zeros, odd_zeros = data[0:4096:2].count(0), data[1:4096:2].count(0)
    if abs(even_zeros - odd_zeros) <= min(len(data), 4096) // 16:
        return "utf-8"
    return "utf-16-le" if odd_zeros > even_zeros else "utf-16-be"
