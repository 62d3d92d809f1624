import json

import pytest

from llmconform.harness.bench.workload.conversation_files import read_conversations
from llmconform.providers.core.errors import SetupError
from tests.support.commands import llmconform


@pytest.fixture
def read(tmp_path):
    def read(*entries, **options):
        (tmp_path / "c.json").write_text(json.dumps(entries, indent=1))
        return read_conversations(str(tmp_path / "c.json"), 7, **options)

    return read


def share_gpt(*turns):
    return {"id": "a", "conversations": [{"from": who, "value": text} for who, text in turns]}


def contents(plan):
    return [[message["content"] for message in turn.messages] for turn in plan.turns]


ANSWER = "x" * 38
TURNS = [("human", "one"), ("gpt", ANSWER), ("human", "two")]
CHAT = [
    {"role": {"human": "user", "gpt": "assistant"}[who], "content": text} for who, text in TURNS
]


@pytest.mark.parametrize(
    "entry",
    [
        share_gpt(*TURNS),
        share_gpt(("gpt", "left over from a split"), *TURNS),
        {"conversations": [{"value": text} for _, text in TURNS]},
        {"Messages": CHAT},
        CHAT,
        {"messages": [{"role": who.title(), "content": text} for who, text in TURNS]},
        {"conversations": json.dumps(share_gpt(*TURNS)["conversations"])},
        share_gpt(*TURNS)["conversations"],
    ],
)
def test_every_layout_gives_the_same_turns_with_the_recorded_lengths(read, entry):
    [plan], _ = read(entry)
    assert contents(plan) == [["one"], ["two"]]
    assert [(turn.limit, turn.recorded) for turn in plan.turns] == [(10, CHAT[1]), (7, None)]


def test_questions_alone_are_each_a_turn_and_parameters_are_kept(read):
    plans, remarks = read({"turns": ["one", "two"], "system": "Hi", "top_p": 0.5, "topic": "t"})
    assert (contents(plans[0]), plans[0].fields) == ([["Hi", "one"], ["two"]], {"top_p": 0.5})
    assert remarks[-1].endswith("not sent: topic.")


def test_a_conversation_without_a_user_is_left_out_and_counted(read):
    plans, remarks = read(share_gpt(), share_gpt(("gpt", "Hi")), CHAT, fixed_limit=True)
    assert ([turn.limit for turn in plans[0].turns], "In 2 more" in remarks[1]) == ([7, 7], True)


@pytest.mark.parametrize(
    ("entry", "words"),
    [
        ({"prompt": "a"}, "entry 2: there is no list of turns"),
        (share_gpt(("robot", "a")), "entry 2: turn 1 is from 'robot'"),
        ({"messages": [CHAT[0], 5]}, "entry 2: turn 2 needs"),
        ({"messages": [{"role": "user"}]}, "entry 2: turn 1 has no `content`"),
    ],
)
def test_a_doubtful_entry_is_refused_with_its_place(read, entry, words):
    with pytest.raises(SetupError, match=words):
        read({"messages": CHAT}, entry)


def last_messages(plan):
    *earlier, last = plan.turns
    return [m for turn in earlier for m in (*turn.messages, turn.recorded)] + last.messages


FUNCTION = {"name": "w", "parameters": {"type": "object"}}
CALL = {"name": "w", "arguments": {"a": 1}}
TAGGED = f"<tool_call>\n{json.dumps(CALL)}\n</tool_call>"
ASK = {"role": "user", "content": "Hot?"}
WITH_TOOLS = [
    share_gpt(
        ("human", "Hot?"), ("function_call", json.dumps([CALL] * 2)), ("observation", "[3, 4]")
    ),
    share_gpt(
        ("human", "Hot?"),
        ("gpt", TAGGED * 2),
        ("tool", "<tool_response>\n3\n</tool_response><tool_response>4</tool_response>"),
    ),
    share_gpt(
        ("human", "Hot?"), *[("tool_call", json.dumps(CALL))] * 2, ("tool", "3"), ("tool", "4")
    ),
    {
        "messages": [
            ASK,
            {"role": "assistant", "tool_calls": [{"function": CALL}] * 2},
            *({"role": "Tool", "content": result} for result in (3, 4)),
        ]
    },
]
WITH_TOOLS = [entry | {"tools": json.dumps([FUNCTION])} for entry in WITH_TOOLS]
ODD = [
    share_gpt(("human", "Hot?"), ("gpt", "<tool_call>"), ("tool", "x")),
    share_gpt(("human", "Hot?"), ("function_call", json.dumps(CALL)), ("human", "Stop")),
    share_gpt(("human", "Hi"), ("gpt", "One"), ("gpt", "Two"), ("human", "More")),
]


@pytest.mark.parametrize("entry", WITH_TOOLS)
def test_every_way_of_writing_calls_gives_chats(read, entry):
    [plan], _ = read(entry)
    ids, function = ["call00001", "call00002"], {"name": "w", "arguments": '{"a":1}'}
    calls = [{"id": id, "type": "function", "function": function} for id in ids]
    assert last_messages(plan) == [
        ASK,
        {"role": "assistant", "content": None, "tool_calls": calls},
        {"role": "tool", "tool_call_id": ids[0], "content": "3"},
        {"role": "tool", "tool_call_id": ids[1], "content": "4"},
    ]
    assert plan.fields == {"tools": [{"type": "function", "function": FUNCTION}]}


def test_no_turn_is_lost_where_chat_has_no_such_turn(read):
    plans, _ = read(*ODD)
    histories = list(map(last_messages, plans))
    assert [[m["role"] for m in own] for own in histories] == [["user", "assistant", "user"]] * 3
    assert [[m["content"] for m in own[1:]] for own in histories] == [
        ["<tool_call>", "x"],
        ['{"name":"w","arguments":"{\\"a\\":1}"}', "Stop"],
        ["One\n\nTwo", "More"],
    ]


def test_the_model_that_a_data_set_names_does_not_make_it_a_request(read):
    plans, remarks = read({"model": "m", "conversation": CHAT, "language": "en"})
    assert (plans[0].fields, remarks[-1].endswith("not sent: language, model.")) == ({}, True)


@pytest.mark.slow
@pytest.mark.parametrize("api", ["chat", "messages", "responses"])
def test_a_server_takes_every_turn(tmp_path, api):
    (tmp_path / "c.json").write_text(json.dumps(WITH_TOOLS + ODD))
    options = f"--provider scripted --api {api} --conversations c.json --requests 7 --out run"
    llmconform("bench", *options.split(), cwd=tmp_path)
    samples = (tmp_path / "run/samples.jsonl").read_text().splitlines()
    assert [json.loads(line)["status"] for line in samples] == [200] * 14


def test_a_training_field_of_a_turn_is_named_and_not_sent(read):
    plans, remarks = read({"messages": [ASK | {"weight": 0, "name": "Al"}]})
    assert last_messages(plans[0]) == [ASK | {"name": "Al"}]
    assert remarks[-1].endswith("not sent: weight.")
