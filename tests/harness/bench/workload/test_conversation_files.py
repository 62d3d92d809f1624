import json

import pytest

from llmconform.harness.bench.workload.conversation_files import read_conversations
from llmconform.providers.errors import SetupError


@pytest.fixture
def read(tmp_path):
    def read(*entries, **options):
        (tmp_path / "c.json").write_text(json.dumps(entries, indent=1))
        return read_conversations(str(tmp_path / "c.json"), 7, **options)

    return read


def share_gpt(*turns):
    return {"id": "a", "conversations": [{"from": who, "value": text} for who, text in turns]}


def said(script):
    return [[message["content"] for message in cue.messages] for cue in script.cues]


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
    ],
)
def test_every_layout_gives_the_same_turns_with_the_recorded_lengths(read, entry):
    [script] = read(entry).scripts
    assert said(script) == [["one"], ["two"]]
    assert [(cue.limit, cue.recorded) for cue in script.cues] == [(10, CHAT[1]), (7, None)]


def test_questions_alone_are_each_a_turn_and_parameters_are_kept(read):
    scripts, remarks = read({"turns": ["one", "two"], "system": "Hi", "top_p": 0.5, "topic": "t"})
    assert (said(scripts[0]), scripts[0].fields) == ([["Hi", "one"], ["two"]], {"top_p": 0.5})
    assert remarks[-1].endswith("not sent: topic.")


def test_a_conversation_without_a_user_is_left_out_and_counted(read):
    scripts, remarks = read(share_gpt(), share_gpt(("gpt", "Hi")), CHAT, fixed_limit=True)
    assert ([cue.limit for cue in scripts[0].cues], "In 2 more" in remarks[1]) == ([7, 7], True)


@pytest.mark.parametrize(
    ("entry", "words"),
    [
        ({"prompt": "a"}, "entry 2: there is no list of turns"),
        (share_gpt(("robot", "a")), "entry 2: turn 1 is from 'robot'"),
        ({"messages": [CHAT[0], 5]}, "entry 2: turn 2 needs"),
    ],
)
def test_a_doubtful_entry_is_refused_with_its_place(read, entry, words):
    with pytest.raises(SetupError, match=words):
        read({"messages": CHAT}, entry)
