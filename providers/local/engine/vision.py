"""Runs a model's image encoder, and hands what it gives to the text layers."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import Any

import torch

from llmconform.providers.local.engine.batch import Picture, Span
from llmconform.providers.local.engine.layers.cross import CrossLayer, View


class Vision(ABC):
    def __init__(self, model: Any) -> None:
        self._model = model
        self._pictures: dict[int, list[Picture]] = {}  # of each slot
        self._encoded: dict[bytes, Any] = {}

    def assign(self, pictures: dict[int, list[Picture]]) -> None:
        """An encoding is kept for as long as some slot has its picture."""
        self._pictures |= pictures
        held = {picture.key for own in self._pictures.values() for picture in own}
        self._encoded = {key: value for key, value in self._encoded.items() if key in held}

    @abstractmethod
    def inputs(self, pieces: list[Span]) -> dict[str, Any]:
        """What the model needs besides, or in place of, the tokens. Empty if they see no image."""

    @abstractmethod
    def _encode(self, **inputs: torch.Tensor) -> Any: ...

    def _encoding(self, picture: Picture) -> Any:
        if picture.key not in self._encoded:
            inputs = {
                name: torch.from_numpy(array).to(self._model.device)
                for name, array in picture.inputs.items()
            }
            inputs["pixel_values"] = inputs["pixel_values"].to(self._model.dtype)
            self._encoded[picture.key] = self._encode(**inputs)
        return self._encoded[picture.key]

    def _placed(self, pieces: list[Span]) -> Iterator[tuple[int, Span, list[Picture]]]:
        """Each piece that has pictures, with the row of its first token."""
        row = 0
        for piece in pieces:
            if pictures := self._pictures.get(piece.slot):
                yield row, piece, pictures
            row += len(piece.tokens)


class EmbeddedVision(Vision):
    """An image's encoding takes the place of the embeddings of its patch tokens."""

    def inputs(self, pieces: list[Span]) -> dict[str, Any]:
        patches = [
            (row + first - piece.start, self._encoding(one)[first - one.start : end - one.start])
            for row, piece, pictures in self._placed(pieces)
            for one in pictures
            if (first := max(one.start, piece.start)) < (end := min(one.end, piece.end))
        ]
        if not patches:
            return {}
        tokens = [token for piece in pieces for token in piece.tokens]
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
    """Layers between the usual ones attend to the image. Text with no image skips them."""

    def __init__(self, model: Any) -> None:
        super().__init__(model)
        self._layers = [layer for layer in model.modules() if isinstance(layer, CrossLayer)]

    def inputs(self, pieces: list[Span]) -> dict[str, Any]:
        views = [self._view(*placed) for placed in self._placed(pieces)]
        return {"cross_attention_states": views} if views else {}

    def _encode(self, **inputs: torch.Tensor) -> Any:
        inner, real_tiles = self._model.model, inputs["aspect_ratio_mask"].flatten().bool()
        states = inner.multi_modal_projector(inner.vision_model(**inputs).last_hidden_state)
        remembered = {layer: layer.remember(states.flatten(0, -2)) for layer in self._layers}
        return real_tiles.repeat_interleave(states.shape[-2]), remembered

    def _view(self, row: int, piece: Span, pictures: list[Picture]) -> View:
        here = torch.arange(piece.start, piece.end, device=self._model.device)[:, None]
        real, remembered = zip(*map(self._encoding, pictures), strict=True)
        visible = [
            (one.start <= here) & (here < one.end) & patches
            for one, patches in zip(pictures, real, strict=True)
        ]
        return View(slice(row, row + len(here)), torch.cat(visible, 1), remembered)


FAMILIES: dict[str, type[Vision]] = {
    "idefics3": SmolVision,
    "llama4": Llama4Vision,
    "mllama": Llama3Vision,
}
