import json
import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from llmconform.harness.puppet.family import Call, Family, Thinking, Turn
from llmconform.harness.puppet.template import UnwritableError
from llmconform.harness.reply.request import Asked
from llmconform.providers.apis import CHAT
from llmconform.providers.core.errors import SetupError
from llmconform.suites.puppet.script import spellings
from llmconform.suites.puppet.script_files import load_outputs

END = "<|im_end|>"
JSON_CALL = '{"name": "{{ c.name }}", "arguments": {{ c.arguments|tojson }}}'
# How each made-up family writes the call `c`. Some share their tags, and some the words inside.
CALLS = {
    "tagged JSON": f"<tool_call>{JSON_CALL}</tool_call>",
    "bare JSON": JSON_CALL,
    "tagged name": "<tool_call>{{ c.name }} {{ c.arguments|tojson }}</tool_call>",
    "namespace": "<|call|>functions.{{ c.name }}<|with|>{{ c.arguments|tojson }}",
}
TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n THOUGHT{{ m.content }}"
    "{% for call in m.tool_calls %}{% set c = call.function %}CALL{% endfor %}<|im_end|>"
    "{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n PROMPT{% endif %}"
).replace("\n ", "\n")
THOUGHT = "{% if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}"
PROMPT = "<think>{% if enable_thinking is false %}</think>{% endif %}"


def family(call, thinks=True):
    source = TEMPLATE.replace("CALL", CALLS[call]).replace("THOUGHT", THOUGHT * thinks)
    return Family(source.replace("PROMPT", PROMPT * thinks), "<s>", END)


FAMILIES = {name: family(name) for name in CALLS}
TAGGED = FAMILIES["tagged JSON"]
TOOLS = [{"type": "function", "function": {"name": "save"}}]
RAW = '<tool_call>{"name": "save", "arguments": {"text": "Zoë"}}</tool_call>'
SAVED = {"name": "save", "arguments": {"text": "Zoë"}}
ENTRY = {"id": "one", "tools": TOOLS, "raw_output": RAW, "expected": {"tool_calls": [SAVED]}}
MALFORMED = {"expected": None, "expected_error": {}}


@pytest.fixture(scope="module")
def read(tmp_path_factory):
    """Gives a function that reads ENTRY from a file, with some fields changed."""
    file = tmp_path_factory.mktemp("scripts") / "mine.jsonl"

    def read(**fields):
        file.write_text(json.dumps(ENTRY | fields))
        [output] = load_outputs([file]).values()
        return output

    return read


def is_played(output, family):
    try:
        return bool(output.script(family))
    except UnwritableError:
        return False


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("line_end", ["\n", "\r\n"])
@pytest.mark.parametrize(("value", "indent"), [(ENTRY, None), (ENTRY, 2), ([ENTRY], 2)])
def test_a_file_reads_alike_however_it_was_saved(tmp_path, value, indent, line_end, encoding):
    text = json.dumps(value, indent=indent, ensure_ascii=False) + "\n\n"
    (tmp_path / "mine.json").write_text(text, encoding, newline=line_end)
    [output] = load_outputs([tmp_path / "mine.json"]).values()
    assert (output.id, output.text, output.tools) == ("one", RAW, TOOLS)
    assert output.turn == Turn(calls=[Call("save", {"text": "Zoë"})])


def test_a_folder_gives_the_scripts_of_all_its_files_and_no_other_data(tmp_path):
    (tmp_path / "deeper").mkdir()
    (tmp_path / "deeper/a.jsonl").write_text(json.dumps(ENTRY | {"id": None}))
    (tmp_path / "b.json").write_text(json.dumps([ENTRY | {"id": "b/c d"}], indent=2))
    (tmp_path / "family.json").write_text('{"markers": []}')
    assert list(load_outputs([tmp_path])) == ["b-c-d", "a-1"]


def test_an_expected_call_may_be_pasted_from_a_reply(read):
    call = {"id": "c1", "function": {"name": "save", "arguments": '{"text": "Zoë"}'}}
    assert read(expected={"role": "assistant", "content": None, "tool_calls": [call]}) == read()


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"raw_output": ["a"]}, "`raw_output`, the string"),
        ({"raw_output": "a\ud83d"}, "lone surrogate '\\ud83d'"),
        ({"expected": {"content": "\udc00"}}, "lone surrogate"),
        ({"expected": None}, "either `expected` or `expected_error`"),
        ({"expected_error": {}}, "not both"),
        ({"expected": "Hi."}, "`expected` must be an object"),
        ({"expected": {"text": "Hi."}}, "not 'text'"),
        ({"expected": {"content": 1}}, "`content` must be a string"),
        ({"expected": {"tool_calls": [{"name": "save", "arguments": "{"}]}}, "its `arguments`"),
        ({"expected": {"tool_calls": [{"name": "save", "parameters": {}}]}}, "its `arguments`"),
        ({"tools": TOOLS[0]}, "`tools` must be an array"),
        ({"tools": ["save"]}, "each tool must be as in Chat"),
        ({"tools": None}, "a call to 'save'. Add that tool"),
        ({"tools": [{"function": {"name": "now"}}]}, "a call to 'save'. Add that tool"),
        ({"tags": "truncated"}, "`tags` must be an array"),
        ({"thinking": "false"}, "`thinking` must be true or false"),
        ({"spec_version": "1.0"}, "spec_version is not 0.x"),
    ],
)
def test_a_mistake_is_named_with_its_line(read, fields, cause):
    with pytest.raises(SetupError, match=rf"mine\.jsonl, line 1: .*{re.escape(cause)}"):
        read(**fields)


