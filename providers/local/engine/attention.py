"""Attention over a static cache of slots, which transformers calls in place of its own.

The model sees the tokens of all sequences as one row, without padding. Only attention needs to know
where one ends and the next begins.
"""

import math
import mmap
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch.nn.functional import scaled_dot_product_attention
from transformers import AttentionInterface

NAME = "llmconform"  # of this attention, in transformers' registry
LAYER_TYPES = {"full_attention", "sliding_attention", "chunked_attention"}
OTHER_MECHANISMS = ("softcap", "s_aux", "position_bias")  # arguments that we do not implement


class StaticCache:
    """The keys and values of every slot, allocated once and never moved."""

    def __init__(self, slots: int, context: int) -> None:
        self._slots, self._context = slots, context
        self._layers: dict[int, list[torch.Tensor]] = {}

    @property
    def nbytes(self) -> int:
        return sum(stored.nbytes for layer in self._layers.values() for stored in layer)

    def write(
        self, layer: int, slots: torch.Tensor, positions: torch.Tensor, *states: torch.Tensor
    ) -> list[torch.Tensor]:
        """Stores a layer's keys and values, each [tokens, heads, width].

        Returns all that the layer holds, each [slots, heads, context, width]. Sizes come from the
        first write, since they vary by layer and shrink under tensor parallelism.
        """
        if layer not in self._layers:
            self._layers[layer] = [self._allocate(like) for like in states]
        for stored, new in zip(self._layers[layer], states, strict=True):
            stored[slots, :, positions] = new
        return self._layers[layer]

    def copy(self, source: int, target: int, length: int) -> None:
        for layer in self._layers.values():
            for stored in layer:
                stored[target, :, :length] = stored[source, :, :length]

    def _allocate(self, like: torch.Tensor) -> torch.Tensor:
        # Zeros, because attention multiplies masked values by zero, and that keeps a NaN.
        shape = (self._slots, like.shape[1], self._context, like.shape[2])
        if like.device.type != "cpu":
            return like.new_zeros(shape)
        # An anonymous mapping takes memory only for the pages that get written.
        pages = mmap.mmap(-1, math.prod(shape) * like.element_size(), access=mmap.ACCESS_COPY)
        if hasattr(mmap, "MADV_NOHUGEPAGE"):
            with suppress(OSError):
                pages.madvise(mmap.MADV_NOHUGEPAGE)
        return torch.frombuffer(pages, dtype=like.dtype).view(shape)


class Lookback(NamedTuple):
    """A layer's limits on how many tokens back it attends. 0 sets no limit."""

    window: int = 0
    chunk: int = 0


UNLIMITED = Lookback()


class Group(NamedTuple):
    """Tokens that attend in one call: several of one slot, or one each of neighbouring slots."""

    tokens: slice
    slots: slice
    length: int


