from itertools import pairwise

import pytest
from hypothesis import given
from hypothesis import strategies as st

from llmconform.providers.http.sse import Line, Parser, RawEvent


def parse(*reads):
    parser = Parser()
    events = [event for data in reads for event in parser.feed(data)]
    return events, parser.close(), parser.other_lines


@pytest.mark.parametrize(
    ("body", "payloads"),
    [
        (b"data: a\n\ndata: b\r\rdata: c\r\n\r\ndata: d\r\n\n", ["a", "b", "c", "d"]),
        (b"data:a\n\ndata:  b \n\n", ["a", " b "]),
        (b"data: a\ndata\ndata: b: c\n\n", ["a\n\nb: c"]),
        (b"data\n\n", [""]),
        (b": comment\n\n\n\ndata: a\n:\n\n", ["a"]),
        (b"\xef\xbb\xbfdata: a\n\n\xef\xbb\xbfdata: b\n\n", ["a"]),
        (b"Data: a\n\ndata : b\n\n data: c\n\n", []),
        ("data: é🌊\u2028\x85\x0c\n\n".encode(), ["é🌊\u2028\x85\x0c"]),
        (b"data: \xff\n\n", ["\ufffd"]),
    ],
)
def test_events_are_the_same_whole_and_byte_by_byte(body, payloads):
    assert parse(body)[0] == [RawEvent(data) for data in payloads]
    assert parse(*(bytes([byte]) for byte in body)) == parse(body)


def test_a_name_lasts_for_one_event():
    events, _, lines = parse(b"event: ping\n\ndata: a\n\nevent: error\ndata: b\n\ndata: c\n\n")
    assert events == [RawEvent("a"), RawEvent("b", "error"), RawEvent("c")]
    assert lines == [Line("event", "ping", 0), Line("event", "error", 1)]


@pytest.mark.parametrize("ending", [b"", b"\n", b"\r", b"\r\n"])
def test_an_event_with_no_blank_line_is_not_dispatched(ending):
    assert parse(b"data: a" + ending) == ([], RawEvent("a"), [])


def test_an_event_that_ends_in_cr_does_not_wait_for_the_next_read():
    assert Parser().feed(b"data: a\r\n\r") == [RawEvent("a")]


@given(
    st.lists(st.sampled_from([b"data", b":", b" ", b"\r", b"\n", b"event", "\ufeff🌊".encode()])),
    st.lists(st.integers(0, 60)),
)
def test_any_split_gives_the_same_events(parts, cuts):
    body = b"".join(parts)
    reads = (body[start:end] for start, end in pairwise([0, *sorted(cuts), None]))
    assert parse(*reads) == parse(body)
