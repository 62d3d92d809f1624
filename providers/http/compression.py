"""Decompresses a body, without ever holding more of it than a size limit allows."""

import zlib
from collections.abc import AsyncIterator, Iterator

from llmconform.providers.core.errors import TransportError
from llmconform.providers.core.exchange import FailureKind

ACCEPT_ENCODING = "gzip, deflate"
INFLATED_READ_BYTES = 2**20


class Inflater:
    """Decompresses a bounded piece at a time, so that the reader's size limit stops a bomb."""

    def __init__(self, content_encoding: str) -> None:
        self._encoding = content_encoding.strip().lower()
        self._stream: zlib._Decompress | None = None

    def feed(self, data: bytes) -> Iterator[bytes]:
        if self._encoding in ("br", "zstd", "compress"):
            raise self._broken("is in {}, which was not offered")
        if self._encoding not in ("gzip", "x-gzip", "deflate"):
            yield data
            return
        more = bool(data)
        while more:
            if self._stream is None or self._stream.eof:  # a gzip body may have several members
                self._stream = zlib.decompressobj(_window_bits(self._encoding, data[0]))
            stream = self._stream
            try:
                piece = stream.decompress(data, INFLATED_READ_BYTES)
            except zlib.error as error:
                raise self._broken("is not valid {}") from error
            data = stream.unused_data if stream.eof else stream.unconsumed_tail
            more = bool(data) or (len(piece) == INFLATED_READ_BYTES and not stream.eof)
            if piece:
                yield piece

    def end(self) -> None:
        if self._stream and not self._stream.eof:
            raise self._broken("stops before the end of its {} stream")

    def _broken(self, how: str) -> TransportError:
        return TransportError(FailureKind.CUT, f"the body {how.format(self._encoding)}")


async def inflated(reads: AsyncIterator[bytes], inflater: Inflater) -> AsyncIterator[bytes]:
    async for data in reads:
        for piece in inflater.feed(data):
            yield piece
    inflater.end()


def _window_bits(encoding: str, first_byte: int) -> int:
    if encoding != "deflate":
        return zlib.MAX_WBITS | 16
    has_zlib_header = first_byte & 0x0F == zlib.DEFLATED
    return zlib.MAX_WBITS if has_zlib_header else -zlib.MAX_WBITS
