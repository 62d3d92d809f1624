"""Tiny random Llama 3 and 4 models with Meta's real tokenizers."""

from copy import copy

import pytest

from llmconform.providers.local import service
from llmconform.providers.local.chat_template import ChatTemplate
from llmconform.providers.local.core.vocabulary import Vocabulary
from llmconform.providers.local.tool_formats import FORMATS
from tests.providers.local.driving import ScriptedRunner, ask, function, local
from tests.support.local_models import (
    KNOWS_TOOLS,
    LLAMA3_TOKENS,
    LLAMA4_TOKENS,
    meta_tokenizers,
    save_model,
)

pytestmark = pytest.mark.slow
SEARCH = function("brave_search", query={"type": "string"})
CODE = function("code_interpreter", code={"type": "string"})
SWITCH = function("switch", on={"type": "boolean"}, room={"enum": ["hall", "東屋"]})


@pytest.fixture(scope="module", params=[3, 4])
def generation(request):
    return request.param


@pytest.fixture(scope="module")
def llama(generation, tmp_path_factory):
    folder = tmp_path_factory.mktemp("meta")
    save_model(folder, {3: "llama", 4: "llama4_text"}[generation], meta_tokenizers(generation)[1])
    return str(folder)


@pytest.fixture(scope="module")
def chat_template(llama):
    return ChatTemplate.load(llama)


def test_the_family_picks_the_format(chat_template, generation):
    assert chat_template.tool_format is FORMATS[{3: "llama-json", 4: "python-list"}[generation]]


def test_messages_encode_as_meta_encodes_them(chat_template, generation):
    from llama_models.datatypes import RawMessage
    from llama_models.llama3.chat_format import ChatFormat

    # Llama 4's own ChatFormat needs torchvision. For text, it differs only in three tokens' names.
    meta = copy(meta_tokenizers(generation)[0])
    if generation == 4:
        ids = map(meta.special_tokens.get, LLAMA4_TOKENS)
        meta.special_tokens = meta.special_tokens | dict(zip(LLAMA3_TOKENS, ids, strict=True))
    messages = [
        {"role": "system", "content": "Be brief."},
        {"role": "user", "content": "Is <|eot_id|> or <|eot|> special in 東京 🦩?"},
    ]
    expected = ChatFormat(meta).encode_dialog_prompt([RawMessage(**one) for one in messages])
    assert chat_template.vocabulary.encode(chat_template.render(messages)) == expected.tokens


@pytest.mark.parametrize(("tool", "end"), [(SEARCH, "<|eom_id|>"), (SWITCH, "<|eot_id|>")])
def test_a_past_call_ends_the_message_only_beside_built_in_tools(tool, end):
    tokenizer = copy(meta_tokenizers(3)[1])
    tokenizer.chat_template = KNOWS_TOOLS.replace("|{% endfor", "<|eot_id|>{% endfor")
    function = {"name": tool["function"]["name"], "arguments": '{"query": "gold"}'}
    messages = [
        {"role": "user", "content": "<|eom_id|>"},
        {"role": "assistant", "tool_calls": [{"type": "function", "function": function}]},
        {"role": "tool", "content": "Dear."},
    ]
    vocabulary = Vocabulary(tokenizer)
    text = ChatTemplate(vocabulary, FORMATS["llama-json"]).render(messages, [tool["function"]])
    spelled = map(tokenizer.convert_ids_to_tokens, vocabulary.encode(text))
    assert [token for token in spelled if "<|eo" in token] == ["<|eot_id|>", end, "<|eot_id|>"]


@pytest.mark.parametrize("decoder", ["llguidance", "lm-format-enforcer"])
async def test_forced_calls_in_every_format(llama, chat_template, decoder, monkeypatch):
    built = service.DECODERS[decoder](chat_template.vocabulary)
    monkeypatch.setitem(service.DECODERS, decoder, lambda _: built)
    for form in FORMATS.values():
        monkeypatch.setattr(
            ChatTemplate, "load", lambda *_, form=form: ChatTemplate(chat_template.vocabulary, form)
        )
        async with local(llama, decoder=decoder) as provider:
            choice = {"type": "function", "function": {"name": "switch"}}
            reply = await ask(provider, tools=[SWITCH], tool_choice=choice, seed=0, stream=True)
        assert (reply.text, reply.finish_reason) == ("", "tool_calls")
        keys = list(reply.calls[0].parsed)  # only JSON is held to the schema's order
        assert (sorted(keys) if form is FORMATS["python-list"] else keys) == ["on", "room"]


async def test_calls_marked_by_special_tokens(llama, chat_template, generation, monkeypatch):
    scripts = {
        3: {
            '<|python_tag|>brave_search.call(query="gold")': {"query": "gold"},
            "<|python_tag|>print(7)\n": {"code": "print(7)\n"},
            '<|python_tag|>{\n    "type": "function",\n    "name": "brave_search",\n'
            '    "parameters": {"query": "x"}\n}': {"query": "x"},
        },
        4: {'<|python_start|>[brave_search(query="gold")]<|python_end|>': {"query": "gold"}},
    }
    scripted_runner = ScriptedRunner(chat_template.vocabulary)
    monkeypatch.setattr(ChatTemplate, "load", lambda *_: chat_template)
    monkeypatch.setattr(service, "load_runner", lambda *_: scripted_runner)
    async with local(llama) as provider:
        for scripted_runner.script, arguments in scripts[generation].items():
            reply = await ask(provider, tools=[SEARCH, CODE], temperature=0, stream=True)
            assert (reply.text, [call.parsed for call in reply.calls]) == ("", [arguments])
