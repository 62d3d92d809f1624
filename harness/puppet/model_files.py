"""Writes a puppet's model in the two forms that engines load: Hugging Face's files, and GGUF."""

import json
from collections.abc import Sequence
from pathlib import Path

import gguf
import numpy as np
from numpy.typing import NDArray
from safetensors.numpy import save

from llmconform.harness.puppet.family import Family
from llmconform.harness.puppet.vocabulary import GGUF_PIECE_NAME, Vocabulary
from llmconform.harness.puppet.weights import (
    LAYERS,
    NORM_EPSILON,
    ROPE_THETA,
    WIDTH,
    WINDOW,
    weights,
)

Tensors = dict[str, NDArray[np.float32]]


def write_model(folder: Path, family: Family, vocabulary: Vocabulary) -> None:
    ends = [vocabulary.id_of(end) for end in family.ends]
    tensors = weights(vocabulary, family.text_end)
    tokens = {"bos_token_id": vocabulary.id_of(family.bos), "eos_token_id": ends}
    described = {
        "config": {
            "architectures": ["LlamaForCausalLM"],
            "model_type": "llama",
            "hidden_size": WIDTH,
            "intermediate_size": WIDTH,
            "num_hidden_layers": LAYERS,
            "num_attention_heads": 1,
            "num_key_value_heads": 1,
            "vocab_size": vocabulary.tokenizer.get_vocab_size(),
            "rope_theta": ROPE_THETA,
            "rms_norm_eps": NORM_EPSILON,
            "max_position_embeddings": WINDOW,
            "tie_word_embeddings": False,
            "torch_dtype": "float32",
            **tokens,
        },
        "generation_config": tokens,
        "tokenizer_config": {
            "tokenizer_class": "PreTrainedTokenizerFast",
            "bos_token": family.bos,
            "eos_token": family.eos if family.eos in family.ends else family.text_end,
            "clean_up_tokenization_spaces": False,
        },
    }
    for name, content in described.items():
        (folder / f"{name}.json").write_text(json.dumps(content, indent=2))
    vocabulary.tokenizer.save(str(folder / "tokenizer.json"), pretty=False)
    # `save_file` would leave it unreadable to other users, such as an engine in a container.
    (folder / "model.safetensors").write_bytes(save(tensors, {"format": "pt"}))
    _write_gguf(folder / "model.gguf", tensors, family, vocabulary, ends)


def _write_gguf(
    path: Path, tensors: Tensors, family: Family, vocabulary: Vocabulary, ends: Sequence[int]
) -> None:
    out = gguf.GGUFWriter(path, "llama")
    out.add_file_type(gguf.LlamaFileType.ALL_F32)
    out.add_block_count(LAYERS)
    out.add_context_length(WINDOW)
    out.add_embedding_length(WIDTH)
    out.add_feed_forward_length(WIDTH)
    out.add_head_count(1)
    out.add_head_count_kv(1)
    out.add_rope_freq_base(ROPE_THETA)
    out.add_rope_dimension_count(WIDTH)
    out.add_layer_norm_rms_eps(NORM_EPSILON)
    _add_tokenizer(out, vocabulary)
    out.add_bos_token_id(vocabulary.id_of(family.bos))
    out.add_add_bos_token(False)
    adders = (out.add_eos_token_id, out.add_eom_token_id, out.add_eot_token_id)
    for add, end in zip(adders, ends, strict=False):
        add(end)
    out.add_chat_template(family.source)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, LAYERS)
    for name, tensor in tensors.items():
        if ".q_proj" in name or ".k_proj" in name:  # GGUF keeps the halves of each pair together
            tensor = tensor.reshape(2, -1, WIDTH).swapaxes(0, 1).reshape(WIDTH, WIDTH)
        out.add_tensor(names.get_name(name, try_suffixes=(".weight",)) or name, tensor)
    out.write_header_to_file()
    out.write_kv_data_to_file()
    out.write_tensors_to_file()
    out.close()


def _add_tokenizer(out: gguf.GGUFWriter, vocabulary: Vocabulary) -> None:
    described = json.loads(vocabulary.tokenizer.to_str())
    ids = described["model"]["vocab"]
    kinds = [gguf.TokenType.NORMAL] * len(ids)
    for added in described["added_tokens"]:
        is_control = added["special"]
        kinds[added["id"]] = gguf.TokenType.CONTROL if is_control else gguf.TokenType.USER_DEFINED
    out.add_tokenizer_model("gpt2")
    out.add_tokenizer_pre(GGUF_PIECE_NAME)
    out.add_token_list(sorted(ids, key=ids.get))
    out.add_token_types(kinds)
    out.add_token_merges([" ".join(pair) for pair in described["model"]["merges"]])
