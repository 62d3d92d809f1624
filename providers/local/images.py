"""Turns the images in a request into tokens and pixels, through the model's own processor."""

import base64
import hashlib
import io
import time
import warnings
from collections.abc import Iterator
from fractions import Fraction
from typing import Any, Self

import httpx2
import torch
from PIL import Image, ImageOps
from transformers import (
    AutoProcessor,
    AutoTokenizer,
    BaseImageProcessor,
    BatchFeature,
    Llama4Processor,
)
from transformers.utils.hub import cached_file
from transformers.utils.import_utils import is_torchvision_available

from llmconform.providers.core.errors import ApiError
from llmconform.providers.core.jsonvalues import Json
from llmconform.providers.dialects.chat import context_overflow, images_of
from llmconform.providers.local.core.hub import load_config, loading
from llmconform.providers.local.engine.scheduler import ImageInput
from llmconform.providers.local.engine.vision import FAMILIES

FORMATS = ("PNG", "JPEG", "GIF", "WEBP")
MAX_BYTES = 20 * 2**20  # of one image's file
MAX_PIXELS = 50_000_000
DOWNLOAD_SECONDS = 10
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
            raise _invalid(f"a request may have at most {MAX_IMAGES}", "too_many_images")
        if prompt.count(placeholder) != len(images):
            problem = "the model's chat template has no place for it"
            raise _invalid(problem, "unsupported_value")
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
            raise _invalid("its detail must be auto, low, high or original", "invalid_value")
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
            raise _invalid(f"the model cannot take {shape}", "invalid_value") from error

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
    extended: list[ImageInput] = []
    end = context
    for image in reversed(encoder_inputs):
        if extended and image.end != extended[0].start:
            end = extended[0].start
        extended.insert(0, image._replace(end=end, affects_from=0))
    return extended


def open_image(url: str, *, from_web: bool) -> Image.Image:
    """Returns the RGB image that a URL holds or points to, or refuses it."""
    if url.startswith("data:"):
        return _decoded(_inline(url))
    if not url.lower().startswith(("http://", "https://")):
        raise _invalid("its URL must be a base64 data URL", "invalid_image_url")
    if not from_web:
        problem = "send it as a data URL, or start the provider with the option web_images=true"
        raise _invalid(problem, "invalid_image_url")
    try:
        return _decoded(_downloaded(url))
    except (httpx2.HTTPError, httpx2.InvalidURL, UnicodeError) as error:
        raise _invalid(f"downloading it failed: {error}", "invalid_image_url") from error


def _invalid(problem: str, code: str = "invalid_image_format") -> ApiError:
    return ApiError(f"Invalid image: {problem}.", param="messages", code=code)


def _inline(url: str) -> bytes:
    kind, _, text = url.partition(",")
    if not kind.endswith(";base64"):
        raise _invalid("its data URL must be in base64", "invalid_image_url")
    try:
        data = base64.b64decode("".join(text.split()), validate=True)
    except ValueError as error:
        raise _invalid("its data is not valid base64", "invalid_base64") from error
    _check_size(len(data))
    return data


def _downloaded(url: str) -> bytes:
    data, deadline = bytearray(), time.monotonic() + DOWNLOAD_SECONDS
    headers = {"accept-encoding": "identity"}
    with httpx2.stream("GET", url, headers=headers, timeout=DOWNLOAD_SECONDS) as response:
        if response.status_code != 200:  # a redirect could lead anywhere
            raise _invalid(f"its address answered {response.status_code}", "invalid_image_url")
        for read in response.iter_raw():
            data += read
            _check_size(len(data))
            if time.monotonic() > deadline:
                raise httpx2.ReadTimeout(f"it took over {DOWNLOAD_SECONDS} seconds")
    return bytes(data)


def _check_size(size: int) -> None:
    if size > MAX_BYTES:
        raise _invalid(f"it is larger than {MAX_BYTES // 2**20} MiB", "image_too_large")


