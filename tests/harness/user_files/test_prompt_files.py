import csv
import io
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from llmconform.harness.user_files.prompt_files import field_remarks, read_prompts
from llmconform.providers.core.errors import SetupError

FIRST, SECOND = "Name a café, please", "Why; and how?"


def asking(text, **fields):
    return {"messages": [{"role": "user", "content": text}], **fields}


@pytest.fixture
def read(tmp_path):
    def read(name, text, encoding="utf-8", field=None):
        (tmp_path / name).write_bytes(text.encode(encoding))
        return read_prompts(str(tmp_path / name), field)[0]

    return read


LAYOUTS = {
    "plain.txt": f"{FIRST}\n\n{SECOND}\n",
    "lines.jsonl": f'{{"prompt": "{FIRST}"}}\n\n{{"Prompt": "{SECOND}", "id": 2}}',
    "strings.jsonl": f'"{FIRST}"\n"{SECOND}"\n',
    "array.json": json.dumps([asking(FIRST), {"question": SECOND}], indent=2),
    "batch.jsonl": "\n".join(json.dumps({"body": asking(t, model="x")}) for t in (FIRST, SECOND)),
    "no-suffix": f'{{"text": "{FIRST}"}}\n{{"text": "{SECOND}"}}\n',
    "commas.csv": f'id,prompt\n1,"{FIRST}"\n2,{SECOND}\n',
    "semicolons.csv": f'ID;PROMPT\n1;{FIRST}\n;\n\n2;"{SECOND}"\n',
    "tabs.tsv": f" Prompt \tid\n{FIRST}\t1\n{SECOND}\t2\n",
    "titled.csv": f'Prompts,\nExported today,\n,\nid,Prompt\n1,"{FIRST}"\n2,{SECOND}\n',
    "titled-alike.csv": f'Prompt\nid,prompt\n1,"{FIRST}"\n2,{SECOND}\n',
    "titled-column.csv": f"Prompts\nQuestion\n{FIRST}\n{SECOND}\n",
    "hinted.csv": f'sep=;\nid;prompt\n1;{FIRST}\n2;"{SECOND}"\n',
    "one-column.csv": f"prompt\n{FIRST}\n{SECOND}\n",
    "quoted-column.csv": f'"prompt"\n"{FIRST}"\n{SECOND}\n',
    "lines.jsonl.txt": f'{{"prompt": "{FIRST}"}}\n{{"prompt": "{SECOND}"}}\n',
    "unicode-text.txt": f"id\tprompt\n1\t{FIRST}\n2\t{SECOND}\n",
    "joined.csv": f'id,prompt\n1,"{FIRST}"\nid,prompt\n2,{SECOND}\n',
}


@pytest.mark.parametrize("name", LAYOUTS)
def test_every_layout_in_every_encoding_gives_the_same_prompts(read, name):
    for encoding in ("utf-8", "utf-8-sig", "utf-16", "utf-32"):
        for newline in ("\n", "\r\n"):
            text = LAYOUTS[name].replace("\n", newline)
            assert read(name, text, encoding) == [asking(FIRST), asking(SECOND)]


def test_a_row_may_set_its_limit_system_prompt_and_tools(read):
    tools = [{"type": "function", "function": {"name": "f"}}]
    cell = json.dumps(tools).replace('"', '""')
    [prompt] = read("a.csv", f'Max Tokens,System,prompt,tools\n32.0,Be brief.,Hi,"{cell}"\n')
    assert [turn["content"] for turn in prompt["messages"]] == ["Be brief.", "Hi"]
    assert (prompt["max_tokens"], prompt["tools"]) == (32, tools)


