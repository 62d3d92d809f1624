import json
import re
from itertools import islice

import jsonschema_rs
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from llmconform.providers.local.constraints.enforcer import Enforcer
from llmconform.providers.local.constraints.grammar import (
    GrammarSource,
    JsonValue,
    Regex,
    UnenforceableError,
)
from llmconform.providers.local.constraints.guidance import Guidance
from tests.providers.local.schemas import INTEGER, STRING, array, random_output, record

# Each schema with a value that a decoder must leave the model free to write.
FOR_BOTH = {
    "any-object": ({"type": "object"}, {"a": [1, {"b": None}], "c": "d"}),
    "scalars": (
        record(n={"type": "number"}, i=INTEGER, b={"type": "boolean"}, z={"type": "null"}),
        {"n": -0.5, "i": 10, "b": True, "z": None},
    ),
    "text": (record(s=STRING), {"s": '東京 🦩 "q" \\ \n <|eot_id|>'}),
    "length": (record(s=STRING | {"minLength": 2, "maxLength": 3}), {"s": "é b"}),
    "pattern": (record(s=STRING | {"pattern": "^[a-c]{2}-[0-9]+$"}), {"s": "ab-12"}),
    "enum": (record(e={"enum": ["a", "ab", "鬱", 1, 12, None, '"', [1]]}), {"e": "鬱"}),
    "const": (record(c={"const": 7}, d={"const": "<|eot_id|>"}), {"c": 7, "d": "<|eot_id|>"}),
    "nullable": (
        record(o=record(i=INTEGER) | {"type": ["object", "null"]}, a=array(INTEGER)),
        {"o": {"i": 1}, "a": list(range(25))},
    ),
    "counts": (record(a=array(INTEGER, minItems=2, maxItems=3)), {"a": [1, 2, 3]}),
    "nested": (record(a=array(array(STRING, maxItems=1), minItems=3)), {"a": [[], ["x"], []]}),
    "object-list": (record(a=array(record(s=STRING), maxItems=2)), {"a": [{"s": ""}, {"s": "]"}]}),
    "union": (
        record(u={"anyOf": [record(a=INTEGER), record(b=STRING), array(INTEGER), STRING]}),
        {"u": {"b": "x"}},
    ),
    "union-list": (
        record(a=array({"anyOf": [record(a=INTEGER), array(INTEGER), STRING]})),
        {"a": [{"a": 1}, [], "x"]},
    ),
    "recursive": (record(kids=array({"$ref": "#"})), {"kids": [{"kids": []}, {"kids": []}]}),
    "definitions": (
        record(a={"$ref": "#/$defs/a"}) | {"$defs": {"a": record(i=INTEGER)}},
        {"a": {"i": 1}},
    ),
    "optional": (record(a=INTEGER, b=INTEGER) | {"required": ["a"]}, {"a": 1}),
    "map": ({"type": "object", "additionalProperties": INTEGER}, {"k": 1, "l": 2}),
    "empty": (record(), {}),
}
FOR_LLGUIDANCE = {
    "minimum": INTEGER | {"minimum": 7},
    "multipleOf": INTEGER | {"multipleOf": 7},
    "format": STRING | {"format": "date"},
    "prefixItems": {"type": "array", "prefixItems": [INTEGER, STRING], "items": False},
    "allOf": {"allOf": [STRING, {"maxLength": 2}]},
}
FOR_NEITHER = {
    "uniqueItems": array(INTEGER, uniqueItems=True),
    "oneOf": {"oneOf": [INTEGER, {"type": "number"}]},
    "not": {"not": STRING},
    "pattern": STRING | {"pattern": r"(a+)\1"},
    "$ref": {"$ref": "#/$defs/missing"},
}


@pytest.fixture(scope="module", params=[Guidance, Enforcer])
def decoder(request, vocabulary):
    return request.param(vocabulary)


def samples(decoder, grammar, count=12):
    matcher = decoder.compile(grammar)
    texts = [random_output(matcher, decoder.vocabulary, seed) for seed in range(count)]
    assert texts.count(None) < count / 2
    return [text for text in texts if text is not None]


def accepts(matcher, text):
    matcher = matcher.copy()
    return matcher.feed(text.encode()) and matcher.is_complete()


@pytest.mark.parametrize("name", FOR_BOTH)
def test_output_satisfies_the_schema(decoder, name):
    schema, _ = FOR_BOTH[name]
    for text in samples(decoder, JsonValue(schema)):
        jsonschema_rs.validate(schema, json.loads(text))


@pytest.mark.parametrize("name", FOR_BOTH)
@pytest.mark.parametrize("separators", [(",", ":"), (", ", ": ")])
def test_valid_output_is_not_blocked(decoder, name, separators):
    schema, value = FOR_BOTH[name]
    text = json.dumps(value, ensure_ascii=False, separators=separators)
    assert accepts(decoder.compile(JsonValue(schema)), text)


