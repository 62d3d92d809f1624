"""Joins linear layers that share an input into one product, in the form that suits the device."""

import platform
from collections.abc import Callable
from functools import cache
from importlib.util import find_spec

import torch
from torch import nn

Multiply = Callable[[torch.Tensor], torch.Tensor]

TYPICAL_ROWS = 8
FLOAT16_ERROR = 2**-25  # what it rounds off a bfloat16 weight that is all but zero


class DenseLinear(nn.Module):
    """Multiplies with torch's ordinary matrix product."""

    def __init__(self, weight: torch.Tensor) -> None:
        super().__init__()
        self._weight = weight.T

    def forward(self, hidden: torch.Tensor) -> torch.Tensor:
        return hidden @ self._weight

    def add_to(self, total: torch.Tensor, hidden: torch.Tensor) -> None:
        total.addmm_(hidden, self._weight)


class CustomLinear(nn.Module):
    """The base of the layers whose product cannot accumulate in place."""

    def add_to(self, total: torch.Tensor, hidden: torch.Tensor) -> None:
        total += self.forward(hidden)


class PackedLinear(CustomLinear):
    """Keeps the weights prepacked. With few rows, torch on x86 spends most time packing them."""

    def __init__(self, weight: torch.Tensor) -> None:
        super().__init__()
        self._multiply = _packed(weight)

    def forward(self, hidden: torch.Tensor) -> torch.Tensor:
        return self._multiply(hidden)


class EightBitLinear(CustomLinear):
    """Multiplies by 8-bit weights. torchao's product would widen them all on every step."""

    def __init__(self, weight: torch.Tensor, scales: torch.Tensor) -> None:
        from llmconform.providers.local.engine.layers.kernels import scaled_product

        super().__init__()
        self._weight, self._scales, self._multiply = weight, scales, scaled_product

    def forward(self, hidden: torch.Tensor) -> torch.Tensor:
        return self._multiply(hidden, self._weight, self._scales)


def can_join(layer: nn.Linear) -> bool:
    weight = layer.weight
    if layer.bias is not None:
        return False
    if not hasattr(weight, "qdata"):  # where torchao keeps quantized weights
        return True
    if not (weight.is_cuda and find_spec("triton")):
        return False
    return weight.qdata.dtype == torch.int8 or torch.cuda.get_device_capability() >= (8, 9)


def join(*layers: nn.Linear) -> DenseLinear | CustomLinear:
    weights = [layer.weight for layer in layers]
    if hasattr(weights[0], "qdata"):
        return EightBitLinear(
            torch.cat([weight.qdata for weight in weights]),  # type: ignore[attr-defined]
            torch.cat([weight.scale for weight in weights]),  # type: ignore[attr-defined]
        )
    weight = torch.cat([*weights]) if len(weights) > 1 else weights[0].data
    can_pack = weight.is_cpu and _can_pack(weight.dtype)
    return PackedLinear(weight) if can_pack else DenseLinear(weight)


def _packed(weight: torch.Tensor) -> Multiply:
    """Packs a weight, in 16 bits if that loses nothing, as is usual for a checkpoint."""
    if weight.dtype == torch.float32 and (weight.half() - weight).abs().max() <= FLOAT16_ERROR:
        narrow = torch.ops.quantized.linear_prepack_fp16(weight, None)
        widening = torch.ops.quantized.linear_dynamic_fp16.default
        return lambda hidden: widening(hidden, narrow)
    packed = torch.ops.mkldnn._reorder_linear_weight(weight, TYPICAL_ROWS)
    multiply = torch.ops.mkldnn._linear_pointwise.default
    return lambda hidden: multiply(hidden, packed, None, "none", [], "")


@cache
def _can_pack(dtype: torch.dtype) -> bool:
    """Tries packing, as the operators are private and not every processor has every dtype."""
    if platform.machine().lower() not in ("x86_64", "amd64"):
        return False
    try:
        for value in (1, 1 / 3):  # one that float16 holds, and one that it does not
            _packed(torch.full((16, 16), value, dtype=dtype))(torch.ones(1, 16, dtype=dtype))
    except (AttributeError, RuntimeError):
        return False
    return True
