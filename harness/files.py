"""Reads a user's text file, and writes a whole file so that a failure leaves the old one."""

import os
import shutil
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

from llmconform.providers.errors import SetupError

if TYPE_CHECKING:
    from charset_normalizer import CharsetMatch

ENCODINGS = ["utf_8", "utf_16", "utf_32", "cp1252"]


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


def read_text(path: str | Path) -> str:
    """The text without a byte order mark and with LF line ends, or a SetupError saying why not."""
    try:
        data = Path(path).read_bytes()
    except OSError as error:
        raise SetupError(f"Cannot read {path}: {error.strerror}.") from error
    match = decoded(data)
    if match is None or "\0" in str(match).rstrip("\0"):
        raise SetupError(
            f"{path} is not text in UTF-8, Windows-1252, or UTF-16 or UTF-32 with a byte order "
            "mark. Save the file as UTF-8."
        )
    return str(match).removeprefix("\ufeff").replace("\r\n", "\n").replace("\r", "\n")


def decoded(data: bytes) -> "CharsetMatch | None":
    from charset_normalizer import from_bytes

    # Judged by its letters, short UTF-8 such as "€5 or £5?" is taken for Windows-1252. A sample of
    # one byte leaves the choice to the byte order mark and to which encodings fit the whole file.
    return from_bytes(
        data,
        steps=1,
        chunk_size=1,
        threshold=100,
        cp_isolation=ENCODINGS,
        preemptive_behaviour=False,
    ).best()
