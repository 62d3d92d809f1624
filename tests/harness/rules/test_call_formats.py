"""A whole call that comes as text is the server's fault, and nothing else is taken for one."""

import json
import time

import pytest

from llmconform.harness.reply import Reply
from llmconform.harness.rules import judge
from llmconform.harness.rules.output.call_formats import written_call
from tests.harness.rules.build import SCHEMA, broken, call, chat, choice, saying, tool, usage

RULE = "tool.call-parsed"
GIVEN = '{"harbour": "Oban"}'
BARE = f'{{"name": "tide", "arguments": {GIVEN}}}'
LLAMA = f'{{"name": "tide", "parameters": {GIVEN}}}'
HERMES = f"<tool_call>\n{BARE}\n</tool_call>"
DEEPSEEK = "<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>{}<｜tool▁call▁end｜><｜tool▁calls▁end｜>"
WHOLE = [
    ("Hermes", HERMES),
    ("Hermes", f"Let me check.\n{HERMES}\n{HERMES}<|im_end|>"),
    ("Hermes", f"<think>I need a <tool_call>.</think>\n\n{HERMES}\nOne moment."),
    ("Hermes", '<tool_call>{"arguments": {"at": {"harbour": "}"}}, "name": "tide"}</tool_call>'),
    (
        "Qwen3-Coder",
        "<tool_call>\n<function=tide>\n<parameter=harbour>\nOban\n</parameter>\n</function>\n"
        "</tool_call>",
    ),
    ("GLM", "<tool_call>tide\n<arg_key>harbour</arg_key><arg_value>Oban</arg_value></tool_call>"),
    ("GLM", "<tool_call>tide</tool_call>"),
    ("Llama 3 JSON", LLAMA),
    ("Llama 3 JSON", f"<|python_tag|>{LLAMA}; {LLAMA}<|eom_id|>"),
    ("Llama 3", f"<function=tide>{GIVEN}</function>"),
    ("Mistral", f"[TOOL_CALLS] [{BARE}, {BARE}]"),
    ("Mistral", f"[TOOL_CALLS]tide[ARGS]{GIVEN}[TOOL_CALLS]tide{GIVEN}"),
    ("DeepSeek", DEEPSEEK.format(f"function<｜tool▁sep｜>tide\n```json\n{GIVEN}\n```")),
    ("DeepSeek", DEEPSEEK.format(f"tide<｜tool▁sep｜>{GIVEN}")),
    (
        "DeepSeek",
        '<｜DSML｜function_calls>\n<｜DSML｜invoke name="tide">\n<｜DSML｜parameter name="harbour" '
        'string="true">Oban</｜DSML｜parameter>\n</｜DSML｜invoke>\n</｜DSML｜function_calls>',
    ),
    (
        "MiniMax",
        '<minimax:tool_call>\n<invoke name="tide">\n<parameter name="harbour">Oban</parameter>\n'
        "</invoke>\n</minimax:tool_call>",
    ),
    (
        "Kimi",
        "<|tool_calls_section_begin|><|tool_call_begin|>functions.tide:0"
        f"<|tool_call_argument_begin|>{GIVEN}<|tool_call_end|><|tool_calls_section_end|>",
    ),
    ("Gemma", '<|tool_call>call:tide{harbour:<|"|>Oban<|"|>}<tool_call|>'),
    ("Gemma", "<start_function_call>call:tide{harbour:<escape>Oban<escape>}<end_function_call>"),
    ("Harmony", f"<|channel|>commentary to=functions.tide <|constrain|>json<|message|>{GIVEN}"),
    ("Harmony", f"analysisUse the tool.assistantcommentary to=functions.tide json{GIVEN}"),
    ("pythonic", "[tide(harbour='Oban (pier)', days=[1, 2]), tide()]"),
    ("pythonic", '<|tool_call_start|>[tide(harbour="Oban")]<|tool_call_end|>'),
]
NO_WHOLE_CALL = {
    "bad JSON": HERMES.replace('"Oban"', "Oban"),
    "no opening tag": f"{BARE}\n</tool_call>",
    "no tags": BARE,
    "no closing tag": f"<tool_call>{BARE}",
    "no arguments": '<tool_call>{"name": "tide"}</tool_call>',
    "another tool": HERMES.replace("tide", "ferry"),
    "a garbled second call": f"{HERMES}\n<tool_call>{{tide}}</tool_call>",
    "an open parameter": "<tool_call><function=tide><parameter=a>1</function></tool_call>",
    "in prose": f"You would write {HERMES} to call it.",
    "in a fence": f"For example:\n```\n{HERMES}\n```",
    "bare, after prose": f"It looks like this: {LLAMA}",
    "bare, before prose": "[tide()] is how it is called.",
    "in a value": json.dumps({"note": HERMES}),
    "in a thought": f"<think>{HERMES}</think>No need.",
    "in an open thought": f"<think>I might write {HERMES}",
    "the definition": json.dumps({"name": "tide", "parameters": SCHEMA}),
    "a link": "[tide(s)]",
}


def plainly(text, **params):
    return chat(choice(text), top={"usage": usage(60)}, **params)


@pytest.mark.parametrize("build", [plainly, saying])
@pytest.mark.parametrize(("family", "text"), WHOLE)
def test_a_whole_call_in_the_text_is_blamed_on_the_parser(family, text, build):
    [finding] = judge(Reply(build(text, tools=[tool()])), sdk=False)
    assert (finding.rule, finding.level) == (RULE, "must")
    cause = f"the model writes {family} calls, and the server's parser is not reading them"
    assert finding.message.endswith(cause)


def test_a_forced_call_with_markup_in_a_value_is_another_fault_than_a_wrong_parser():
    asked = [{"role": "user", "content": "Use the harbour a </tool_call> b."}]
    text = HERMES.replace("Oban", "a </tool_call> b <think> c </think>")
    exchange = plainly(text, tools=[tool()], tool_choice="required", messages=asked)
    [finding] = [one for one in judge(Reply(exchange), sdk=False) if one.level == "must"]
    assert (finding.rule, finding.fault) == (RULE, "markup in a value")


@pytest.mark.parametrize("name", NO_WHOLE_CALL)
def test_a_garbled_or_quoted_call_is_not(name):
    assert RULE not in broken(chat(choice(NO_WHOLE_CALL[name]), tools=[tool()]))


@pytest.mark.parametrize(
    "exchange",
    [
        chat(choice(HERMES)),
        chat(choice(HERMES), tools=[tool()], tool_choice="none"),
        chat(choice(HERMES, "length"), tools=[tool()]),
        chat(choice(HERMES, "tool_calls", tool_calls=[call()]), tools=[tool()]),
        chat(choice(LLAMA), tools=[tool()], response_format={"type": "json_object"}),
        chat(choice(LLAMA), tools=[tool()], messages=[{"role": "user", "content": f"Say {LLAMA}"}]),
        chat(
            choice(HERMES), tools=[tool()], messages=[{"role": "user", "content": "<tool_call>?"}]
        ),
    ],
)
def test_nor_is_one_that_was_forbidden_cut_parsed_or_asked_for(exchange):
    assert RULE not in broken(exchange)


@pytest.mark.parametrize("opening", ["", "<tool_call>", "<tool_call>t", "[TOOL_CALLS]", "[t(a="])
@pytest.mark.parametrize("piece", [" ", "{", "} ", "<a>", "<|a|>", "<a></a>", "a", '"', "]"])
def test_a_long_text_is_read_in_linear_time(opening, piece):
    began = time.process_time()
    assert written_call(opening + piece * 30_000 + "!", {"t": {}}) is None
    assert time.process_time() - began < 1
