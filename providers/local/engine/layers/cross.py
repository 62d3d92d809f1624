"""Llama 3.2 Vision's cross-attention layer, for a row in which each sequence has its own images."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import nn

from llmconform.providers.local.engine.attention import attend_group


class View(NamedTuple):
    """What one sequence's tokens see."""

    rows: slice
    visible: torch.Tensor  # [tokens, patches of all its images]
    images: Sequence[dict["CrossLayer", torch.Tensor]]  # what each layer remembers of each


class CrossLayer(nn.Module):
    def __init__(self, layer: Any) -> None:
        super().__init__()
        self.layer: Any = layer

    def remember(self, patches: torch.Tensor) -> torch.Tensor:
        """An image's keys and values, as [2, heads, patches, width]."""
        attention = self.layer.cross_attn
        keys = attention.k_norm(self._heads(attention.k_proj(patches)))
        return torch.stack([keys, self._heads(attention.v_proj(patches))]).transpose(1, 2)

    def forward(
        self, row: torch.Tensor, *, cross_attention_states: list[View], **_: object
    ) -> torch.Tensor:
        layer, attention = self.layer, self.layer.cross_attn
        for view in cross_attention_states:
            hidden, sees = row[0, view.rows], view.visible.any(1, keepdim=True)
            keys, values = torch.cat([image[self] for image in view.images], 2).chunk(2)
            query = attention.q_norm(self._heads(attention.q_proj(layer.input_layernorm(hidden))))
            # As in transformers, a token that sees no image attends to all, and skips the MLP.
            attended = attend_group(query, keys, values, view.visible | ~sees, None)
            hidden += layer.cross_attn_attn_gate.tanh() * attention.o_proj(attended.flatten(1))
            thought = layer.mlp(layer.post_attention_layernorm(hidden))
            hidden += layer.cross_attn_mlp_gate.tanh() * thought * sees
        return row

    def _heads(self, projected: torch.Tensor) -> torch.Tensor:
        return projected.reshape(len(projected), -1, self.layer.cross_attn.head_dim)
