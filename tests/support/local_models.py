"""Tiny random models and tokenizers, made on the spot."""

import json
from functools import cache
from importlib.resources import files

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
LLAMA3_TOKENS = ("<|start_header_id|>", "<|end_header_id|>", "<|eot_id|>")
LLAMA4_TOKENS = ("<|header_start|>", "<|header_end|>", "<|eot|>")
SIZES = {
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 1024,
    "initializer_range": 0.3,  # large enough for attention to change the output
    "pad_token_id": 0,
}
LLAMA3_ROPE = {
    "rope_type": "llama3",
    "rope_theta": 500000.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}
LLAMA3 = {"model_type": "llama", "vocab_size": 128256, "num_key_value_heads": 8}
LLAMA3 |= {"num_attention_heads": 32, "max_position_embeddings": 131072}
REAL_SHAPES = {
    "1B": LLAMA3
    | {"hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 16}
    | {"tie_word_embeddings": True},
    "8B": LLAMA3 | {"hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 32},
}
# Each is set up so that a short prompt already depends on what makes it different.
ARCHITECTURES = {
    "llama": {"rope_parameters": LLAMA3_ROPE},
    "llama4_text": {
        "num_hidden_layers": 4,
        "head_dim": 8,
        "intermediate_size_mlp": 64,
        "num_local_experts": 4,
        "interleave_moe_layer_step": 2,
        "attention_chunk_size": 8,
        "floor_scale": 4,
        "attn_scale": 1.0,
    },
    "mistral": {"sliding_window": 6},
    "qwen3": {"head_dim": 8},
    "gpt2": {},
    "gemma2": {"head_dim": 8, "sliding_window": 6},
    "mamba": {},
}

# A chat template like Llama 3.1's: it knows tools and built-in tools, and one call a message.
KNOWS_TOOLS = (
    "{% if builtin_tools %}Tools: {{ builtin_tools | join(', ') }}|{% endif %}"
    "{% if tools %}OWN {{ tools | tojson }}|{% endif %}"
    "{% for m in messages %}{{ m.role }}: {% if m.tool_calls %}"
    "{% if m.tool_calls | length > 1 %}{{ raise_exception('one call only') }}{% endif %}"
    "{% set f = m.tool_calls[0].function %}"
    '{"name": "{{ f.name }}", "parameters": {{ f.arguments | tojson }}}'
    "{% else %}{{ m.content }}{% endif %}|{% endfor %}"
)


def chat_template(start, end, turn_end):
    return (
        "{{ bos_token }}{% for m in messages %}"
        f"{start}{{{{ m.role }}}}{end}\n\n{{{{ m.content }}}}{turn_end}"
        f"{{% endfor %}}{start}assistant{end}\n\n{{{{ '' }}}}"
    )


def wrap(backend, tokens):
    start = "<|begin_of_text|>"
    backend.post_processor = processors.TemplateProcessing(
        single=f"{start} $A", special_tokens=[(start, backend.token_to_id(start))]
    )
    return PreTrainedTokenizerFast(
        tokenizer_object=backend,
        bos_token=start,
        eos_token=tokens[-1],
        chat_template=chat_template(*tokens),
    )


def tiny_tokenizer():
    """Returns a byte-level tokenizer with Llama 3's special tokens and some JSON merges."""
    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=330,  # even, to be split over two ranks
        special_tokens=["<|begin_of_text|>", *LLAMA3_TOKENS, "<|python_tag|>"],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    sample = {"name": "get_weather", "parameters": {"city": ["one two three"], "user": [{}, None]}}
    backend.train_from_iterator([json.dumps(sample), "assistant system true false"], trainer)
    return wrap(backend, LLAMA3_TOKENS)


@cache
def meta_tokenizers(generation):
    """Returns Meta's own tokenizer for Llama 3 or 4, and the same in transformers' form."""
    from llama_models.llama3.tokenizer import Tokenizer as Llama3
    from llama_models.llama4.tokenizer import Tokenizer as Llama4
    from transformers.convert_slow_tokenizer import TikTokenConverter

    meta = {3: Llama3, 4: Llama4}[generation].get_instance()
    backend = TikTokenConverter(
        str(files(f"llama_models.llama{generation}") / "tokenizer.model"),
        pattern=meta.pat_str if generation == 3 else meta.O200K_PATTERN,
        extra_special_tokens=list(meta.special_tokens),
    ).converted()
    return meta, wrap(backend, LLAMA3_TOKENS if generation == 3 else LLAMA4_TOKENS)


def tiny_config(kind, tokenizer, **changes):
    settings = SIZES | ARCHITECTURES[kind] | changes
    ids = {"bos_token_id": tokenizer.bos_token_id, "eos_token_id": tokenizer.eos_token_id}
    return AutoConfig.for_model(kind, vocab_size=len(tokenizer), **ids, **settings)


def save_model(folder, kind, tokenizer, **changes):
    """Returns the model, as a reference for what the engine makes of the folder."""
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(tiny_config(kind, tokenizer, **changes)).eval()
    for weight in model.parameters():
        if weight.ndim == 1:  # gains start as ones and biases as zeros, which would hide a mix-up
            weight.data += torch.randn_like(weight) / 4
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return model


def save_on_gpu(folder, shape, dtype):
    """Saves a model with random weights, so that nothing is downloaded."""
    torch.manual_seed(0)
    with torch.device("cuda"):
        model = AutoModelForCausalLM.from_config(AutoConfig.for_model(**shape), dtype=dtype)
    model.save_pretrained(folder)
    tiny_tokenizer().save_pretrained(folder)
    return model.eval()


def generate(model, prompt, count):
    tokens = torch.tensor([prompt], device=model.device)
    output = model.generate(
        tokens,
        attention_mask=torch.ones_like(tokens),
        max_new_tokens=count,
        min_new_tokens=count,
        do_sample=False,
    )
    return output[0, len(prompt) :].tolist()
