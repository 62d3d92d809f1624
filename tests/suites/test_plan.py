import pytest

from llmconform.providers import SetupError
from llmconform.suites.driver.plan import command_selected


@pytest.mark.parametrize(
    ("expression", "load"),
    [
        ("", False),
        ("not quick", False),
        ("not benchmark", False),
        ("quick and not(benchmark)", False),
        ("benchmark and and", False),
        ("benchmark", True),
        ("(benchmark)", True),
        ("benchmark and not quick", True),
    ],
)
def test_a_mark_expression_is_read_as_pytest_reads_it(expression, load):
    assert command_selected(expression) == ("bench" if load else "check")


def test_cases_and_load_do_not_share_a_run():
    with pytest.raises(SetupError, match="both the load test and cases"):
        command_selected("benchmark or quick")
