import json
import math
import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from llmconform.harness.puppet.family import Call, Family, Thinking, Turn
from llmconform.harness.puppet.template import UnwritableError
from llmconform.harness.reply.request import Asked
from llmconform.harness.results import Outcome
from llmconform.providers.apis import CHAT
from llmconform.providers.core.errors import ApiError, SetupError
from llmconform.suites import test_puppet_scripts as scripts
from llmconform.suites.puppet.script import spellings
from llmconform.suites.puppet.script_files import load_outputs
from tests.suites.puppet.test_cases import run_case
from tests.support.commands import llmconform, summary_of
from tests.support.loopback import served
from tests.support.puppet_engine import PuppetEngine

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


@pytest.mark.parametrize("form", [dict, json.dumps])
def test_an_expected_number_keeps_every_digit(read, form):
    output = read(expected={"tool_calls": [SAVED | {"arguments": form({"n": 10**25 + 1})}]})
    assert output.turn.calls == [Call("save", {"n": 10**25 + 1})]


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
        ({"expected": {"tool_calls": [{"name": "save", "arguments": "{"}]}}, "a JSON object"),
        ({"expected": {"tool_calls": [{"name": "save", "parameters": {}}]}}, "a JSON object"),
        ({"expected": {"tool_calls": [SAVED | {"arguments": {"n": math.nan}}]}}, "a JSON object"),
        ({"tools": [TOOLS[0] | {"type": "Function"}]}, "each tool must be as in Chat"),
        ({"tools": TOOLS[0]}, "`tools` must be an array"),
        ({"tools": ["save"]}, "each tool must be as in Chat"),
        ({"tools": None}, "a call to 'save'. Add that tool"),
        ({"tools": [TOOLS[0] | {"function": {"name": "now"}}]}, "a call to 'save'. Add that tool"),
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


def test_text_around_a_call_is_judged_leniently(read):
    expected = {"content": "Before  after", "tool_calls": [SAVED]}
    assert read(raw_output=f"Before {RAW} after", expected=expected).script(TAGGED).lenient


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


def saving(text):
    call = {"name": "save", "arguments": {"text": text}}
    raw = f"<tool_call>{json.dumps(call)}</tool_call>"
    return {"raw_output": raw, "expected": {"tool_calls": [call]}}


BROKEN = {"raw_output": "{oops", "expected": None}
CUT = MALFORMED | {"raw_output": RAW[:-20], "tags": ["truncated"]}


@pytest.mark.parametrize(
    ("habits", "fields", "rules", "ending"),
    [
        ("", {}, set(), None),
        ("", SAYS | {"tools": None, "thinking": False}, set(), None),
        ("", THINKS | {"raw_output": "<think>Hm.</think>Hi."}, set(), None),
        ("", CUT, set(), None),
        ("steers", CUT | {"raw_output": '<tool_call>["7 and more'}, set(), Outcome.UNSUPPORTED),
        ("closes-cut-calls", CUT, {"puppet.cut-reported"}, None),
        ("trims", saving(" a"), {"puppet.arguments"}, None),
        ("", {"family": "any", "raw_output": "[CALL]save{}"}, set(), Outcome.UNSUPPORTED),
        ("", {"raw_output": "[CALL]save{}"}, {"puppet.calls"}, None),
        ("", saving("9" * 9000), set(), Outcome.INCONCLUSIVE),
        ("", SAYS | {"raw_output": f"Hi.{END}Hi."}, set(), Outcome.INCONCLUSIVE),
        (
            "fails-on-json",
            BROKEN | {"expected_error": {"accept": ["exception"]}},
            set(),
            Outcome.UNSUPPORTED,
        ),
    ],
)
async def test_a_script_is_played_and_judged(read, puppet_folder, habits, fields, rules, ending):
    output = read(**fields)
    faults, ended = await run_case(puppet_folder, habits, "chat", scripts.test_play, False, output)
    assert ({rule for rule, _ in faults}, ended) == (rules, ending)


@pytest.mark.parametrize(("habits", "rule"), [("", "served"), ("steers", "not-steered")])
async def test_an_error_is_not_blamed_on_a_script_that_a_grammar_changed(
    read, puppet_folder, monkeypatch, habits, rule
):
    parsed = PuppetEngine.parsed

    def refusing_whole_calls(self, writer, output, *state):
        if "</tool_call>" in output:
            raise ApiError("Failed to parse input", status=500)
        return parsed(self, writer, output, *state)

    monkeypatch.setattr(PuppetEngine, "parsed", refusing_whole_calls)
    output = read(**saving("7 and more"))
    faults, _ = await run_case(puppet_folder, habits, "chat", scripts.test_play, False, output)
    assert {name for name, _ in faults} == {f"puppet.{rule}"}


@pytest.mark.slow
def test_check_plays_a_file_in_every_api_or_names_its_mistake(puppet_folder, tmp_path):
    (tmp_path / "good.json").write_text(json.dumps(ENTRY, indent=2))
    (tmp_path / "bad.json").write_text(json.dumps(ENTRY | {"tools": {}}))
    with served(PuppetEngine(puppet_folder)) as url:
        check = ("check", "--provider", f"{url}#puppet", "--puppet", puppet_folder, "--api", "all")
        good, bad = (
            llmconform(*check, "--area", "puppet-scripts", *options, cwd=tmp_path)
            for options in (("--scripts", "good.json", "--out", "run"), ("--scripts", "bad.json"))
        )
    assert good.returncode == 0, good.stdout
    assert [summary_of(tmp_path / "run", api)["cases"]["pass"] for api in range(3)] == [2, 2, 2]
    assert bad.returncode == 2
    assert "bad.json, line 1: `tools` must be an array." in bad.stderr
