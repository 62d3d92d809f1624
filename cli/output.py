"""Keeps a command going whatever its output can take: any encoding, a full disk, a closed pipe."""

import io
import os
from collections.abc import Callable
from contextlib import suppress
from typing import Any, TextIO

from llmconform.reports.model.escaping import for_log


class SafeOutput:
    """A stream that escapes what it cannot encode, and notes a failure instead of raising it."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream
        self.failure: OSError | None = None
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")

    def write(self, text: str) -> int:
        self._try(lambda: self._stream.write(for_log(text)))
        return len(text)

    def flush(self) -> None:
        self._try(self._stream.flush)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def _try(self, step: Callable[[], object]) -> None:
        try:
            step()
        except OSError as error:
            self.failure = self.failure or error
            with suppress(OSError), open(os.devnull, "wb") as nowhere:  # noqa: PTH123
                os.dup2(nowhere.fileno(), self._stream.fileno())  # for what is still buffered
