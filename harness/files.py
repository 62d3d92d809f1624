"""Writes a whole file, so that a failure leaves the old one whole."""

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