@pytest.mark.parametrize(
    ("text", "cause"),
    [(None, "Cannot read"), ("\n", "holds no scripts"), (json.dumps([ENTRY] * 2), "id 'one'")],
)
def test_a_file_that_cannot_be_used_is_named(tmp_path, text, cause):
    if text:
        (tmp_path / "mine.json").write_text(text)
    with pytest.raises(SetupError, match=cause) as caught:
        load_outputs([tmp_path / "mine.json"])
    assert "mine.json" in str(caught.value)


PIECES = ["a", "é", " ", "\n", '"', "\\", "\u2028", "<tool_call>", "</think>", "<b>", "[ARGS]"]
values = st.lists(st.sampled_from(PIECES), max_size=4).map("".join)


@settings(max_examples=40, derandomize=True, database=None, deadline=None)
@given(st.sampled_from(list(CALLS)), st.lists(values, min_size=1, max_size=2), st.booleans())
def test_a_collections_entry_is_played_by_its_own_family_alone(read, own, texts, has_text):
    turn = Turn("Saving." * has_text, [Call("save", {"text": text}) for text in texts])
    written = FAMILIES[own].answer(turn)
    expected = {"content": turn.text, "tool_calls": [call._asdict() for call in turn.calls]}
    fields = {"raw_output": written.removesuffix(END), "expected": expected}
    output = read(family="any", **fields)
    assert [name for name, one in FAMILIES.items() if is_played(output, one)] == [own]
    script = output.script(FAMILIES[own])
    assert (script.answer, script.turn, script.written_after) == (written, turn, Thinking.FREE)
    assert all(is_played(read(**fields), one) for one in FAMILIES.values())


def test_a_call_without_its_namespace_is_still_in_the_format(read):
    output = read(family="any", raw_output='<|call|>save<|with|>{"text": "Zoë"}')
    assert is_played(output, FAMILIES["namespace"])


def test_a_cut_call_is_known_by_what_precedes_its_name(read):
    raw = '<tool_call>{"name": "save", "arguments": {"text": "<html>'
    output = read(family="any", raw_output=raw, tags=["truncated"], **MALFORMED)
    assert [name for name, one in FAMILIES.items() if is_played(output, one)] == ["tagged JSON"]


def test_a_malformed_output_without_a_name_is_known_by_its_prompt(read):
    fields = {"family": "any", "raw_output": "<tool_call>oops</tool_call>", **MALFORMED}
    assert is_played(read(generation_prompt="<|im_start|>assistant\n", **fields), TAGGED)
    assert not is_played(read(generation_prompt="<|assistant|>", **fields), TAGGED)


def test_a_family_that_does_not_reason_leaves_reasoning_aside(read):
    output = read(family="any", raw_output=f"<think></think>{RAW}")
    assert is_played(output, TAGGED)
    assert not is_played(output, family("tagged JSON", thinks=False))


def test_only_a_collections_unusual_spelling_is_judged_leniently(read):
    tight = RAW.replace(": ", ":")
    assert read(family="any", raw_output=tight).script(TAGGED).lenient
    assert not read(family="any").script(TAGGED).lenient
    assert not read(raw_output=tight).script(TAGGED).lenient


THINKS = {"expected": {"content": "Hi.", "reasoning_content": "Hm."}}
SAYS = {"raw_output": "Hi.", "expected": {"content": "Hi."}}


@pytest.mark.parametrize(
    ("fields", "after", "when_open", "when_free"),
    [
        (THINKS | {"raw_output": "<think>Hm.</think>Hi."}, "free", "Hm.</think>Hi.", None),
        (THINKS | {"raw_output": "Hm.</think>Hi."}, "open", None, "<think>Hm.</think>Hi."),
        (SAYS | {"raw_output": "</think>Hi."}, "open", None, "<think></think>Hi."),
        (SAYS, "free", "</think>Hi.", None),
        (SAYS | {"thinking": False}, "closed", "</think>Hi.", None),
        (SAYS | {"generation_prompt": "<think></think>\n"}, "closed", "</think>Hi.", None),
        (MALFORMED | {"raw_output": "Hm", "thinking": True}, "open", None, "<think>Hm"),
        (MALFORMED | {"raw_output": "Hm</think>{"}, "open", None, "<think>Hm</think>{"),
    ],
)
def test_reasoning_is_moved_to_suit_the_servers_prompt(read, fields, after, when_open, when_free):
    script, asked = read(**fields).script(TAGGED), Asked(CHAT.request({"messages": []}))
    assert script.written_after == after
    for thinking, moved in (Thinking.OPEN, when_open), (Thinking.FREE, when_free):
        [way] = spellings(script, TAGGED, asked, thinking, False).values()
        assert way.text == (moved or fields["raw_output"]) + END
