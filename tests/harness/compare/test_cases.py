import pytest

from llmconform.harness.compare.gate import compare
from llmconform.harness.results import Finding, Level
from llmconform.reports.terminal.compare import comparison_text
from tests.support.runs import Case, make_run, stopped

SLIP = Finding("tool.arguments-schema", Level.MODEL, "a field is missing")
TESTED = {"tests_model": True}


def case(name, mark):
    """`+` is right, `-` a slip, `?` never tried by the model, and `u` refused by the server."""
    if mark in "?u":
        return stopped(name, {"?": "inconclusive", "u": "unsupported"}[mark])
    return Case(name, extra=[SLIP] if mark == "-" else [], fields=TESTED)


def compared(folder, before, after, forms=("",)):
    runs = [
        make_run(
            folder / name,
            *(case(f"tools/c{n}{form}", mark) for n, mark in enumerate(marks) for form in forms),
        )
        for name, marks in (("before", before), ("after", after))
    ]
    return compare(*runs)


@pytest.mark.parametrize("after", ["+++-------", "+++???????"])
def test_a_clear_fall_regresses_even_if_the_model_stops_trying(tmp_path, after):
    comparison = compared(tmp_path, "+" * 10, after)
    assert comparison.exit_status == 1
    assert "from 10 to 3 of the same 10 cases" in comparison_text(comparison)


@pytest.mark.parametrize(
    ("before", "after", "forms"),
    [
        ("++++++", "+++---", ("",)),
        ("+++++++-----", "-------+++++", ("",)),
        ("-------+", "++++++++", ("",)),
        ("+++++", "+----", ("[plain]", "[stream]")),
    ],
    ids=["a few", "both ways", "a rise", "one slip in two forms"],
)
def test_what_chance_explains_is_only_noted(tmp_path, before, after, forms):
    comparison = compared(tmp_path, before, after, forms)
    assert comparison.exit_status == 0
    assert "The model's own score went from" in comparison_text(comparison)


def test_what_the_server_refuses_is_not_the_models_fault(tmp_path):
    [target] = compared(tmp_path, "+" * 10, "++" + "u" * 8).targets
    assert target.model_score[:3] == (2, 2, 2)