def _decoded(data: bytes) -> Image.Image:
    too_large = _invalid(f"it has more than {MAX_PIXELS:,} pixels", "image_too_large")
    try:
        with warnings.catch_warnings(action="ignore", category=Image.DecompressionBombWarning):
            image = Image.open(io.BytesIO(data), formats=FORMATS)  # reads only the header
        if image.width * image.height > MAX_PIXELS:
            raise too_large
        return _as_displayed(image)
    except Image.DecompressionBombError as error:
        raise too_large from error
    except (OSError, SyntaxError, ValueError) as error:
        raise _invalid("it is not a whole PNG, JPEG, GIF or WebP file") from error


def _as_displayed(image: Image.Image) -> Image.Image:
    """Returns the image upright, in RGB and on white.

    A plain conversion makes 16-bit grey white, and transparency black.
    """
    image = ImageOps.exif_transpose(image)
    if image.mode == "I;16":
        image = image.point(lambda value: value / 257)
    if image.has_transparency_data:
        white = Image.new("RGBA", image.size, "white")
        image = Image.alpha_composite(white, image.convert("RGBA"))
    return image.convert("RGB")


class Llama4Tiler(BaseImageProcessor):
    """Llama 4's tiling on Pillow, since transformers has it only on torchvision."""

    # The defaults of the settings in a checkpoint's preprocessor_config.json.
    size: Any = {"height": 336, "width": 336}  # noqa: RUF012
    max_patches = 16
    resize_to_max_canvas = False
    image_mean = image_std = (0.5, 0.5, 0.5)

    def __call__(self, images: Any, *_: Any, **settings: Any) -> BatchFeature:  # type: ignore[override]
        max_tiles = settings.get("max_patches", self.max_patches)
        grids = [self._grid(image, max_tiles) for image in images]
        tiles = [
            self._normalised(tile)
            for image, grid in zip(images, grids, strict=True)
            for tile in self._tiles(image, *grid)
        ]
        inputs = {"pixel_values": torch.stack(tiles), "aspect_ratios": torch.tensor(grids)}
        return BatchFeature(inputs)

    def _tiles(self, image: Image.Image, rows: int, columns: int) -> list[Image.Image]:
        side = self.size["height"]
        width, height = columns * side, rows * side
        if not self.resize_to_max_canvas:  # a small image grows to one tile, and no further
            width, height = min(max(image.width, side), width), min(max(image.height, side), height)
        scale = min(Fraction(width, image.width), Fraction(height, image.height))
        fitted = max(int(image.width * scale), 1), max(int(image.height * scale), 1)
        canvas = image.resize(fitted, Image.Resampling.BILINEAR)
        tiles = [
            canvas.crop((left, top, left + side, top + side))  # black beyond its edges
            for top in range(0, rows * side, side)
            for left in range(0, columns * side, side)
        ]
        if len(tiles) > 1:
            tiles.append(image.resize((side, side), Image.Resampling.BILINEAR))
        return tiles

    def _grid(self, image: Image.Image, max_tiles: int) -> tuple[int, int]:
        """Returns the smallest grid that holds the image unshrunk, or else shrinks it least."""
        side = self.size["height"]
        scales = {
            (rows, columns): min(rows * side / image.height, columns * side / image.width)
            for rows in range(1, max_tiles + 1)
            for columns in range(1, max_tiles // rows + 1)
        }
        best = max(scales.values())
        if best >= 1 and not self.resize_to_max_canvas:
            best = min(scale for scale in scales.values() if scale >= 1)
        return min((grid for grid in scales if scales[grid] == best), key=lambda g: g[0] * g[1])

    def _normalised(self, tile: Image.Image) -> torch.Tensor:
        values = torch.frombuffer(bytearray(tile.tobytes()), dtype=torch.uint8)
        values = values.view(tile.height, tile.width, 3).bfloat16() * (1 / 255)  # as Meta rounds
        mean, deviation = map(values.new_tensor, (self.image_mean, self.image_std))
        return ((values - mean) / deviation).permute(2, 0, 1)
