"""An incremental parser of server-sent events, as the WHATWG HTML standard defines them."""

import codecs
from typing import NamedTuple

MAX_OTHER_LINES = 100  # lines kept that are not data; enough to tell what a server is doing


class RawEvent(NamedTuple):
    data: str
    name: str = "message"


class Line(NamedTuple):
    """A line that is neither data nor a comment."""

    field: str
    value: str
    after: int  # how many events came before it


class Parser:
    """Gives the same events however the bytes are split. Invalid UTF-8 becomes U+FFFD."""

    def __init__(self) -> None:
        self.other_lines: list[Line] = []
        self._partial_line: list[bytes] = []  # the pieces of a line whose end has not come
        self._after_cr = False
        self._first_line = True
        self._data = bytearray()
        self._name = ""
        self._count = 0

    def feed(self, data: bytes) -> list[RawEvent]:
        """Returns the events that `data` completes."""
        events = []
        for line in self._lines(data):
            if line:
                self._take(line)
            elif event := self._dispatch():
                events.append(event)
        return events

    def close(self) -> RawEvent | None:
        """Returns the event that no blank line closed, if any. A client discards it."""
        events = self.feed(b"\r\n\n")
        return events[0] if events else None

    def _lines(self, data: bytes) -> list[bytes]:
        if not data:
            return []
        if self._after_cr:
            data = data.removeprefix(b"\n")
        self._after_cr = data.endswith(b"\r")
        lines = data.splitlines()  # for bytes, that is at LF, CR and CRLF only
        rest = lines.pop() if lines and not data.endswith((b"\n", b"\r")) else b""
        if lines and self._partial_line:
            lines[0] = b"".join([*self._partial_line, lines[0]])
            self._partial_line.clear()
        if lines and self._first_line:
            lines[0] = lines[0].removeprefix(codecs.BOM_UTF8)
            self._first_line = False
        if rest:
            self._partial_line.append(rest)
        return lines

    def _take(self, line: bytes) -> None:
        field, _, value = line.partition(b":")
        value = value.removeprefix(b" ")
        if field == b"data":
            self._data += value + b"\n"
        elif field == b"event":
            self._name = _decode(value)
        if field not in (b"data", b"") and len(self.other_lines) < MAX_OTHER_LINES:
            self.other_lines.append(Line(_decode(field), _decode(value), self._count))

    def _dispatch(self) -> RawEvent | None:
        name, self._name = self._name, ""
        if not self._data:
            return None
        event = RawEvent(_decode(self._data[:-1]), name or "message")
        self._data.clear()
        self._count += 1
        return event


def _decode(data: bytes | bytearray) -> str:
    return data.decode(errors="replace")
