import json
from dataclasses import replace

import jsonschema_rs
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from llmconform.providers.dialects.chat import ToolOffer
from llmconform.providers.local.compiler import Compiler, OnlyCalls
from llmconform.providers.local.constraints.enforcer import Enforcer
from llmconform.providers.local.constraints.guidance import Guidance
from llmconform.providers.local.constraints.python_constants import PythonConstants
from llmconform.providers.local.output import CallParser, CallStart, Content
from llmconform.providers.local.tool_formats import FORMATS, Parameters, PastCall
from tests.providers.local.schemas import INTEGER, STRING, array, random_output, record

NAMES = ["get", "get_time", "a-b", "brave_search", "code_interpreter"]
OFFER = ToolOffer({name: {} for name in NAMES}, [], forced=False, parallel=True)
TRICKY = ["</tool_call>", "</function>", "<|python_tag|>", '"}', "')]", "\\", '"""', "get(", "東🦩"]
TEXTS = st.lists(st.text(max_size=4) | st.sampled_from(TRICKY), max_size=3).map("".join)
KEYS = st.sampled_from(["city", "code", "query", "True", "a b"]) | TEXTS
VALUES = st.recursive(
    st.none()
    | st.booleans()
    | st.integers()
    | st.floats(allow_nan=False, allow_infinity=False)
    | TEXTS,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(KEYS, inner, max_size=2),
    max_leaves=4,
)
CALLS = st.lists(
    st.builds(PastCall, st.sampled_from(NAMES), st.dictionaries(KEYS, VALUES, max_size=3)),
    min_size=1,
    max_size=3,
)


def parse(form, chunks, offer=OFFER, truncated=False):
    parser, content, calls = CallParser(form, offer), "", []
    parts = [part for chunk in chunks for part in parser.feed(chunk)]
    for part in [*parts, *parser.close(truncated=truncated)]:
        if isinstance(part, Content):
            content += part.text
        elif isinstance(part, CallStart):
            calls.append([part.name, ""])
        else:
            calls[-1][1] += part.text
    return content, [
        PastCall(name, text if truncated else json.loads(text)) for name, text in calls
    ]


