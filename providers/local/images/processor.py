"""Puts images into a prompt, through the model's own processor."""

import hashlib
from collections.abc import Iterator
from typing import Any, Self

import torch
from transformers import AutoProcessor, AutoTokenizer, Llama4Processor
from transformers.utils.hub import cached_file
from transformers.utils.import_utils import is_torchvision_available

from llmconform.providers.core.jsonvalues import Json
from llmconform.providers.dialects.chat.request import images_of
from llmconform.providers.dialects.chat.writer import (
    context_overflow,
)
from llmconform.providers.local.core.hub import load_config, loading
from llmconform.providers.local.engine.batch import ImageInput
from llmconform.providers.local.engine.vision import FAMILIES
from llmconform.providers.local.images.llama4 import Llama4Tiler
from llmconform.providers.local.images.sources import invalid_image, open_image

MAX_IMAGES = 16  # Llama 3.2 Vision spends one token on each, so the context sets no limit
SETTINGS_FILES = ("preprocessor_config.json", "processor_config.json")
LLAMA4_SETTINGS = ("patch_size", "pixel_shuffle_ratio", "chat_template")
# What `detail: low` means to each family. Llama 3.2 Vision always reads four tiles.
ONE_TILE: dict[str, dict[str, Any]] = {
    "idefics3": {"do_image_splitting": False},
    "llama4": {"max_patches": 1},
}


class ImageProcessor:
    def __init__(self, processor: Any, config: Any, *, from_web: bool) -> None:
        self._processor, self._from_web = processor, from_web
        self._family, self._patch_token = config.model_type, config.image_token_id
        self.placeholder: str = processor.image_token  # stands for an image in a rendered prompt
        self.chat_template: str | None = processor.chat_template

    @classmethod
    def load(cls, name: str, *, from_web: bool = False) -> Self | None:
        """Returns the model's image processor, or None for a model that reads only text."""
        config = load_config(name)
        with loading(name):
            if config.model_type not in FAMILIES or not any(
                cached_file(name, file, _raise_exceptions_for_missing_entries=False)
                for file in SETTINGS_FILES
            ):
                return None
            return cls(load_processor(name, config.model_type), config, from_web=from_web)

    def insert(
        self, prompt: list[int], messages: list[Json], context: int
    ) -> tuple[list[int], list[ImageInput]]:
        """Puts each image of `messages` in the place of a placeholder in their `prompt`."""
        images = images_of(messages)
        if not images:
            return prompt, []
        placeholder = self._processor.tokenizer.convert_tokens_to_ids(self.placeholder)
        if len(images) > MAX_IMAGES:
            raise invalid_image(f"a request may have at most {MAX_IMAGES}", "too_many_images")
        if prompt.count(placeholder) != len(images):
            raise invalid_image(
                "the model's chat template has no place for it", "unsupported_value"
            )
        waiting = iter(images)
        tokens: list[int] = []
        encoder_inputs: list[ImageInput] = []
        for token in prompt:
            if token != placeholder:
                tokens.append(token)
                continue
            inputs = self._processed(next(waiting))
            if self._family == "mllama":
                encoder_inputs.append(_image_input(len(tokens), len(tokens) + 1, dict(inputs)))
                tokens.append(token)
            else:
                encoder_inputs += self._tiles(inputs, len(tokens))
                tokens += inputs["input_ids"][0].tolist()
            if len(tokens) > context:
                detail = f"the messages and their images take at least {len(tokens)} tokens"
                raise context_overflow(context, detail, "messages")
        if self._family == "mllama":
            encoder_inputs = _with_attention_spans(encoder_inputs, context)
        return tokens, encoder_inputs

    def _processed(self, given: Json) -> Any:
        detail = given.get("detail") or "auto"
        if detail not in ("auto", "low", "high", "original"):
            raise invalid_image("its detail must be auto, low, high or original", "invalid_value")
        image = open_image(given["url"], from_web=self._from_web)
        settings: dict[str, Any] = {"images": [[image]], "return_tensors": "pt"}
        settings |= ONE_TILE.get(self._family, {}) if detail == "low" else {}
        try:
            if self._family == "mllama":
                inputs = self._processor.image_processor(**settings)
                return {name: value for name, value in inputs.items() if name != "num_tiles"}
            return self._processor(text=self.placeholder, add_special_tokens=False, **settings)
        except ValueError as error:
            shape = f"{image.width} by {image.height} pixels"
            raise invalid_image(f"the model cannot take {shape}", "invalid_value") from error

    def _tiles(self, inputs: Any, start: int) -> Iterator[ImageInput]:
        """Yields each tile, which the encoder reads alone to fill one run of patch tokens."""
        tiles = inputs["pixel_values"].flatten(0, -4)
        places = (inputs["input_ids"][0] == self._patch_token).nonzero().view(len(tiles), -1)
        for tile, run in zip(tiles, (places + start).tolist(), strict=True):
            yield _image_input(run[0], run[-1] + 1, {"pixel_values": tile[None].float()})


def load_processor(name: str, family: str) -> Any:
    if family != "llama4" or is_torchvision_available():
        return AutoProcessor.from_pretrained(name, trust_remote_code=False)  # type: ignore[no-untyped-call]
    tokenizer = AutoTokenizer.from_pretrained(name, trust_remote_code=False)
    saved = Llama4Processor.get_processor_dict(name)[0]
    settings = {key: saved[key] for key in LLAMA4_SETTINGS if key in saved}
    return Llama4Processor(Llama4Tiler.from_pretrained(name), tokenizer, **settings)


def _image_input(start: int, end: int, inputs: dict[str, torch.Tensor]) -> ImageInput:
    plain = {name: value.contiguous().numpy() for name, value in inputs.items()}
    digest = hashlib.sha256()
    for array in plain.values():
        digest.update(array.data)
    return ImageInput(digest.digest(), start, end, plain, affects_from=start)


def _with_attention_spans(encoder_inputs: list[ImageInput], context: int) -> list[ImageInput]:
    """Extends each image over the text that attends to it in Llama 3.2 Vision.

    Text attends to the latest run of images, up to the next. transformers lets the text before the
    first image attend to them all, so they affect it too.
    """
    ends = [context]
    for one, following in zip(encoder_inputs[-2::-1], encoder_inputs[:0:-1], strict=True):
        ends.insert(0, ends[0] if one.end == following.start else following.start)
    return [
        one._replace(end=end, affects_from=0) for one, end in zip(encoder_inputs, ends, strict=True)
    ]
