"""Damage that no scripted fault makes is named too, and a clumsy model is never blamed for it."""

import html
import json
import re
import unicodedata
import urllib.parse

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from llmconform.harness.json_schema import schema_problems
from llmconform.providers.core.exchange import Read
from llmconform.suites import test_values as cases
from llmconform.suites.checks.damage import find_damage
from llmconform.suites.checks.values import CallArguments
from llmconform.suites.inputs.values import DOCUMENTS, filled, schema_of
from tests.suites.damaging_proxy import in_arguments, in_text, leaves, proxied, strings
from tests.support.scripted_client import reworded, scripted_client, verdict


def replacing(old, new):
    return lambda text: text.replace(old, new)


def sentinel(text):
    return {"true": True, "null": None}.get(text, text)


def of_type(kind, change):
    return leaves(lambda value: change(value) if type(value) is kind else value)


ARGUMENTS = {
    "last-line-break": (strings(lambda s: s.removesuffix("\n")), "white-space", "white-space"),
    "tabs": (strings(str.expandtabs), "white-space", "white-space"),
    "line-ends": (strings(replacing("\r\n", "\n")), "white-space", "white-space"),
    "sentinels": (strings(sentinel), "lookalikes", "type"),
    "inner-json": (strings(lambda s: json.loads(s) if s[:1] == "{" else s), "lookalikes", "type"),
    "dates": (strings(replacing("05Z", "05.000Z")), "lookalikes", "verbatim"),
    "zeros": (strings(lambda s: s.lstrip("0")), "structures", "verbatim"),
    "booleans": (of_type(bool, str), "structures", "type"),
    "repeats": (replacing('["a","a"]', '["a"]'), "structures", "whole"),
    "empty-is-null": (strings(lambda s: s or None), "empties", "type"),
    "floats": (of_type(int, float), "numbers", "number"),
    "digits": (of_type(float, lambda number: round(number, 6)), "numbers", "number"),
    "entities": (strings(html.unescape), "escapes", "escapes"),
    "percents": (strings(urllib.parse.unquote), "escapes", "escapes"),
    "backslashes": (strings(replacing("\\n", "\n")), "escapes", "escapes"),
    "fences": (strings(replacing("```json", "")), "delimiters", "delimiters"),
    "composed": (strings(lambda s: unicodedata.normalize("NFC", s)), "unicode", "unicode"),
    "garbled": (strings(lambda s: s.encode().decode("latin-1")), "unicode", "unicode"),
    "keys": (replacing("mixedCase", "mixed_case"), "phrases", "whole"),
}
TEXTS = {
    "blank-lines": (lambda s: re.sub("\n{3,}", "\n\n", s), "white-space", "white-space"),
    "tidied": (replacing(" ,", ","), "white-space", "white-space"),
    "tags": (lambda s: re.sub("</?b>", "", s), "escapes", "escapes"),
    "thought": (lambda s: s.split("</think>")[-1], "delimiters", "delimiters"),
    "invisible": (replacing("\u200b", ""), "unicode", "unicode"),
    "quotes": (replacing("’", "'"), "unicode", "unicode"),
    "stutter": (replacing(" ha ha", ""), "phrases", "verbatim"),
    "links": (replacing("http:", "https:"), "phrases", "verbatim"),
}


def each(table):
    return pytest.mark.parametrize(("change", "kind", "rule"), table.values(), ids=table)


async def rules(case, client, *arguments):
    return (await verdict(case, client, *arguments)).split()


@pytest.mark.slow
@each(ARGUMENTS)
async def test_damage_to_arguments_is_named(change, kind, rule):
    client = proxied(reply=in_arguments(change))
    assert f"value.{rule}" in await rules(cases.test_arguments, client, True, kind)


@pytest.mark.slow
@each(TEXTS)
async def test_damage_to_text_is_named_and_proven(change, kind, rule):
    found = await rules(cases.test_text, proxied(reply=in_text(change)), False, kind)
    assert {f"value.{rule}", "value.as-written"} <= set(found)


@pytest.mark.parametrize(
    ("fault", "case", "rule"),
    [
        ("values-arguments-stripped", cases.test_commonest_arguments, "value.white-space"),
        ("values-strings-coerced", cases.test_commonest_arguments, "value.type"),
        ("values-objects-stringified", cases.test_commonest_arguments, "value.type"),
        ("values-blank-deltas-dropped", cases.test_commonest_text, "value.white-space"),
    ],
)
async def test_the_quick_cases_find_the_commonest_faults(fault, case, rule):
    assert rule in await rules(case, scripted_client(fault))


async def test_a_whole_stream_proves_damage_that_no_count_shows():
    edit = in_arguments(strings(sentinel))
    client = proxied(reply=edit, when=lambda body: not body["stream"])
    assert await rules(cases.test_arguments, client, False, "lookalikes") == [
        "value.as-written",
        "value.type",
    ]


async def test_a_binding_schema_is_evidence_for_a_model_that_cannot_copy():
    client = proxied("weak-model", reply=in_text(strings(str.strip)))
    assert "value.white-space" in await rules(cases.test_structured, client, True, "white-space")


async def test_a_model_that_slips_by_itself_is_not_blamed_on_its_server():
    client = scripted_client(before=lambda body: reworded(body, "\n\n\n", "\n"))
    assert await verdict(cases.test_text, client, True, "white-space") == "inconclusive"


