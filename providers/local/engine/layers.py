"""Faster replacements for some of transformers' layers, and the function that installs them."""

import platform
from collections.abc import Callable, Sequence
from functools import cache
from importlib.util import find_spec
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.nn.functional import grouped_mm, silu
from transformers.models.llama.modeling_llama import LlamaModel

from llmconform.providers.local.engine.attention import Packing, attend_group

Multiply = Callable[[torch.Tensor], torch.Tensor]

TYPICAL_ROWS = 8  # tokens in the step that packing is tuned for
FLOAT16_ERROR = 2**-25  # the most that float16 rounds off a bfloat16 weight near zero
# The layers that are only ever called. Some architectures read the weights of others.
PROJECTIONS = ("q", "k", "v", "o", "qkv", "gate", "up", "gate_up", "down")
REPLACEABLE = {"lm_head", *(f"{name}_proj" for name in PROJECTIONS)}


def speed_up(module: Any, *, sharded: bool = False) -> None:
    """Replaces a model's layers one at a time, so that no more than one is in memory twice."""
    if type(module) is LlamaModel and not sharded and _can_fuse(module):
        module.rotary_emb = Rotations(module.rotary_emb)  # type: ignore[assignment]
        for index in range(len(module.layers)):
            module.layers[index] = FusedLlamaLayer(module.layers[index])
        return
    for name in [name for name, _ in module.named_children() if name != "vision_model"]:
        child = getattr(module, name)
        speed_up(child, sharded=sharded)
        if type(child).__name__ == "Llama4TextMoe":
            setattr(module, name, RoutedExperts(child))
        elif type(child).__name__ == "MllamaCrossAttentionDecoderLayer":
            setattr(module, name, CrossAttentionLayer(child))
        elif type(child) is nn.Linear and name in REPLACEABLE and not sharded and can_join(child):
            setattr(module, name, join(child))


def _can_fuse(model: Any) -> bool:
    linear = (layer for layer in model.modules() if isinstance(layer, nn.Linear))
    return model.config.hidden_act == "silu" and all(map(can_join, linear))


class Rotations(nn.Module):
    """Gives each token's rotary embedding as a matrix, which a layer applies in one product."""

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
    """Does the arithmetic of transformers' Llama layer in a third as many operations.

    Between two matrix products, a step's time goes on starting operations that take microseconds.
    """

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
        query_key, value = heads.split_with_sizes([sum(self._heads), self._heads[1]], 1)
        query, key = query_key.bmm(position_embeddings).split_with_sizes(self._heads, 1)
        self.out.add_to(hidden, packing.attend(self._index, query, key, value).flatten(1))
        gate, up = self.gate_up.forward(self._normed(hidden, 1)).chunk(2, 1)
        self.down.add_to(hidden, silu(gate).mul_(up))
        return row

    def _normed(self, hidden: torch.Tensor, index: int) -> torch.Tensor:
        gain = self._gains[index]
        return torch.rms_norm(hidden, gain.shape, gain, self._epsilon)


class RoutedExperts(nn.Module):
    """Llama 4's mixture of experts. transformers' own runs every token through every expert."""

    def __init__(self, mixture: Any) -> None:
        super().__init__()
        experts = mixture.experts
        self.router, self.shared_expert = mixture.router, mixture.shared_expert
        self._top_k, self._activation = mixture.top_k, experts.act_fn
        self._is_sharded = hasattr(experts.down_proj, "to_local")
        self._gate_up, self._down = (
            weight.to_local() if self._is_sharded else weight.data
            for weight in (experts.gate_up_proj, experts.down_proj)
        )

    def forward(self, row: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        hidden = row.flatten(0, -2)
        scores, logits = self.router(hidden)
        experts, order = logits.topk(self._top_k).indices.flatten().sort()
        tokens = order // self._top_k
        numbers = torch.arange(len(self._down), device=row.device)
        ends = torch.searchsorted(experts, numbers, right=True, out_int32=True)
        inputs = hidden[tokens] * scores[tokens, experts, None]
        gate, up = grouped_mm(inputs, self._gate_up, offs=ends).chunk(2, 1)
        outputs = grouped_mm(self._activation(gate) * up, self._down, offs=ends)
        routed = torch.zeros_like(hidden).index_add_(0, tokens, outputs)
        if self._is_sharded:
            torch.distributed.all_reduce(routed)
        return routed.add_(self.shared_expert(hidden)), logits


class ImageView(NamedTuple):
    """The image patches that one sequence's tokens can attend to."""

    rows: slice
    visible: torch.Tensor  # [tokens, patches of all its images]
    images: Sequence[dict["CrossAttentionLayer", torch.Tensor]]  # keys and values, by layer


class CrossAttentionLayer(nn.Module):
    """Llama 3.2 Vision's cross-attention, for a row in which each sequence has its own images."""

    def __init__(self, layer: Any) -> None:
        super().__init__()
        self.layer: Any = layer

    def keys_and_values(self, patches: torch.Tensor) -> torch.Tensor:
        """Returns an image's keys and values, as [2, heads, patches, width]."""
        attention = self.layer.cross_attn
        keys = attention.k_norm(self._heads(attention.k_proj(patches)))
        return torch.stack([keys, self._heads(attention.v_proj(patches))]).transpose(1, 2)

    def forward(
        self, row: torch.Tensor, *, cross_attention_states: list[ImageView], **_: object
    ) -> torch.Tensor:
        layer, attention = self.layer, self.layer.cross_attn
        for view in cross_attention_states:
            hidden, sees_image = row[0, view.rows], view.visible.any(1, keepdim=True)
            keys, values = torch.cat([image[self] for image in view.images], 2).chunk(2)
            query = attention.q_norm(self._heads(attention.q_proj(layer.input_layernorm(hidden))))
            # As in transformers, a token that sees no image attends to all, and skips the MLP.
            attended = attend_group(query, keys, values, view.visible | ~sees_image, None)
            hidden += layer.cross_attn_attn_gate.tanh() * attention.o_proj(attended.flatten(1))
            mlp_output = layer.mlp(layer.post_attention_layernorm(hidden))
            hidden += layer.cross_attn_mlp_gate.tanh() * mlp_output * sees_image
        return row

    def _heads(self, projected: torch.Tensor) -> torch.Tensor:
        return projected.reshape(len(projected), -1, self.layer.cross_attn.head_dim)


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
    """Multiplies with a special kernel, which cannot accumulate in place."""

    def __init__(self, multiply: Multiply) -> None:
        super().__init__()
        self._multiply = multiply

    def forward(self, hidden: torch.Tensor) -> torch.Tensor:
        return self._multiply(hidden)

    def add_to(self, total: torch.Tensor, hidden: torch.Tensor) -> None:
        total += self._multiply(hidden)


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
    """Joins layers that share an input into one product, in the form that suits the device."""
    weights: list[Any] = [layer.weight for layer in layers]
    if hasattr(weights[0], "qdata"):  # torchao's product would widen them all on every step
        from llmconform.providers.local.engine.kernels import scaled_product

        narrow = torch.cat([weight.qdata for weight in weights])
        scales = torch.cat([weight.scale for weight in weights])
        return CustomLinear(lambda hidden: scaled_product(hidden, narrow, scales))
    weight = torch.cat(weights) if len(weights) > 1 else weights[0].data
    # With few rows, torch on x86 spends most of an ordinary product on packing the weights.
    can_pack = weight.is_cpu and _can_pack(weight.dtype)
    return CustomLinear(_packed(weight)) if can_pack else DenseLinear(weight)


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
