"""Llama 4's mixture of experts. transformers' own runs every token through every expert."""

from typing import Any

import torch
from torch import nn
from torch.nn.functional import grouped_mm


class RoutedExperts(nn.Module):
    def __init__(self, mixture: Any) -> None:
        super().__init__()
        experts = mixture.experts
        self.router, self.shared_expert = mixture.router, mixture.shared_expert
        self._chosen, self._activation = mixture.top_k, experts.act_fn
        self._is_sharded = hasattr(experts.down_proj, "to_local")
        self._gate_up, self._down = (
            weight.to_local() if self._is_sharded else weight.data
            for weight in (experts.gate_up_proj, experts.down_proj)
        )

    def forward(self, row: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        hidden = row.flatten(0, -2)
        scores, logits = self.router(hidden)
        experts, order = logits.topk(self._chosen).indices.flatten().sort()
        tokens = order // self._chosen
        numbers = torch.arange(len(self._down), device=row.device)
        ends = torch.searchsorted(experts, numbers, right=True, out_int32=True)
        inputs = hidden[tokens] * scores[tokens, experts, None]
        gate, up = grouped_mm(inputs, self._gate_up, offs=ends).chunk(2, 1)
        outputs = grouped_mm(self._activation(gate) * up, self._down, offs=ends)
        routed = torch.zeros_like(hidden).index_add_(0, tokens, outputs)
        if self._is_sharded:
            torch.distributed.all_reduce(routed)
        return routed.add_(self.shared_expert(hidden)), logits