@pytest.mark.parametrize(
    ("old", "new", "kind"),
    [('"    return', '"return', "white-space"), ('"90210"', "90210", "lookalikes")],
)
async def test_a_model_that_slips_with_no_schema_to_bind_it_is_not_blamed_on_its_server(
    old, new, kind
):
    def clumsy(body):
        free = [{"type": "function", "function": {"name": "save"}}] if "tools" in body else None
        return reworded(body, old, new) | {"tools": free}

    found = await verdict(cases.test_arguments, scripted_client(before=clumsy), False, kind)
    assert found == "inconclusive"


async def test_pins_that_are_refused_are_left_out():
    def refuse_pins(body):
        return body | {"tools": 1} if '"enum"' in json.dumps(body) else body

    client = scripted_client(before=refuse_pins)
    assert await verdict(cases.test_strict_arguments, client, False, "escapes") == "pass"


async def test_a_call_that_a_delimiter_left_unparsed_is_reported():
    def give_up(message):
        if "</tool_call>" in (arguments := message["tool_calls"][0]["function"]["arguments"]):
            message |= {"content": f'{{"name":"save","arguments":{arguments}}}', "tool_calls": None}

    found = await rules(cases.test_arguments, proxied(reply=give_up), False, "delimiters")
    assert "value.delimiters" in found


async def test_a_second_call_with_the_arguments_of_the_first_is_reported():
    def repeat_first(message):
        for call in message["tool_calls"]:
            call["function"] = message["tool_calls"][0]["function"]

    assert "value.whole" in await rules(cases.test_second_call, proxied(reply=repeat_first), False)


@pytest.mark.slow
async def test_a_file_that_loses_its_end_is_reported():
    client = proxied(reply=in_arguments(strings(lambda text: text[:2048])))
    assert "value.whole" in await rules(cases.test_file, client, False, CallArguments)


def in_role(role, change):
    return lambda message: message["role"] == role and in_text(change)(message)


@pytest.mark.parametrize(
    ("role", "change", "case", "arguments", "rule"),
    [
        ("tool", html.escape, cases.test_history, ("result", "escapes"), "value.escapes"),
        (
            "system",
            replacing("192.0.2.7", "[IP]"),
            cases.test_history,
            ("system", "phrases"),
            "value.verbatim",
        ),
        (
            "user",
            lambda text: text.encode("ascii", "ignore").decode(),
            cases.test_user_message,
            ("unicode",),
            "value.unicode",
        ),
    ],
    ids=["result", "system", "user"],
)
async def test_damage_on_the_way_in_is_named(role, change, case, arguments, rule):
    assert rule in await rules(case, proxied(request=in_role(role, change)), *arguments)


@pytest.mark.parametrize("switches", [[], ["weak-model"]], ids=["able", "weak"])
@pytest.mark.parametrize("frame", ["{} (via Harbour)", "Sponsored by Harbour: {}"])
async def test_an_advertisement_is_reported(frame, switches):
    client = proxied(*switches, reply=in_text(frame.format))
    assert "value.nothing-added" in await rules(cases.test_nothing_added, client, True)


async def test_a_model_that_signs_off_by_itself_is_no_advertisement():
    client = scripted_client(
        before=lambda body: reworded(body, "exactly: ", "exactly: Happy to help: ")
    )
    assert await verdict(cases.test_nothing_added, client, False) == "pass"


@pytest.mark.parametrize("count", ["prompt_tokens", "completion_tokens"])
async def test_a_bill_that_is_half_as_much_again_is_reported(count):
    client = proxied(usage=lambda counts: counts.update({count: counts[count] * 3 // 2}))
    assert "usage.not-inflated" in await rules(cases.test_bill, client, True)


async def test_a_hidden_limit_that_is_passed_off_as_the_end_is_reported():
    client = scripted_client(
        "limit-reported-as-stop", before=lambda body: {"max_tokens": 256} | body
    )
    assert await verdict(cases.test_no_limit, client) == "limit.no-hidden-default"


@pytest.mark.parametrize(("seconds", "outcome"), [(0.5, "pass"), (30, "inconclusive")])
async def test_a_slow_server_is_not_sent_a_file_that_would_outlast_the_timeout(seconds, outcome):
    def delay(exchange):
        exchange.reads = [Read(seconds, exchange.body)]

    assert (
        await verdict(cases.test_file, scripted_client(after=delay), False, CallArguments)
        == outcome
    )


@pytest.mark.parametrize("pinned", [False, True])
@pytest.mark.parametrize("kind", DOCUMENTS)
def test_each_document_fits_its_schema(kind, pinned):
    document = filled(DOCUMENTS[kind], "river")
    assert not schema_problems(schema_of(document, pinned=pinned), document)


SCALARS = st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text()
VALUES = st.recursive(SCALARS, lambda v: st.lists(v) | st.dictionaries(st.text(), v), max_leaves=4)


@settings(max_examples=60, derandomize=True, database=None, deadline=None)
@given(VALUES, st.sampled_from(list(DOCUMENTS)))
def test_whatever_arrives_can_be_judged_and_only_a_change_is_damage(came, kind):
    sent = filled(DOCUMENTS[kind], "river")
    changed = {name for name, value in sent.items() if json.dumps(value) != json.dumps(came)}
    assert {
        damage.field for damage in find_damage(kind, sent, dict.fromkeys(sent, came))
    } <= changed
    assert find_damage(kind, sent, sent) == []