@pytest.mark.parametrize(
    ("name", "text", "prompts"),
    [
        ("a.csv", "id,question,answer\n1,Name it?,prompt\n2,Sum?,4\n", ["Name it?", "Sum?"]),
        ("a.csv", "question,answer\nName it,prompt\nSum,4\n", ["Name it", "Sum"]),
        ("a.csv", "question\none\nprompt\ntwo\n", ["one", "prompt", "two"]),
        ("a.csv", "prompt\nPut these in order: cat, text\n", ["Put these in order: cat, text"]),
        (
            "a.tsv",
            'id\tprompt\n1\t"To be" - who?\n2\t"Open\n3\tA 12" pizza\n',
            ['"To be" - who?', '"Open', 'A 12" pizza'],
        ),
        ("a.tsv", 'id\tprompt\n1\t"Open\n2\tSize 12"\n', ['"Open', 'Size 12"']),
        ("a.txt", '{"a": 1} is what?\n[1] Why?\n', ['{"a": 1} is what?', "[1] Why?"]),
        ("a.txt", "Sum this up, text\nand more\n", ["Sum this up, text", "and more"]),
    ],
)
def test_a_prompt_that_looks_like_structure_stays_as_typed(read, name, text, prompts):
    assert read(name, text) == list(map(asking, prompts))


def test_a_file_saved_by_excel_for_windows_is_read(read):
    text = "Café, s\u2019il vous plaît"
    assert read("a.csv", f"prompt\r\n{text}\r\n", "cp1252") == [asking(text)]


def test_a_cell_takes_the_type_of_its_parameter(read):
    text = "prompt;temperature;seed;stop;parallel_tool_calls;prompt_cache_key\nHi;0,5;-7;5;FALSE;12"
    wanted = {"temperature": 0.5, "seed": -7, "stop": "5", "parallel_tool_calls": False}
    assert read("a.csv", text) == [asking("Hi", **wanted, prompt_cache_key="12")]


@pytest.mark.parametrize("stop", ["5", "true", '"end"', "[]", ["a", "b"]])
def test_a_string_stays_a_string(read, stop):
    assert read("a.jsonl", json.dumps({"prompt": "7", "stop": stop})) == [asking("7", stop=stop)]


def test_every_field_is_sent_or_named(tmp_path):
    sent = {"seed": 1, "reasoning_effort": "low", "parallel_tool_calls": False}
    rows = [
        {"prompt": "a", "answer": "b", "metadata": {"set": "c"}, **sent},
        asking("a", model="other", stream=False, vendor_knob=3),
    ]
    (file := tmp_path / "a.json").write_text(json.dumps(rows))
    assert read_prompts(str(file)) == (
        [asking("a", **sent), asking("a", vendor_knob=3)],
        ["answer", "metadata", "model", "stream"],
    )


def test_an_instruction_keeps_its_input(read):
    assert read("a.jsonl", '{"instruction": "Sum", "input": "1 2"}') == [asking("Sum\n\n1 2")]


def test_any_column_can_be_named(read):
    assert read("a.csv", "prompt,User Query\nno,yes\n", field="user-query") == [asking("yes")]


@pytest.mark.parametrize(
    ("name", "text", "words"),
    [
        ("a.csv", "a,b\n1,2\n", "line 1: no header .* --prompt-field"),
        ("a.csv", "id,prompt\n1,one\n2,two, three\n", "line 3: there are more cells"),
        ("a.csv", 'id,prompt\n1,"one\n2,two\n', "never closed"),
        ("a.csv", "text,prompt\na,one\nb,\n", "line 3: there is no prompt"),
        ("a.csv", "prompt;max_tokens\none;1.024\n", "line 2: max_tokens is '1.024'"),
        ("a.jsonl", '{"prompt": "a"}\n\n{"prompt": }\n', "line 3, column 12: not valid JSON"),
        ("a.jsonl", '{"prompt": "a"}\n{"prompt": 5}\n', "line 2: a prompt should be text"),
        ("a.json", '["a", {"name": "b"}]', "entry 2: there is no prompt"),
        ("a.json", "[" * 100_000, "line 1: .* more than 100 levels"),
        ("a.txt", '{"prompt": "a", "x": ' + "[" * 5000, "line 1: .* more than 100 levels"),
        ("a.csv", f"prompt,tools\na,{'[' * 600}{']' * 600}", "line 2: .* more than 100 levels"),
        ("a.csv", f"prompt,tools\na,{'[' * 5000}", "line 2: .* more than 100 levels"),
        ("a.csv", "prompt,max_tokens\na,1e9", "line 2: .* the limit is 10,000,000"),
        ("a.csv", "prompt,Prompt\na,b", "line 1: two columns"),
        ("a.csv", "id,frage,antwort\n1,Was,prompt\n2,Wie,so\n", "no header"),
        ("a.csv", 'id,prompt\n1,one\n2,"To be" - who?\n', "line 3: a quote"),
        ("a.csv", "prompt,temperature\none,warm\n", "line 2: temperature is 'warm'"),
        ("a.csv", "prompt,tools\none,[{\n", "line 2: tools is .* JSON"),
        ("a.csv", "messages\n[{'role': 'user'}]\n", "line 2: messages looks like"),
        ("a.txt", '{"a": 1}\n', "line 1: there is no prompt"),
        ("a.jsonl", '{"prompt": "a", "top_p": NaN}', "line 1: top_p is 'nan'"),
        ("a.json", '[{"conversations": []}]', "--conversations takes"),
        ("a.jsonl", '{"timestamp": 0, "input_length": 9}', "--trace takes"),
        ("a.txt", " \n\n", "holds no prompts"),
    ],
    ids=lambda value: value[:20],
)
def test_a_doubtful_file_is_refused_with_its_line_and_cause(read, name, text, words):
    with pytest.raises(SetupError, match=f"{name}.*{words}"):
        read(name, text)


