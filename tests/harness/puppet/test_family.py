"""What is learned from templates of each shape, and what they are known not to write."""

import pytest

from llmconform.harness.puppet.family import Call, Family, Thinking, Turn
from llmconform.harness.puppet.template import UnwritableError
from tests.support.puppet_engine import THINKER

CALL = Call("f", {"a": "b"})
EACH_CALL = "{% for c in m.tool_calls or [] %}{% set f = c.function %}"
EACH_ARGUMENT = "{% for k, v in f.arguments.items() %}"
# A turn has no end of its own, and a value is written as it is between two tags.
OPEN_TURNS = (
    "{% for m in messages %}<|{{ m.role }}|>{{ m.content }}" + EACH_CALL + "<tool_call>{{ f.name }}"
    + EACH_ARGUMENT + "<arg_key>{{ k }}</arg_key><arg_value>{{ v }}</arg_value>{% endfor %}"
    "</tool_call>{% endfor %}{% endfor %}{% if add_generation_prompt %}<|assistant|>{% endif %}"
)  # fmt: skip
# Each part has a channel, a call has an end of its own, and text beside it becomes reasoning.
CHANNELS = (
    "{% for m in messages %}<|start|>{{ m.role }}"
    "{% set thought = m.thinking or (m.tool_calls and m.content) %}"
    "{% if thought %}<|channel|>thought<|message|>{{ thought }}<|end|><|start|>assistant{% endif %}"
    "{% if m.tool_calls %}{% set f = m.tool_calls[0].function %}"
    "<|channel|>{{ f.name }}<|message|>{{ f.arguments | tojson }}<|call|>"
    "{% else %}<|channel|>final<|message|>{{ m.content }}"
    "{{ '<|return|>' if loop.last and m.role == 'assistant' else '<|end|>' }}{% endif %}"
    "{% endfor %}{% if add_generation_prompt %}<|start|>assistant{% endif %}"
)
# Arguments must be text, a turn's words go after its calls, and earlier reasoning is cut away.
TEXT_LAST = (
    "{% for m in messages %}[{{ m.role | upper }}]" + EACH_CALL + "[CALL]{{ f.name + f.arguments }}"
    "{% endfor %}{{ m.content.split('</think>')[-1] }}{{ eos_token }}{% endfor %}"
    "{% if add_generation_prompt %}[ASSISTANT]<think>\n{% endif %}"
)  # fmt: skip


def family(template):
    return Family(template, "<s>", "</s>")


@pytest.mark.parametrize(
    ("template", "turn", "written"),
    [
        (OPEN_TURNS, Turn("Hi."), "Hi.<|user|>"),
        (
            OPEN_TURNS,
            Turn(calls=[CALL]),
            "<tool_call>f<arg_key>a</arg_key><arg_value>b</arg_value></tool_call><|tool|>",
        ),
        (CHANNELS, Turn("Hi."), "<|channel|>final<|message|>Hi.<|return|>"),
        (CHANNELS, Turn(calls=[CALL]), '<|channel|>f<|message|>{"a": "b"}<|call|>'),
        (TEXT_LAST, Turn("Hi.", [CALL]), 'Hi.[CALL]f{"a": "b"}</s>'),
        (TEXT_LAST, Turn("a </think> b"), "a </think> b</s>"),
    ],
)
def test_an_answer_is_what_the_model_writes_up_to_its_last_token(template, turn, written):
    assert family(template).answer(turn) == written


@pytest.mark.parametrize(
    ("template", "prompt_end", "lead"),
    [
        (THINKER.read_text(), "assistant\n<think>", "Hm.</think>"),
        (THINKER.read_text(), "assistant\n", "<think>Hm.</think>"),
        (
            CHANNELS,
            "<|end|><|start|>assistant",
            "<|channel|>thought<|message|>Hm.<|end|><|start|>assistant",
        ),
        (TEXT_LAST, "[ASSISTANT]<think>\n", "Hm.</think>"),
    ],
)
def test_reasoning_goes_on_from_where_the_prompt_left_it(template, prompt_end, lead):
    own = family(template)
    assert own.lead("Hm.", own.thinking_after(prompt_end), always_thinks=False) == lead


def test_no_reasoning_follows_a_prompt_that_closed_it():
    own = family(THINKER.read_text())
    assert own.thinking_after("<think></think>\n") is Thinking.CLOSED
    with pytest.raises(UnwritableError):
        own.lead("Hm.", Thinking.CLOSED, always_thinks=False)


@pytest.mark.parametrize(
    ("template", "turn", "cause"),
    [
        (CHANNELS, Turn("Hi.", [CALL]), "no text beside a call"),
        (CHANNELS, Turn(calls=[CALL, CALL]), "only one call"),
        (OPEN_TURNS, Turn(calls=[Call("f", {"a": ["</arg_value>"]})]), "not escape </arg_value>"),
    ],
)
def test_what_a_template_loses_is_never_dictated(template, turn, cause):
    with pytest.raises(UnwritableError, match=cause):
        family(template).check_writable(turn)


def test_a_harmony_call_names_its_recipient_after_its_channel():
    header = " to={{ f.name }}<|channel|>commentary json"
    own, turn = family(CHANNELS.replace("<|channel|>{{ f.name }}", header)), Turn(calls=[CALL])
    assert own.as_in_history(turn).startswith(" to=f<|channel|>commentary json<|message|>")
    assert own.answer(turn).startswith("<|channel|>commentary to=f <|constrain|>json<|message|>")


def test_a_model_with_channels_always_begins_with_reasoning():
    assert [family(one).always_thinks for one in (CHANNELS, OPEN_TURNS)] == [True, False]


def test_a_template_may_write_calls_only_where_the_content_is_null():
    template = OPEN_TURNS.replace("{{ m.content }}", "{{ m.content or '' }}")
    picky = family(
        template.replace("m.tool_calls or []", "(m.tool_calls if m.content is none else [])")
    )
    assert picky.answer(Turn(calls=[CALL])) == family(OPEN_TURNS).answer(Turn(calls=[CALL]))


def test_without_tools_a_template_is_given_null_for_them():
    own = family("{{ tools | tojson }}" + OPEN_TURNS)
    assert own.prompt_for([{"role": "user", "content": "Hi."}]) == "null<|user|>Hi.<|assistant|>"
