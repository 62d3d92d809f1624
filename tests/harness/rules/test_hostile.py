"""Whatever a server sends, the judge gives the same short findings, and never crashes."""

import json
import tracemalloc
from dataclasses import replace
from itertools import cycle, pairwise

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from llmconform.harness.reply import Reply
from llmconform.providers.core.exchange import Read
from tests.data.faults.corpus import every_exchange
from tests.harness.rules import build as b
from tests.harness.rules.faulty import FAULTY
from tests.harness.rules.faulty_content import answering
from tests.harness.rules.fuzz import ODD_VALUES, json_values, judged, mutants
from tests.harness.rules.legal import LEGAL

EXCHANGES = [*every_exchange(), *LEGAL.values(), *(e for group in FAULTY.values() for e in group)]
exchanges = st.sampled_from(EXCHANGES)
noise = st.binary(max_size=8) | st.sampled_from(
    [
        b"data:",
        b"data: ",
        b"\n",
        b"\r",
        b"\n\n",
        b"[DONE]",
        b"{}",
        b":",
        b"event: error",
        b"\xef\xbb\xbf",
    ]
)


def with_body(exchange, body):
    return replace(exchange, reads=[Read(0.0, body)])


def mutant_exchanges(exchange, replacement):
    reply = Reply(exchange)
    for body in mutants(exchange.request.body, replacement):
        yield replace(exchange, request=replace(exchange.request, body=body))
    for value in mutants(reply.json, replacement):
        yield with_body(exchange, json.dumps(value).encode())
    for event in reply.events:
        for value in mutants(event.json, replacement):
            data = json.dumps(value).encode()
            yield with_body(exchange, exchange.body.replace(event.data.encode(), data, 1))


@settings(max_examples=80)
@given(exchanges, st.data())
def test_any_split_of_the_bytes_gives_the_same_findings(exchange, data):
    body = exchange.body
    cuts = sorted(data.draw(st.lists(st.integers(0, len(body)), max_size=12)))
    reads = [Read(0.0, body[start:end]) for start, end in pairwise([0, *cuts, len(body)])]
    assert judged(replace(exchange, reads=reads)) == judged(exchange)


@pytest.mark.slow
def test_byte_by_byte_gives_the_same_findings():
    for exchange in EXCHANGES:
        reads = [Read(0.0, bytes([byte])) for byte in exchange.body]
        assert judged(
            replace(exchange, reads=reads),
        ) == judged(exchange)


@settings(max_examples=80)
@given(exchanges, st.lists(noise, max_size=8).map(b"".join), st.data())
def test_arbitrary_bytes_never_crash(exchange, junk, data):
    start, end = sorted(data.draw(st.tuples(*[st.integers(0, len(exchange.body))] * 2)))
    judged(with_body(exchange, junk), sdk=True)
    judged(with_body(exchange, exchange.body[:start] + junk + exchange.body[end:]), sdk=True)


@settings(max_examples=20)
@given(exchanges, json_values)
def test_any_json_value_in_any_field_never_crashes(exchange, value):
    for mutant in mutant_exchanges(exchange, value):
        judged(mutant)


@pytest.mark.slow
def test_odd_values_in_every_field_never_crash_any_rule():
    for (exchange, *_), value in zip(FAULTY.values(), cycle(ODD_VALUES)):
        for mutant in mutant_exchanges(exchange, value):
            judged(mutant)


def nested(depth):
    return "[" * depth + "]" * depth


@pytest.mark.parametrize(
    ("exchange", "rule"),
    [
        (b.stream("data: " + "x" * 2**21, end=""), "sse.done"),
        (b.stream(b.OPEN, "junk\n" * 20_000, b.SAY, b.STOP), "sse.known-fields"),
        (b.respond(b.ask(), nested(100_000)), "http.json-body"),
        (b.edit(b.chat(), f'"{b.TEXT}"', nested(1000)), "schema.content"),
        (
            b.edit(b.calling(), json.dumps(b.ARGUMENTS), f'{{"harbour": {nested(1000)}}}'),
            "tool.arguments-string",
        ),
        (answering(nested(100_000)), "structured.json"),
        (answering(nested(1000), {"items": {"$ref": "#"}, "maxItems": 0}), "structured."),
        (answering('"\\ud800"', {"type": "string", "maxLength": 0}), "structured."),
        (answering(f'"{"a" * 5000}!"', {"pattern": "^(a+)+$"}), "structured.strict-schema"),
        (answering("1", {"$ref": "file:///boat.json"}), "structured.checkable"),
        (b.chat(top={"choices": [0] * 20_000}), "schema.choices"),
        (b.chat(n=10**12), "choice.count"),
        (b.fragments(b.head(10**18, b.ARGUMENTS)), "tool-stream.index"),
        (b.chat(b.choice(finish="\ud800\n" * 10_000)), "schema.finish-reason"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_hostile_reply_is_judged_in_little_memory(exchange, rule):
    judged(b.stream(b.SAY), sdk=True)  # the SDK's import is not the reply's cost
    tracemalloc.start()
    try:
        findings = judged(exchange, sdk=True)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert findings[0].rule.startswith(rule)
    assert peak < 2**25


def test_a_flood_of_events_is_read_only_so_far(monkeypatch):
    monkeypatch.setattr("llmconform.harness.reply.body.MAX_EVENTS", 100)
    reply = Reply(b.stream("data: 1\n\n" * 50_000))
    assert not reply.served
    assert len(reply.events) < 10_000


def test_a_schema_whose_work_doubles_at_each_level_is_given_up():
    branch = {"items": {"$ref": "#"}, "minItems": 1}
    assert b.broken(answering(nested(60), {"anyOf": [branch] * 2})) == ["structured.checkable"]


def test_a_reference_in_a_schema_is_not_followed(tmp_path):
    forbids_all = tmp_path / "schema.json"
    forbids_all.write_text("false")
    assert b.broken(answering("1", {"$ref": forbids_all.as_uri()})) == ["structured.checkable"]
