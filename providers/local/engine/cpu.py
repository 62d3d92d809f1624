"""Faster linear layers on x86: oneDNN with the weights laid out for it in advance.

With few rows, torch's own matrix product spends most of its time rearranging the weights.
"""

import platform
from typing import Any

import torch
from torch import nn

TYPICAL_ROWS = 8
# The layers that are only ever called. Some architectures read the weights of others.
LAYERS = {
    "lm_head",
    *(f"{part}_proj" for part in ("q", "k", "v", "o", "qkv", "gate", "up", "gate_up", "down")),
}


class PackedLinear(nn.Module):
    def __init__(self, linear: nn.Linear) -> None:
        super().__init__()
        self._packed = torch.ops.mkldnn._reorder_linear_weight(linear.weight.data, TYPICAL_ROWS)
        self._bias = linear.bias

    def forward(self, hidden: torch.Tensor) -> torch.Tensor:
        product: torch.Tensor = torch.ops.mkldnn._linear_pointwise(
            hidden, self._packed, self._bias, "none", [], ""
        )
        return product


def pack_linears(model: Any) -> None:
    if not _is_available(model.dtype):
        return
    for parent in list(model.modules()):
        for name, child in parent.named_children():
            if type(child) is nn.Linear and name in LAYERS:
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