@dataclass
class Packing:
    """The layout of one step's tokens in the cache."""

    cache: StaticCache
    slots: torch.Tensor  # of each token
    positions: torch.Tensor
    groups: list[Group]
    _masks: dict[Lookback, list[torch.Tensor]] = field(default_factory=dict)

    def attend(
        self,
        layer: int,
        query: torch.Tensor,
        key: torch.Tensor,
        value: torch.Tensor,
        scale: float | None = None,
        lookback: Lookback = UNLIMITED,
    ) -> torch.Tensor:
        """Caches a layer's keys and values, and attends. Tensors are [tokens, heads, width]."""
        keys, values = self.cache.write(layer, self.slots, self.positions, key, value)
        if lookback not in self._masks:
            self._masks[lookback] = [
                self._mask(group, lookback, query.dtype) for group in self.groups
            ]
        masks = self._masks[lookback]
        outputs = [
            attend_group(
                query[tokens], keys[slots, :, :length], values[slots, :, :length], mask, scale
            )
            for (tokens, slots, length), mask in zip(self.groups, masks, strict=True)
        ]
        return outputs[0] if len(outputs) == 1 else torch.cat(outputs)

    def _mask(self, group: Group, lookback: Lookback, dtype: torch.dtype) -> torch.Tensor:
        here = self.positions[group.tokens, None]
        there = torch.arange(group.length, device=here.device)
        hidden = there > here
        if lookback.window:
            hidden = hidden | (there <= here - lookback.window)
        if lookback.chunk:
            hidden = hidden | (there // lookback.chunk != here // lookback.chunk)
        return torch.zeros_like(hidden, dtype=dtype).masked_fill(hidden, torch.finfo(dtype).min)


def is_supported(model: Any) -> bool:
    """Returns whether attention is the only place where the model's tokens affect each other."""
    config = model.config.get_text_config()
    rope = str(getattr(config, "rope_parameters", ""))
    return bool(
        model.is_backend_compatible()
        and not getattr(model, "_is_stateful", False)
        and set(getattr(config, "layer_types", None) or ()) <= LAYER_TYPES
        and not ("dynamic" in rope or "longrope" in rope)  # these follow the longest sequence
    )


def install(model: Any) -> None:
    AttentionInterface.register(NAME, _attend_for_transformers)
    # An image encoder keeps its own.
    model.set_attn_implementation({"text_config": NAME} if "text_config" in model.config else NAME)
    for module in model.modules():
        if getattr(module, "attn_temperature_tuning", False):
            # Llama 4 would count positions from the start of the packed row.
            module.attn_temperature_tuning = False
            module.tunes_by_position = not module.use_rope


def _attend_for_transformers(
    module: Any,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: object,
    *,
    packing: Packing | None = None,
    scaling: float | None = None,
    sliding_window: int | None = None,
    **extras: object,
) -> tuple[torch.Tensor, None]:
    """Takes [1, heads, tokens, width] and returns [1, tokens, heads, width]."""
    if packing is None or any(extras.get(name) is not None for name in OTHER_MECHANISMS):
        raise NotImplementedError("the model needs its own attention")
    query, key, value = (part[0].transpose(0, 1) for part in (query, key, value))
    if getattr(module, "tunes_by_position", False):
        steps = ((packing.positions.float() + 1) / module.floor_scale).floor()
        query = (query * (steps.log1p() * module.attn_scale + 1)[:, None, None]).to(query.dtype)
    lookback = _lookback(module, sliding_window)
    return packing.attend(module.layer_idx, query, key, value, scaling, lookback)[None], None


def _lookback(module: Any, sliding_window: int | None) -> Lookback:
    if "lookback" not in module.__dict__:  # reading a transformers config is slow
        config = module.config
        kinds = getattr(config, "layer_types", None)
        kind = kinds[module.layer_idx] if kinds else None
        if kind == "chunked_attention":
            module.lookback = Lookback(chunk=config.attention_chunk_size)
        elif kind == "full_attention":
            module.lookback = UNLIMITED
        else:
            window = sliding_window or getattr(config, "sliding_window", 0) or 0
            module.lookback = Lookback(window=window)
    lookback: Lookback = module.lookback
    return lookback


def attend_group(
    query: torch.Tensor,
    keys: torch.Tensor,
    values: torch.Tensor,
    mask: torch.Tensor,
    scale: float | None,
) -> torch.Tensor:
    """Attends within a group. Query heads that share a key head are folded, to copy no key."""
    tokens, heads, width = query.shape
    query = query.reshape(tokens, keys.shape[1], -1, width)
    if tokens == len(keys):
        output = scaled_dot_product_attention(query, keys, values, mask[:, None, None], scale=scale)
    else:
        keys, values = (
            part.transpose(0, 1).expand(-1, query.shape[2], -1, -1) for part in (keys, values)
        )
        output = scaled_dot_product_attention(
            query.permute(1, 2, 0, 3), keys, values, mask, scale=scale
        )
        output = output.permute(2, 0, 1, 3)
    return output.reshape(tokens, heads, -1)
