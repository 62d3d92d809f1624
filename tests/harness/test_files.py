import pytest
from hypothesis import given
from hypothesis import strategies as st

from llmconform.harness.files import read_text
from llmconform.providers import SetupError

ENCODINGS = ["utf-8", "utf-8-sig", "utf-16", "utf-32"]
words = st.text(st.characters(categories=["L", "N", "P", "S"]), max_size=5)


@given(
    st.lists(words, max_size=3), st.sampled_from(ENCODINGS), st.sampled_from(["\n", "\r\n", "\r"])
)
def test_every_way_of_saving_reads_alike(tmp_path, lines, encoding, line_end):
    lines = [*lines, "."]
    (tmp_path / "file").write_bytes(line_end.join(lines).encode(encoding))
    assert read_text(tmp_path / "file") == "\n".join(lines)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.parametrize(
    "text",
    [
        "",
        "é",
        "café",
        "£5\n",
        "€5 or £5?\n",
        "¿Qué tal?\n",
        "½ ¾ ± °\n",
        "« s\u2019il vous plaît »\n",
    ],
)
def test_short_files_are_read_right(tmp_path, text, encoding):
    (tmp_path / "file").write_bytes(text.encode(encoding))
    assert read_text(tmp_path / "file") == text


@pytest.mark.parametrize(
    "data", [b"\x89PNG\r\n\x1a\n\0\0\0\r", b"\x81\x8d", "no mark".encode("utf-16-le")]
)
def test_what_is_no_such_text_is_refused_with_the_cause(tmp_path, data):
    (tmp_path / "file").write_bytes(data)
    with pytest.raises(SetupError, match="with a byte order mark"):
        read_text(tmp_path / "file")


def test_a_missing_file_is_named(tmp_path):
    with pytest.raises(SetupError, match=r"Cannot read .*absent: No such file"):
        read_text(tmp_path / "absent")
