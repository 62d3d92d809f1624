import json

import pytest
import torch
from transformers import AutoConfig, AutoModel

from llmconform.providers import SetupError
from tests.providers.local.driving import ask, local


@pytest.fixture
def encoder(tmp_path, tokenizer):
    """Saves a tiny sentence-transformers model with the given pooling settings."""

    def save(pooling):
        sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
        model = AutoModel.from_config(AutoConfig.for_model("bert", vocab_size=400, **sizes)).eval()
        model.save_pretrained(tmp_path)
        tokenizer.save_pretrained(tmp_path)
        modules = [{"path": "", "type": "x.Transformer"}, {"path": "pool", "type": "x.Pooling"}]
        (tmp_path / "pool").mkdir()
        (tmp_path / "pool/config.json").write_text(json.dumps(pooling))
        (tmp_path / "modules.json").write_text(json.dumps(modules))
        (tmp_path / "sentence_bert_config.json").write_text('{"max_seq_length": 20}')
        return str(tmp_path), model

    return save


@pytest.mark.parametrize(
    ("pooling", "pool"),
    [
        ({"pooling_mode_mean_tokens": True, "pooling_mode_cls_token": False}, lambda x: x.mean(0)),
        ({"pooling_mode": "cls", "include_prompt": True}, lambda x: x[0]),
    ],
)
async def test_vectors_follow_the_pooling(
    folder, scripted_runner, tokenizer, encoder, pooling, pool
):
    name, model = encoder(pooling)
    tokens = tokenizer.encode("one two")
    expected = pool(model(torch.tensor([tokens])).last_hidden_state[0])
    async with local(folder, name, device="cpu") as provider:
        for body in ({}, {"encoding_format": "base64"}, {"dimensions": 3}, {"input": [tokens]}):
            reply = await ask(provider, "/embeddings", **{"model": name, "input": "one two"} | body)
            kept = expected[: body.get("dimensions")]
            assert reply.vectors[0] == pytest.approx((kept / kept.norm()).tolist(), abs=1e-5)
            assert reply.usage.prompt_tokens == len(tokens)
        for body in ({"input": "x" * 21}, {"dimensions": 9}, {"input": [9999]}, {"model": folder}):
            reply = await ask(provider, "/embeddings", **{"model": name, "input": "a"} | body)
            assert reply.status == 400


async def test_a_model_of_another_kind_is_refused_at_the_start(folder, scripted_runner, encoder):
    for name in (folder, encoder({"pooling_mode_mean_sqrt_len_tokens": True})[0]):
        with pytest.raises(SetupError, match="not a sentence-transformers model"):
            await local(folder, name).start()
