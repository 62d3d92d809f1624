import pytest
from hypothesis import given
from hypothesis import strategies as st

from llmconform.harness.files import read_text
from llmconform.providers import SetupError

ENCODINGS = ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"]
words = st.text(st.characters(categories=["L", "N", "P", "S"]), max_size=5)


@given(
    st.lists(words, max_size=3), st.sampled_from(ENCODINGS), st.sampled_from(["\n", "\r\n", "\r"])
)
def test_every_way_of_saving_reads_alike(tmp_path, lines, encoding, line_end):
    lines = ["a plain first line", *lines]
    (tmp_path / "file").write_bytes(line_end.join(lines).encode(encoding))
    assert read_text(tmp_path / "file") == "\n".join(lines)


def test_a_legacy_encoding_is_named_with_its_line(tmp_path):
    (tmp_path / "file").write_bytes("one\ncafé\n".encode("cp1252"))
    with pytest.raises(SetupError, match="file, line 2: the text is not UTF-8"):
        read_text(tmp_path / "file")


def test_a_stray_zero_byte_is_not_taken_for_utf_16(tmp_path):
    (tmp_path / "file").write_bytes(b"a plain line\0 and another")
    assert read_text(tmp_path / "file") == "a plain line\0 and another"


def test_a_missing_file_is_named(tmp_path):
    with pytest.raises(SetupError, match=r"Cannot read .*absent: No such file"):
        read_text(tmp_path / "absent")