@pytest.mark.parametrize("form", FORMATS.values(), ids=FORMATS)
@settings(max_examples=60)
@given(
    calls=CALLS,
    said=st.sampled_from(["", "If a < b [1] {x}."]),
    sizes=st.randoms(use_true_random=True),
)
def test_calls_round_trip_under_any_chunking(form, calls, said, sizes):
    text = f"{said}\n{form.write(calls)}"
    cuts = [0, *sorted(sizes.sample(range(len(text)), len(text) // 4)), len(text)]
    for chunks in ([text], text, map(text.__getitem__, map(slice, cuts, cuts[1:]))):
        assert parse(form, chunks) == (said, calls)


@pytest.mark.parametrize("form", FORMATS.values(), ids=FORMATS)
@pytest.mark.parametrize(
    "text",
    [
        '{"name": "Bob", "age": 3}',
        "[1, 2] or [other(x)]",
        "a <tool",
        "<func ",
        "a <tool_call",
        "a <tool_call is a tag",
        '{"name": "get',
    ],
)
def test_text_that_only_resembles_a_call_is_content(form, text):
    assert parse(form, text) == (text, [])


@pytest.mark.parametrize("form", FORMATS.values(), ids=FORMATS)
def test_arguments_stream_before_the_call_ends(form):
    text = form.write([PastCall("get", {"city": "Ulaanbaatar"})])
    cut = text[: text.index("baatar")]
    assert parse(form, cut, truncated=True) == ("", [PastCall("get", '{"city": "Ulaan')])


@pytest.mark.parametrize(
    ("form", "text", "calls"),
    [
        (
            "llama-json",
            '<|python_tag|>{\n    "type": "function",\n    "name": "get",\n'
            '    "parameters": {\n "n": 1}\n}',
            [("get", {"n": 1})],
        ),
        (
            "llama-json",
            '<|python_tag|>brave_search.call(query="gold")',
            [("brave_search", {"query": "gold"})],
        ),
        (
            "llama-json",
            '<|python_tag|>print("a")\nb = {}',
            [("code_interpreter", {"code": 'print("a")\nb = {}'})],
        ),
        (
            "hermes",
            '<tool_call>{"arguments": {"n": 1}, "name": "get"}</tool_call>',
            [("get", {"n": 1})],
        ),
        ("hermes", '<tool_call {"name": "get", "arguments": {}}', [("get", {})]),
        ("hermes", '<tool_call>\n{"name": "get"}\n</tool_call>', [("get", {})]),
        (
            "python-list",
            "<|python_start|>[get(a='it\\'s', b=(1, .5,), c={k=None}, "
            "d='''x'y''',), a-b()]<|python_end|>",
            [("get", {"a": "it's", "b": [1, 0.5], "c": {"k": None}, "d": "x'y"}), ("a-b", {})],
        ),
    ],
)
def test_other_ways_that_models_write_calls(form, text, calls):
    assert parse(FORMATS[form], text) == parse(FORMATS[form], [text]) == ("", calls)


def test_a_broken_call_loses_its_markup_but_not_its_text():
    assert parse(FORMATS["hermes"], "So<tool_call> no idea</tool_call>") == ("So no idea", [])


SCHEMAS = {
    "get": record(n=INTEGER, more=array({"$ref": "#"}, maxItems=1), s=STRING)
    | {"required": ["more"]},
    "get_time": record(),
    "a-b": record(**{"not a name": {"type": "boolean"}}),
    "brave_search": record(query=STRING),
    "code_interpreter": record(code=STRING),
}


@pytest.mark.parametrize("decoder", [Guidance, Enforcer])
@pytest.mark.parametrize("form", FORMATS.values(), ids=FORMATS)
@pytest.mark.parametrize("parallel", [True, False])
@pytest.mark.parametrize("ordered", [True, False])
def test_whatever_the_grammar_allows_parses_to_valid_calls(
    decoder, form, parallel, ordered, vocabulary
):
    tools = {name: Parameters(SCHEMAS[name], ordered) for name in NAMES}
    offer = replace(OFFER, forced=True, parallel=parallel)
    constraint = decoder(vocabulary).compile(form.grammar(tools, parallel=parallel))
    if form.has_python_constants:
        constraint = PythonConstants(vocabulary, constraint)
    constraint = OnlyCalls(vocabulary, constraint)
    texts = list(
        filter(None, (random_output(constraint, vocabulary, seed, 300) for seed in range(10)))
    )
    assert len(texts) > 5
    for text in texts:
        content, calls = parse(form, text, offer)
        assert not content
        assert len(calls) == 1 or (parallel and calls), text
        for name, arguments in calls:
            jsonschema_rs.validate(SCHEMAS[name], arguments)


@pytest.fixture(scope="module", params=[Guidance, Enforcer])
def written(request, vocabulary):
    """Returns what comes out when the model wants to write a text, with the tool `f` on offer."""
    decoder = request.param(vocabulary)

    def write(form, text, schema, *, forced=False, strict=False):
        function = {"name": "f", "parameters": schema, "strict": strict}
        offer = ToolOffer({"f": function}, [], forced, parallel=True)
        constraint, output = Compiler(decoder, form).with_tools(offer).copy(), b""
        for wanted in [*vocabulary.encode_output(text.encode()), vocabulary.end_tokens[0]]:
            scores = np.zeros(len(vocabulary.pieces), np.float32)
            scores[wanted] = 1
            output += vocabulary.piece(constraint.choose(scores))
        return output.decode(errors="replace")

    return write


ANY_KEYS = record(a=INTEGER, ab=STRING, c=INTEGER) | {"required": ["ab", "c"]}
BOOLEAN = {"type": "boolean"}
MANY_KEYS = [f"k{n}" for n in range(65)]


@pytest.mark.parametrize("form", FORMATS.values(), ids=FORMATS)
@pytest.mark.parametrize(
    ("schema", "arguments"),
    [
        (ANY_KEYS, {"c": 1, "a": 2, "ab": "x"}),
        (ANY_KEYS, {"c": 1, "ab": "x"}),
        (ANY_KEYS | {"required": []}, {}),
        (record(**{"dry-run": BOOLEAN, "größe": STRING}), {"größe": "a", "dry-run": False}),
        (record(**{'a "b"/\\': BOOLEAN, "": INTEGER}), {"": 1, 'a "b"/\\': True}),
        (record(a={"type": "object"}), {"a": {"b": [1, None, True], "None": "a=True"}}),
        (record(Name={"type": "null"}, To={"const": True}), {"To": True, "Name": None}),
        (record(**dict.fromkeys(MANY_KEYS[:64], INTEGER)) | {"required": []}, {"k63": 1, "k0": 2}),
        (record(**dict.fromkeys(MANY_KEYS, INTEGER)) | {"required": []}, {"k0": 1, "k64": 2}),
    ],
)
def test_a_valid_call_that_nothing_forced_is_not_steered(written, form, schema, arguments):
    text = form.write([PastCall("f", arguments)])
    if len(schema["properties"]) > 64 and form.has_python_constants:
        text = f"[f(**{json.dumps(arguments)})]"
    assert written(form, text, schema) == text


@pytest.mark.parametrize("form", FORMATS.values(), ids=FORMATS)
@pytest.mark.parametrize(
    "arguments", [{"c": 1}, {"c": 1, "ab": "x", "d": 1}, {"c": True, "ab": "x"}], ids=str
)
def test_a_call_in_any_order_is_still_held_to_the_schema(written, form, arguments):
    text = form.write([PastCall("f", arguments)])
    assert written(form, text, ANY_KEYS) != text


@pytest.mark.parametrize("bound", ["forced", "strict"])
def test_forced_and_strict_json_keeps_the_schemas_order(written, bound):
    text = FORMATS["hermes"].write([PastCall("f", {"c": 1, "ab": "x"})])
    assert '"arguments": {"a' in written(FORMATS["hermes"], text, ANY_KEYS, **{bound: True})


@pytest.mark.parametrize(
    ("text", "schema"),
    [
        ("[f(a=Tru)]", record(a=BOOLEAN)),
        ("[f(a=None)]", record(a=BOOLEAN)),
        ("[f(a=False)]", record(a={"const": True})),
        ('[f(a="=True")]', record(a={"const": "=true"})),
        ("[f(a=1, True_b=1)]", record(a=INTEGER, true_b=INTEGER)),
        ("[f(a=1, a=1)]", record(a=INTEGER, b=INTEGER) | {"required": []}),
    ],
)
def test_python_calls_that_the_schema_rules_out(written, text, schema):
    assert written(FORMATS["python-list"], text, schema) != text


def test_a_constant_that_was_begun_is_finished(written):
    assert written(FORMATS["python-list"], "[f(a=T~~~~)]", record(a=BOOLEAN)).startswith(
        "[f(a=True"
    )


def test_prose_may_name_the_tag_but_a_call_must_close_it(written):
    hermes = FORMATS["hermes"]
    for text in ("It is <tool_call", "A <tool_call is a tag."):
        assert written(hermes, text, ANY_KEYS) == text
    assert not written(hermes, "<tool_call\n{", ANY_KEYS).startswith("<tool_call\n")
