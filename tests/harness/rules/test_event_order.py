import pytest

from llmconform.harness.rules.event_order import out_of_order

ORDER = {"start": {"open": "open"}, "open": {"delta": "open", "close": "end"}}


@pytest.mark.parametrize(
    ("events", "finished", "found"),
    [
        ("ping open delta ping delta close ping", True, []),
        ("open delta", False, []),
        ("delta close", True, [("expected open first, got delta", 1)]),
        ("open open", True, [("expected delta or close after open, got open", 2)]),
        ("open close delta", True, [("expected nothing after close, got delta", 3)]),
        ("open delta", True, [("expected delta or close after delta, got no such event", 2)]),
        ("", True, [("expected open first, got no such event", None)]),
    ],
)
def test_the_first_departure_is_named(events, finished, found):
    breaches = out_of_order(ORDER, enumerate(events.split(), 1), finished=finished)
    assert [(breach.message, breach.place.event) for breach in breaches] == found
