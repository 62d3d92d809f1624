import re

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


def read(folder, data):
    (folder / "file").write_bytes(data)
    return read_text(folder / "file")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.parametrize(
    "text", ["", "café", "€5 or £5?\n", "It costs £5\n", "« s\u2019il vous plaît »\n"]
)
def test_short_files_are_read_right(tmp_path, text, encoding):
    assert read(tmp_path, text.encode(encoding)) == text


LOCAL = {
    "cp1250": ("Windows-1250", "Dlaczego niebo jest błękitne?\nWyjaśnij, jak działa lodówka."),
    "cp1251": ("Windows-1251", "Почему небо голубое?\nРасскажи о море."),
    "cp1252": ("Windows-1252", "Wie groß ist Köln?\nWas kostet ein Café in €?"),
    "cp1253": ("Windows-1253", "Πες μου για τη θάλασσα."),
    "cp932": ("cp932", "空はなぜ青いのですか。\n海について教えてください。"),
    "gbk": ("gb18030", "请介绍一下北京的历史。"),
    "cp949": ("cp949", "서울의 역사를 알려 주세요."),
    "utf-16": ("UTF-16", "Why?"),
    "utf-16-be": ("UTF-16-BE", "Why is the sky blue?"),
}


@pytest.mark.parametrize("lines_before", [1, 30_000])
@pytest.mark.parametrize("encoding", LOCAL)
def test_another_encoding_arrives_as_typed_and_is_named_once(
    tmp_path, capsys, encoding, lines_before
):
    name, text = LOCAL[encoding]
    text = "A plain line.\n" * lines_before + text
    assert read(tmp_path, text.encode(encoding)) == read_text(tmp_path / "file") == text
    [message] = capsys.readouterr().err.splitlines()
    assert f"read as {name}." in message


def test_a_stray_byte_in_utf8_shows_what_became_of_the_rest(tmp_path, capsys):
    read(tmp_path, "What does café mean?\n".encode() + b"na\xefve\n")
    assert re.search("If 'caf.©' is not what you typed", capsys.readouterr().err)


SIGNATURES = ["", "%PDF-", "GIF89a", "+AGE-", "~{<:Ky~}", "\x1b$B$3\x1b(B", "# coding: cp1251\n"]


@given(
    st.sampled_from([*SIGNATURES, '<meta charset="shift_jis">', "plain\n" * 50_000]),
    st.text(st.characters(codec="utf-8", exclude_characters="\0\r\ufeff"), max_size=6),
)
def test_utf8_is_never_misread_or_remarked_on(tmp_path, capsys, start, rest):
    assert read(tmp_path, (start + rest).encode()) == start + rest
    assert capsys.readouterr().err == ""


@pytest.mark.parametrize("data", [b"\x89PNG\r\n\x1a\n\0\0\0\r", b"PK\x03\x04\x14\0\0\0\x08\0a"])
def test_what_is_no_text_is_refused(tmp_path, data):
    with pytest.raises(SetupError, match="is not text"):
        read(tmp_path, data)


def test_a_missing_file_is_named(tmp_path):
    with pytest.raises(SetupError, match=r"Cannot read .*absent: No such file"):
        read_text(tmp_path / "absent")
