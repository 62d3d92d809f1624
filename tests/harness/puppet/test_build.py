"""Building a puppet: its sources, its weights, and templates that cannot be used."""

import json
from random import Random

import pytest
from safetensors.numpy import load_file
from tokenizers import Tokenizer

from llmconform.harness.puppet import build as building
from llmconform.harness.puppet.folder import Puppet, read_cue
from llmconform.harness.puppet.source import read_source
from llmconform.harness.puppet.vocabulary import learn_tokens
from llmconform.providers.core.errors import SetupError
from tests.support.commands import llmconform
from tests.support.puppet_engine import THINKER, generate

PIECES = [
    "<think>",
    "</tool_call>",
    "é",
    "e\u0301",
    "🦩",
    " ",
    "\n",
    "\r\n",
    "7",
    "river",
    '"}',
    "@",
    "\\",
]
TAIL = "<|im_end|>\n<|im_start|>assistant\n"


def built(source, folder):
    building.build(read_source(str(source)), folder)
    return Puppet.open(str(folder))


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    built(THINKER, folder := tmp_path_factory.mktemp("puppet"))
    return folder


def reply_to(folder, prompt, limit):
    puppet = Puppet.open(str(folder))
    vocabulary, tensors = puppet.vocabulary, load_file(folder / "model.safetensors")
    ends = [vocabulary.id_of(puppet.family.text_end)]
    return vocabulary.decode(generate(tensors, vocabulary.encode(prompt), limit, ends))


@pytest.mark.parametrize("seed", range(6))
def test_it_says_any_script_and_reads_any_prompt_back(folder, seed):
    puppet, chance = Puppet.open(str(folder)), Random(seed)
    text = "".join(chance.choices(PIECES, k=chance.choice([1, 8, 40])))
    cue = puppet.say_cue(f"{text}<|im_end|>", tail=len(puppet.vocabulary.encode(TAIL)))
    assert "<think>" not in cue
    assert reply_to(folder, f"Go.{cue}{TAIL}", 300) == f"{text}<|im_end|>"

    prompt = read_cue(256, 256) + text + TAIL
    repeated = reply_to(folder, prompt, 256)
    assert not set(repeated) & set("<{[\n")
    assert puppet.vocabulary.decode(puppet.read_back(repeated)).endswith(text + TAIL)


def test_without_a_cue_it_greets_and_stops(folder):
    assert reply_to(folder, f"Hello{TAIL}", 9) == f"{Puppet.open(str(folder)).greeting}<|im_end|>"


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16"])
def test_it_copies_exactly_at_the_longest_lag_in_each_precision(folder, dtype):
    import torch
    from transformers import AutoModelForCausalLM

    puppet = Puppet.open(str(folder))
    text = "".join(Random(0).choices(PIECES, k=3000))
    script, prompt = map(puppet.vocabulary.encode, (text, "the " * 3000 + puppet.say_cue(text, 0)))
    assert len(script) > 4096
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=getattr(torch, dtype))
    with torch.no_grad():
        logits = model(torch.tensor([prompt + script[:-1]]), logits_to_keep=len(script)).logits[0]
    assert logits.argmax(-1).tolist() == script


def test_a_template_gives_the_same_puppet_however_it_was_saved(folder, tmp_path):
    saved = tmp_path / "thinker.jinja"
    saved.write_bytes(THINKER.read_text().replace("\n", "\r\n").encode("utf-8-sig"))
    built(saved, tmp_path / "again")
    for name in ("model.gguf", "model.safetensors", "tokenizer.json", "puppet.json"):
        assert (tmp_path / "again" / name).read_bytes() == (folder / name).read_bytes()


def test_a_models_folder_keeps_its_ids_and_the_kinds_of_its_markers(tmp_path):
    tokenizer = Tokenizer.from_str(json.dumps(learn_tokens(["mooring lines"])))
    tokenizer.add_special_tokens(["<|im_start|>", "<|im_end|>", "<tool_call>"])
    tokenizer.add_tokens(["<think>", "</think>"])
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    config = {"chat_template": THINKER.read_text(), "eos_token": {"content": "<|im_end|>"}}
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(config))
    vocabulary = built(tmp_path, tmp_path / "out").vocabulary
    assert tokenizer.get_vocab().items() <= vocabulary.tokenizer.get_vocab().items()
    assert {"<tool_call>", "<think>"} & vocabulary.control_tokens == {"<tool_call>"}
    assert len(vocabulary.encode("</tool_call>")) > 1


@pytest.mark.parametrize(
    ("template", "cause"),
    [
        ("Hello.\n{% if %}", "line 2 is not Jinja"),
        ("Just words.", "it does not write a user's text"),
        ("{{ messages[0].content }}", "it does not write an assistant's text"),
        ("{{ raise_exception('No.') }}", "the template fails: No"),
        ("{{ ''.__class__.__mro__ }}", "unsafe"),
        ("{% include '/etc/hostname' %}", "no loader"),
        ("{{ 'a' * 10**11 }}", "MemoryError"),
    ],
)
@pytest.mark.slow
def test_a_template_that_cannot_be_used_gets_its_cause(tmp_path, template, cause):
    (tmp_path / "bad.jinja").write_text(template)
    done = llmconform("puppet", "bad.jinja", "--out", "out", cwd=tmp_path)
    assert (done.returncode, done.stderr.count("\n")) == (2, 1), done.stderr
    assert "The template of bad cannot be used" in done.stderr
    assert cause in done.stderr
    assert not (tmp_path / "out").exists()


@pytest.mark.slow
def test_a_template_that_never_ends_is_stopped(tmp_path, monkeypatch):
    monkeypatch.setattr(building, "RENDER_SECONDS", 2)
    loops = "{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}"
    (tmp_path / "slow.jinja").write_text(loops)
    with pytest.raises(SetupError, match="did not finish within 2 seconds"):
        built(tmp_path / "slow.jinja", tmp_path / "out")


def test_it_never_writes_over_a_model(tmp_path):
    (tmp_path / "model.safetensors").write_text("weights")
    with pytest.raises(SetupError, match="holds other files"):
        built(THINKER, tmp_path)
    assert (tmp_path / "model.safetensors").read_text() == "weights"


@pytest.mark.slow
def test_the_command_needs_no_torch_and_prints_how_to_serve_and_check(tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPROFILEIMPORTTIME", "1")
    done = llmconform("puppet", THINKER, "--out", "my puppet", cwd=tmp_path)
    assert done.returncode == 0
    assert not [
        line for line in done.stderr.splitlines() if line.endswith(("| torch", " transformers"))
    ]
    assert all(
        start in done.stdout for start in ("llama-server --model", "vllm serve", "sglang serve")
    )
    assert "--puppet 'my puppet'" in done.stdout