@pytest.mark.parametrize("text", ['{"a": 1,}', '{"a": [1,]}', '{"a": "\n"}', '{"a": 01}', "[]"])
def test_json_mode_allows_only_a_json_object(decoder, text):
    assert not accepts(decoder.compile(JsonValue({"type": "object"})), text)


@pytest.mark.parametrize("keyword", FOR_LLGUIDANCE)
def test_what_only_llguidance_enforces(vocabulary, keyword):
    schema = record(value=FOR_LLGUIDANCE[keyword])
    for text in samples(Guidance(vocabulary), JsonValue(schema)):
        jsonschema_rs.validate(schema, json.loads(text), validate_formats=True)
    with pytest.raises(UnenforceableError, match=f"'{keyword}'"):
        Enforcer(vocabulary).compile(JsonValue(schema))


@pytest.mark.parametrize("keyword", FOR_NEITHER)
def test_a_refusal_names_the_keyword(decoder, keyword):
    with pytest.raises(UnenforceableError, match=re.escape(keyword)):
        decoder.compile(JsonValue(record(value=FOR_NEITHER[keyword])))


@pytest.mark.parametrize("pinned", [{"enum": [1, 2**53 + 1]}, {"const": {"id": [-(2**53) - 1]}}])
def test_llguidance_is_not_left_to_round_an_integer(vocabulary, pinned):
    with pytest.raises(UnenforceableError, match="a double cannot hold"):
        Guidance(vocabulary).compile(JsonValue(record(value=pinned)))


def test_a_schema_cannot_switch_enforcement_off(vocabulary):
    with pytest.raises(UnenforceableError, match="uniqueItems"):
        Guidance(vocabulary).compile(
            JsonValue(FOR_NEITHER["uniqueItems"] | {"x-guidance": {"lenient": True}})
        )


@pytest.mark.parametrize("pattern", [r"(yes|no)/[0-9]{2}", "^[東京]{2}é$", r"[^a]\n.?"])
def test_regex(decoder, pattern):
    assert all(re.fullmatch(pattern, text) for text in samples(decoder, Regex(pattern)))


@pytest.mark.parametrize("source", ['root ::= "(" root ")" | "x"', 'start: "(" start ")" | "x"'])
def test_grammars(vocabulary, source):
    for text in samples(Guidance(vocabulary), GrammarSource(source)):
        assert text == "(" * text.count(")") + "x" + ")" * text.count("(")
    with pytest.raises(UnenforceableError, match="llguidance"):
        Enforcer(vocabulary).compile(GrammarSource(source))


@pytest.mark.parametrize(
    "grammar",
    [
        Regex("(a"),
        GrammarSource("root ::= missing"),
        GrammarSource(""),
        JsonValue({"type": "colour"}),
    ],
)
def test_malformed_constraints_are_refused(decoder, grammar):
    with pytest.raises(UnenforceableError):
        decoder.compile(grammar)


LEAVES = [
    *(STRING, INTEGER, {"type": "number"}, {"type": "boolean"}, {"type": ["string", "null"]}, {}),
    *(STRING | {"maxLength": 2}, STRING | {"minLength": 2}, STRING | {"pattern": "^a.?$"}),
    *({"enum": ["a", "a b"]}, {"enum": [1, 12, -1.5]}, {"const": "x"}, {"type": "object"}),
]
COUNTS = st.sampled_from(
    [{}, {"minItems": 1}, {"minItems": 2, "maxItems": 3}, {"maxItems": 1}, {"maxItems": 0}]
)
SCHEMAS = st.recursive(
    st.sampled_from(LEAVES),
    lambda inner: st.one_of(
        st.builds(lambda items, counts: array(items, **counts), inner, COUNTS),
        st.builds(record, a=inner, ab=inner),
        st.builds(lambda a, b: record(a=a, b=b) | {"required": ["b"]}, inner, inner),
        st.builds(lambda a, b: {"anyOf": [a, b]}, inner, inner),
    ),
    max_leaves=5,
)


@pytest.mark.slow
@settings(max_examples=200)
@given(schema=SCHEMAS)
def test_any_schema_is_enforced(decoder, schema):
    matcher = decoder.compile(JsonValue(schema))
    walks = (random_output(matcher, decoder.vocabulary, seed) for seed in range(40))
    texts = list(islice(filter(None, walks), 3))
    assert texts, "No walk came to an end."
    for text in texts:
        # 1e999 is JSON too, though no float holds it.
        jsonschema_rs.validate(
            schema, json.loads(text, parse_float=lambda digits: np.nan_to_num(float(digits)).item())
        )
