"""Runs a model's image encoder, and hands what it gives to the text layers."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import Any

import torch

from llmconform.providers.local.engine.layers import CrossAttentionLayer, ImageView
from llmconform.providers.local.engine.scheduler import ImageInput, Span


class Vision(ABC):
    """Encodes the images of each slot for one family of models."""

    def __init__(self, model: Any) -> None:
        self._model = model
        self._images: dict[int, list[ImageInput]] = {}  # of each slot
        self._encoded: dict[bytes, Any] = {}

    def assign(self, images: dict[int, list[ImageInput]]) -> None:
        """Gives slots their images. An encoding is kept for as long as some slot has its image."""
        self._images |= images
        held = {image.key for own in self._images.values() for image in own}
        self._encoded = {key: value for key, value in self._encoded.items() if key in held}

    @abstractmethod
    def inputs(self, spans: list[Span]) -> dict[str, Any]:
        """Returns the model's arguments for the spans' images, or none if they see no image."""

    @abstractmethod
    def _encode(self, **inputs: torch.Tensor) -> Any: ...

    def _encoding(self, image: ImageInput) -> Any:
        if image.key not in self._encoded:
            inputs = {
                name: torch.from_numpy(array).to(self._model.device)
                for name, array in image.inputs.items()
            }
            inputs["pixel_values"] = inputs["pixel_values"].to(self._model.dtype)
            self._encoded[image.key] = self._encode(**inputs)
        return self._encoded[image.key]

    def _spans_with_images(self, spans: list[Span]) -> Iterator[tuple[int, Span, list[ImageInput]]]:
        """Yields each span that has images, with the row of its first token."""
        row = 0
        for span in spans:
            if images := self._images.get(span.slot):
                yield row, span, images
            row += len(span.tokens)


class EmbeddedVision(Vision):
    """Puts an image's encoding in the place of the embeddings of its patch tokens."""

    def inputs(self, spans: list[Span]) -> dict[str, Any]:
        patches = [
            (row + first - span.start, self._encoding(one)[first - one.start : end - one.start])
            for row, span, images in self._spans_with_images(spans)
            for one in images
            if (first := max(one.start, span.start)) < (end := min(one.end, span.end))
        ]
        if not patches:
            return {}
        tokens = [token for span in spans for token in span.tokens]
        embed = self._model.get_input_embeddings()
        embeddings = embed(torch.tensor([tokens], device=self._model.device))
        for row, patch in patches:
            embeddings[0, row : row + len(patch)] = patch
        return {"input_ids": None, "inputs_embeds": embeddings}


class SmolVision(EmbeddedVision):
    def _encode(self, **inputs: torch.Tensor) -> Any:
        inner = self._model.model
        return inner.connector(inner.vision_model(**inputs).last_hidden_state)[0]


class Llama4Vision(EmbeddedVision):
    def _encode(self, **inputs: torch.Tensor) -> Any:
        states = self._model.vision_model(**inputs).last_hidden_state
        return self._model.multi_modal_projector(states[0])


class Llama3Vision(Vision):
    """Feeds images to the cross-attention layers, which text with no image skips."""

    def __init__(self, model: Any) -> None:
        super().__init__(model)
        self._layers = [
            layer for layer in model.modules() if isinstance(layer, CrossAttentionLayer)
        ]

    def inputs(self, spans: list[Span]) -> dict[str, Any]:
        views = [self._view(*found) for found in self._spans_with_images(spans)]
        return {"cross_attention_states": views} if views else {}

    def _encode(self, **inputs: torch.Tensor) -> Any:
        inner, real_tiles = self._model.model, inputs["aspect_ratio_mask"].flatten().bool()
        states = inner.multi_modal_projector(inner.vision_model(**inputs).last_hidden_state)
        patches = states.flatten(0, -2)
        states_by_layer = {layer: layer.keys_and_values(patches) for layer in self._layers}
        return real_tiles.repeat_interleave(states.shape[-2]), states_by_layer

    def _view(self, row: int, span: Span, images: list[ImageInput]) -> ImageView:
        here = torch.arange(span.start, span.end, device=self._model.device)[:, None]
        real, states_by_layer = zip(*map(self._encoding, images), strict=True)
        visible = [
            (one.start <= here) & (here < one.end) & patches
            for one, patches in zip(images, real, strict=True)
        ]
        return ImageView(slice(row, row + len(here)), torch.cat(visible, 1), states_by_layer)


FAMILIES: dict[str, type[Vision]] = {
    "idefics3": SmolVision,
    "llama4": Llama4Vision,
    "mllama": Llama3Vision,
}
