"""Puts the faster layers into a model that will run in a PackedRunner."""

from typing import Any

from torch import nn
from transformers.models.llama.modeling_llama import LlamaModel

from llmconform.providers.local.engine.layers.cross import CrossLayer
from llmconform.providers.local.engine.layers.experts import RoutedExperts
from llmconform.providers.local.engine.layers.linear import can_join, join
from llmconform.providers.local.engine.layers.llama import FusedLlamaLayer, Rotations

# The layers that are only ever called. Some architectures read the weights of others.
PROJECTIONS = ("q", "k", "v", "o", "qkv", "gate", "up", "gate_up", "down")
REPLACEABLE = {"lm_head", *(f"{name}_proj" for name in PROJECTIONS)}


def speed_up(module: Any, *, sharded: bool = False) -> None:
    """Goes a layer at a time, so that no more than one is in memory twice."""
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
            setattr(module, name, CrossLayer(child))
        elif type(child) is nn.Linear and name in REPLACEABLE and not sharded and can_join(child):
            setattr(module, name, join(child))


def _can_fuse(model: Any) -> bool:
    linear = (layer for layer in model.modules() if isinstance(layer, nn.Linear))
    return model.config.hidden_act == "silu" and all(map(can_join, linear))
