# mypy: disable-error-code="no-untyped-def, untyped-decorator"
"""Triton kernels for the operations that torch has no fast CUDA version of."""

import torch
import triton
import triton.language as tl


def scaled_product(
    hidden: torch.Tensor, weight: torch.Tensor, scales: torch.Tensor
) -> torch.Tensor:
    """Returns `hidden @ (weight * scales).T`, and widens the 8-bit weights only in registers."""
    outputs, inputs = weight.shape
    flat = hidden.reshape(-1, inputs).contiguous()
    result = flat.new_empty(len(flat), outputs)
    # Few rows are bound by reading, which takes many narrow tiles to keep the memory busy.
    tile = (16, 32, 256) if len(flat) <= 16 else (64, 64, 64)
    grid = (triton.cdiv(len(flat), tile[0]), triton.cdiv(outputs, tile[1]))
    _scaled_product[grid](flat, weight, scales, result, len(flat), outputs, inputs, *tile)
    return result.view(*hidden.shape[:-1], outputs)


@triton.jit(do_not_specialize=["rows"])
def _scaled_product(
    hidden,
    weight,
    scales,
    result,
    rows,
    outputs: tl.constexpr,
    inputs: tl.constexpr,
    height: tl.constexpr,
    width: tl.constexpr,
    depth: tl.constexpr,
):
    row = tl.program_id(0) * height + tl.arange(0, height)[:, None]
    output = tl.program_id(1) * width + tl.arange(0, width)[None, :]
    along = tl.arange(0, depth)
    total = tl.zeros((height, width), tl.float32)
    for start in range(0, inputs, depth):
        across, down = start + along[None, :], start + along[:, None]
        left = tl.load(hidden + row * inputs + across, (row < rows) & (across < inputs), 0.0)
        right = tl.load(weight + output * inputs + down, (output < outputs) & (down < inputs), 0.0)
        total = tl.dot(left, right.to(left.dtype), total)
    total *= tl.load(scales + output, output < outputs)
    tl.store(result + row * outputs + output, total, (row < rows) & (output < outputs))