@given(
    st.lists(st.text('ab,;\t|" \né').map(lambda text: f"x{text}x"), min_size=1, max_size=4),
    st.sampled_from(",;\t|"),
)
def test_what_a_spreadsheet_writes_is_read_back(tmp_path_factory, prompts, delimiter):
    file, text = tmp_path_factory.getbasetemp() / "written.csv", io.StringIO()
    csv.writer(text, delimiter=delimiter).writerows([("id", "prompt"), *enumerate(prompts)])
    file.write_bytes(text.getvalue().encode())
    assert read_prompts(str(file))[0] == [asking(prompt) for prompt in prompts]


@pytest.mark.parametrize(
    ("numbers", "is_sent"), [([1, 2, 30], False), ([2, 0, 1], False), ([2, 2, 2], True)]
)
def test_row_numbers_are_not_sent_as_a_count_of_choices(tmp_path, numbers, is_sent):
    (file := tmp_path / "a.csv").write_text("N,prompt\n" + "".join(f"{n},a\n" for n in numbers))
    prompts, unsent = read_prompts(str(file))
    assert (["n" in prompt for prompt in prompts], unsent) == (
        [is_sent] * 3,
        [] if is_sent else ["n"],
    )


def test_remarks_name_every_parameter_and_nothing_private():
    unsent = ["id", "what_is_our_launch_date", "/home/me", "gpu.corp.example"]
    assert field_remarks([asking("a", temperature=23.5)], unsent) == [
        "These fields of the file are sent as request parameters: temperature.",
        "These fields of the file are not sent: id, 3 others.",
    ]


TABLE = "id,prompt,max_tokens\n1,One,20\n2,Two,40\n3,Three,30\n"


@pytest.mark.parametrize(
    "row",
    [",Total,90", "TOTAL:,,90", "6,Grand total,", ",Summe,90", ",Average,30.0", "Total (3 rows),,"],
)
def test_a_row_of_totals_is_left_out_and_named(read, capsys, row):
    assert [prompt["max_tokens"] for prompt in read("a.csv", TABLE + row)] == [20, 40, 30]
    assert "line 5 is left out" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("row", "is_doubted"), [("4,Total recall,7", False), ("4,Mean,7", False), (",All,90", True)]
)
def test_a_row_that_may_be_a_prompt_is_sent(read, capsys, row, is_doubted):
    assert len(read("a.csv", TABLE + row)) == 4
    assert ("looks like a row of totals" in capsys.readouterr().err) == is_doubted


def test_roles_are_read_as_meant_and_a_whole_request_keeps_its_spelling(read):
    rows = [{"messages": [{"role": "Human", "content": "a"}]}, asking("a", model="m", topK=3)]
    assert read("a.json", json.dumps(rows)) == [asking("a"), asking("a", topK=3)]
