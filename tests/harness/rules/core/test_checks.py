import pytest

from llmconform.harness.rules.core.checks import out_of_order

ORDER = {"start": {"open": "open"}, "open": {"delta": "open", "close": "end"}}


@pytest.mark.parametrize(
    ("events", "found"),
    [
        ("ping open delta ping delta close ping", []),
        ("open delta", []),
        ("delta close", [("expected open first, got delta", 1)]),
        ("open open", [("expected delta or close after open, got open", 2)]),
        ("open close delta", [("expected nothing after close, got delta", 3)]),
        ("", []),
    ],
)
def test_the_first_departure_is_named(events, found):
    breaches = out_of_order(ORDER, enumerate(events.split(), 1))
    assert [(breach.message, breach.place.event) for breach in breaches] == found
