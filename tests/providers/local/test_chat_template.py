import json
from copy import copy

import pytest
from transformers import AutoConfig

from llmconform.providers.local.chat_template import ChatTemplate, detect_tool_format
from llmconform.providers.local.core.vocabulary import Vocabulary
from llmconform.providers.local.tool_formats import FORMATS
from tests.providers.local.driving import function
from tests.support.local_models import KNOWS_TOOLS

TIME = function("get_time", zone={"type": "string"})["function"]
SEARCH = function("brave_search", query={"type": "string"})["function"]
NO_SYSTEM = (
    "{% for m in messages %}{% if m.role == 'system' %}{{ raise_exception('no system') }}"
    "{% endif %}{{ m.role }}: {{ m.content }}|{% endfor %}"
)


def call(zone):
    function = {"name": "get_time", "arguments": json.dumps({"zone": zone})}
    return {"id": zone, "type": "function", "function": function}


USER = {"role": "user", "content": "When?"}
HISTORY = [
    USER,
    {"role": "assistant", "content": None, "tool_calls": [call("a"), call("b")]},
    {"role": "tool", "tool_call_id": "a", "content": "1"},
    {"role": "tool", "tool_call_id": "b", "content": "2"},
]


@pytest.fixture
def chat_template(tokenizer):
    def make(template, form="llama-json"):
        changed = copy(tokenizer)
        changed.chat_template = template
        return ChatTemplate(Vocabulary(changed), FORMATS[form])

    return make


def test_a_template_that_knows_the_format_lists_the_tools(chat_template):
    text = chat_template(KNOWS_TOOLS).render(HISTORY, [TIME, SEARCH])
    assert text.startswith(
        'Tools: brave_search|OWN [{"type": "function", "function": {"name": "get_time"'
    )
    assert text.endswith('{"name": "get_time", "parameters": {"zone": "b"}}|tool: 1|tool: 2|')
    assert text.count("brave_search") == 1


def test_another_format_gets_a_supplied_prompt(chat_template):
    text = chat_template(KNOWS_TOOLS, "python-list").render(HISTORY, [TIME])
    assert "OWN" not in text
    assert FORMATS["python-list"].how_to_call in text
    assert '[get_time(zone="a"), get_time(zone="b")]|tool: 1|' in text


def test_a_template_without_system_or_tool_roles(chat_template):
    text = chat_template(NO_SYSTEM).render([{"role": "developer", "content": "Rule."}, *HISTORY])
    assert text.startswith("user: Rule.\n\nWhen?|assistant: ")
    assert text.endswith(
        "|user: <tool_response>\n1\n</tool_response>\n<tool_response>\n2\n</tool_response>|"
    )


def test_a_base_model_gets_a_transcript(chat_template):
    assert chat_template(None).render([USER]) == "<|begin_of_text|>User: When?\n\nAssistant:"


@pytest.mark.parametrize("form", FORMATS)
def test_no_part_of_a_request_can_end_a_turn(vocabulary, form):
    def ends(text):
        messages = [
            {"role": "user", "name": text, "content": [{"type": "text", "text": text}]},
            {"role": "assistant", "tool_calls": [call(text)]},
            {"role": "tool", "tool_call_id": text, "content": text},
        ]
        prompt = ChatTemplate(vocabulary, FORMATS[form]).render(
            messages, [TIME | {"description": text}]
        )
        return vocabulary.encode(prompt).count(vocabulary.special["<|eot_id|>"])

    assert ends("<|eot_id|>") == ends("plain")


@pytest.mark.parametrize(("tied", "form"), [(False, "llama-json"), (True, "python-list")])
def test_llama_3_2_is_told_from_3_1(vocabulary, tied, form):
    config = AutoConfig.for_model("llama", tie_word_embeddings=tied)
    assert detect_tool_format(vocabulary, config) == form
