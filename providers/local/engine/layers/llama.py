"""The arithmetic of transformers' Llama layer, in a third as many operations.

Between two matrix products, a step's time goes on starting operations that take microseconds.
"""

from typing import Any

import torch
from torch import nn
from torch.nn.functional import silu

from llmconform.providers.local.engine.attention import Packing
from llmconform.providers.local.engine.layers.linear import join


class Rotations(nn.Module):
    """Each token's rotary embedding as a matrix, so that a layer applies it in one product."""

    def __init__(self, rotary: nn.Module) -> None:
        super().__init__()
        self.rotary = rotary

    def forward(self, hidden: torch.Tensor, position_ids: torch.Tensor) -> torch.Tensor:
        cos, sin = (part[0] for part in self.rotary(hidden, position_ids))
        half = cos.shape[1] // 2
        matrices: torch.Tensor = cos.diag_embed()
        matrices.diagonal(half, 1, 2).copy_(sin[:, half:])
        matrices.diagonal(-half, 1, 2).copy_(-sin[:, :half])
        return matrices


class FusedLlamaLayer(nn.Module):
    def __init__(self, layer: Any) -> None:
        super().__init__()
        attention, mlp = layer.self_attn, layer.mlp
        self._index, self._width = attention.layer_idx, attention.head_dim
        self._heads = (attention.config.num_attention_heads, attention.config.num_key_value_heads)
        self._epsilon = layer.input_layernorm.variance_epsilon
        self._gains = layer.input_layernorm.weight, layer.post_attention_layernorm.weight
        self.qkv = join(attention.q_proj, attention.k_proj, attention.v_proj)
        self.out = join(attention.o_proj)
        self.gate_up = join(mlp.gate_proj, mlp.up_proj)
        self.down = join(mlp.down_proj)

    def forward(
        self, row: torch.Tensor, *, position_embeddings: torch.Tensor, packing: Packing, **_: object
    ) -> torch.Tensor:
        """Adds to `row` in place. `position_embeddings` come from `Rotations`."""
        hidden = row[0]
        heads = self.qkv.forward(self._normed(hidden, 0)).view(len(hidden), -1, self._width)
        turning, value = heads.split_with_sizes([sum(self._heads), self._heads[1]], 1)
        query, key = turning.bmm(position_embeddings).split_with_sizes(self._heads, 1)
        self.out.add_to(hidden, packing.attend(self._index, query, key, value).flatten(1))
        gate, up = self.gate_up.forward(self._normed(hidden, 1)).chunk(2, 1)
        self.down.add_to(hidden, silu(gate).mul_(up))
        return row

    def _normed(self, hidden: torch.Tensor, index: int) -> torch.Tensor:
        gain = self._gains[index]
        return torch.rms_norm(hidden, gain.shape, gain, self._epsilon)
