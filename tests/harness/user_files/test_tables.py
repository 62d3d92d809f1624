import pytest
from hypothesis import given
from hypothesis import strategies as st

from llmconform.harness.user_files.tables import decimal_mark, read_number, whole_number


@given(st.integers(-(10**9), 10**9), st.sampled_from([",.", ".,", " ,", "'.", "\u202f,"]))
def test_a_number_reads_alike_in_every_country(cents, marks):
    text = f"{cents / 100:,.2f}".translate(str.maketrans(",.", marks))
    assert read_number("x", text) == cents / 100


def test_the_rest_of_a_column_decides_a_doubtful_number():
    assert read_number("x", "1.234", decimal_mark(["7", "1.234", "5,5"])) == 1234
    assert read_number("x", "1,234", decimal_mark(["1,234", "5.5"])) == 1234
    assert read_number("x", "1.234", decimal_mark(["1.234"])) == 1.234
    with pytest.raises(ValueError, match=r"Write 1234 or 1\.234"):
        read_number("x", "1,234", decimal_mark(["1,234"]))


@pytest.mark.parametrize("value", ["1200", 1200.0, "1200,00", "1,200", "1 200", "1.200E+03"])
def test_a_whole_number_may_be_spelled_as_a_spreadsheet_does(value):
    assert whole_number("x", value) == 1200


@pytest.mark.parametrize("value", ["1.024", "1,000", "0.5", "-1", "nan", "1e999", "", True, [1]])
def test_a_doubtful_whole_number_is_refused(value):
    with pytest.raises(ValueError, match="in digits only"):
        whole_number("x", value)
