import gzip
import zlib

import pytest
from hypothesis import given
from hypothesis import strategies as st

from llmconform.providers.core.errors import TransportError
from llmconform.providers.http.policy import INFLATED_READ_BYTES, Inflater


def inflate(pieces, encoding):
    inflater = Inflater(encoding)
    body = b"".join(data for piece in pieces for data in inflater.feed(piece))
    inflater.end()
    return body


@given(st.binary(max_size=200), st.integers(1, 40))
def test_inflating_does_not_depend_on_how_reads_are_split(body, size):
    packings = [
        ("gzip", gzip.compress(body[:9]) + gzip.compress(body[9:])),
        ("deflate", zlib.compress(body)),
        ("deflate", zlib.compress(body, wbits=-15)),
    ]
    for encoding, data in packings:
        assert inflate([data[i : i + size] for i in range(0, len(data), size)], encoding) == body


@pytest.mark.parametrize("extra", [-1, 0, 1])
def test_a_body_at_the_piece_size_is_whole(extra):
    body = bytes(2 * INFLATED_READ_BYTES + extra)
    assert inflate([zlib.compress(body, wbits=-15)], "deflate") == body


def test_a_compressed_body_that_stops_early_is_a_cut():
    with pytest.raises(TransportError, match="stops before the end"):
        inflate([gzip.compress(b"hello")[:-4]], "gzip")
