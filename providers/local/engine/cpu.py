"""Faster layers for x86 processors.

With few rows, torch's matrix product spends most of its time rearranging the weights, and a small
model spends much of the rest in Python, between operations that take microseconds.
"""

import platform
from typing import Any

import torch
from torch import nn
from torch.nn.functional import silu
from transformers.models.llama.modeling_llama import LlamaDecoderLayer

from llmconform.providers.local.engine.attention import Packing

TYPICAL_ROWS = 8
# The layers that are only ever called. Some architectures read the weights of others.
PROJECTIONS = ("q", "k", "v", "o", "qkv", "gate", "up", "gate_up", "down")
PACKABLE = {"lm_head", *(f"{name}_proj" for name in PROJECTIONS)}


class PackedLinear(nn.Module):
    """Linear layers with one input, as one oneDNN product whose weights are laid out in advance."""

    def __init__(self, *layers: nn.Linear) -> None:
        super().__init__()
        weight = torch.cat([layer.weight.data for layer in layers])
        self._packed = torch.ops.mkldnn._reorder_linear_weight(weight, TYPICAL_ROWS)
        has_bias = layers[0].bias is not None
        self._bias = torch.cat([layer.bias.data for layer in layers]) if has_bias else None
        self._multiply = torch.ops.mkldnn._linear_pointwise.default

    def forward(self, hidden: torch.Tensor) -> torch.Tensor:
        product: torch.Tensor = self._multiply(hidden, self._packed, self._bias, "none", [], "")
        return product


class FusedLlamaLayer(nn.Module):
    """The arithmetic of transformers' Llama layer, in half as many operations."""

    def __init__(self, layer: Any) -> None:
        super().__init__()
        attention, mlp = layer.self_attn, layer.mlp
        self._index, self._width = attention.layer_idx, attention.head_dim
        self._heads = (attention.config.num_attention_heads, attention.config.num_key_value_heads)
        self._epsilon = layer.input_layernorm.variance_epsilon
        self._gains = layer.input_layernorm.weight, layer.post_attention_layernorm.weight
        half = self._width // 2
        self._signs = self._gains[0].new_tensor([-1] * half + [1] * half)
        self._qkv = PackedLinear(attention.q_proj, attention.k_proj, attention.v_proj).forward
        self._out = PackedLinear(attention.o_proj).forward
        self._gate_up = PackedLinear(mlp.gate_proj, mlp.up_proj).forward
        self._down = PackedLinear(mlp.down_proj).forward

    def forward(
        self,
        hidden: torch.Tensor,
        *,
        position_embeddings: tuple[torch.Tensor, torch.Tensor],
        packing: Packing,
        **_: object,
    ) -> torch.Tensor:
        tokens, (cos, sin) = hidden.shape[1], position_embeddings
        heads = self._qkv(self._normed(hidden, self._gains[0])).view(tokens, -1, self._width)
        turning, value = heads.split_with_sizes([sum(self._heads), self._heads[1]], 1)
        swapped = turning.roll(self._width // 2, 2).mul_(self._signs)
        turned = (turning * cos.transpose(0, 1)).addcmul_(swapped, sin.transpose(0, 1))
        query, key = turned.split_with_sizes(self._heads, 1)
        attended = packing.attend(self._index, query, key, value)
        hidden = self._out(attended.reshape(1, tokens, -1)).add_(hidden)
        gate, up = self._gate_up(self._normed(hidden, self._gains[1])).chunk(2, 2)
        return self._down(silu(gate).mul_(up)).add_(hidden)

    def _normed(self, hidden: torch.Tensor, gain: torch.Tensor) -> torch.Tensor:
        return torch.rms_norm(hidden, gain.shape, gain, self._epsilon)


def speed_up(model: Any) -> None:
    """For a model that will run in a PackedRunner."""
    if not _is_available(model.dtype):
        return
    for parent in model.modules():
        for name, child in list(parent.named_children()):
            if type(child) is LlamaDecoderLayer and child.mlp.config.hidden_act == "silu":
                setattr(parent, name, FusedLlamaLayer(child))
            elif type(child) is nn.Linear and name in PACKABLE:
                setattr(parent, name, PackedLinear(child))


def _is_available(dtype: torch.dtype) -> bool:
    """The operators are private to torch, and not every processor has every dtype."""
    if platform.machine().lower() not in ("x86_64", "amd64"):
        return False
    try:
        PackedLinear(nn.Linear(16, 16, dtype=dtype))(torch.ones(1, 16, dtype=dtype))
    except (AttributeError, RuntimeError):
        return False
    return True
