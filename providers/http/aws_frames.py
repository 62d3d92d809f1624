"""Parses AWS's binary event stream, in which ConverseStream replies."""

import json
import struct
import zlib
from collections.abc import Iterator
from typing import Any, NamedTuple

MIN_FRAME_BYTES = 16
FEED_BYTES = 2**14  # botocore copies its whole buffer after each frame


class Frame(NamedTuple):
    name: str  # the event's or the exception's
    payload: dict[str, Any]
    is_error: bool = False


class FrameParser:
    """Gives the same frames however the bytes are split."""

    def __init__(self) -> None:
        from botocore.eventstream import EventStreamBuffer, ParserError  # slow to import

        self._errors = (ParserError, struct.error, KeyError, RecursionError)
        self._buffer: Any = EventStreamBuffer()  # its type stubs are wrong
        self.pending = 0  # bytes of a frame that has not ended

    def feed(self, data: bytes) -> Iterator[Frame]:
        """Yields the frames that `data` completes. Raises ValueError at a damaged one."""
        self.pending += len(data)
        for start in range(0, len(data), FEED_BYTES):
            self._buffer.add_data(data[start : start + FEED_BYTES])
            try:
                for message in self._buffer:
                    self.pending -= message.prelude.total_length
                    yield _frame(message.headers, message.payload)
            except self._errors as error:
                raise ValueError(str(error)) from error


def _frame(headers: dict[str, Any], payload: bytes) -> Frame:
    if headers.get(":message-type") == "error":
        message = {"message": headers.get(":error-message")}
        return Frame(str(headers.get(":error-code")), message, is_error=True)
    value = json.loads(payload or b"{}")
    if not isinstance(value, dict):
        raise ValueError("a frame's payload is not a JSON object")
    if exception := headers.get(":exception-type"):
        return Frame(str(exception), value, is_error=True)
    return Frame(str(headers.get(":event-type")), value)


def reseal(edited: bytearray, original: bytes) -> None:
    """Recomputes, after an edit in place, the checksum of each frame that was valid before."""
    start = 0
    while start + MIN_FRAME_BYTES <= len(original):
        size = int.from_bytes(original[start : start + 4])
        end = start + size - 4
        if size < MIN_FRAME_BYTES or original[end : end + 4] != _checksum(original[start:end]):
            return
        edited[end : end + 4] = _checksum(edited[start:end])
        start += size


def _checksum(data: bytes | bytearray) -> bytes:
    return zlib.crc32(data).to_bytes(4)
