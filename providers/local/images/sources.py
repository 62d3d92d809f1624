"""Turns an image's URL into an RGB image, or refuses it."""

import base64
import io
import time
import warnings

import httpx2
from PIL import Image, ImageOps

from llmconform.providers.core.errors import ApiError

FORMATS = ("PNG", "JPEG", "GIF", "WEBP")
MAX_BYTES = 20 * 2**20
MAX_PIXELS = 50_000_000
DOWNLOAD_SECONDS = 10


def open_image(url: str, *, from_web: bool) -> Image.Image:
    if url.startswith("data:"):
        return _decoded(_inline(url))
    if not url.lower().startswith(("http://", "https://")):
        raise invalid_image("its URL must be a base64 data URL", "invalid_image_url")
    if not from_web:
        problem = "send it as a data URL, or start the provider with the option web_images=true"
        raise invalid_image(problem, "invalid_image_url")
    try:
        return _decoded(_downloaded(url))
    except (httpx2.HTTPError, httpx2.InvalidURL, UnicodeError) as error:
        raise invalid_image(f"downloading it failed: {error}", "invalid_image_url") from error


def invalid_image(problem: str, code: str = "invalid_image_format") -> ApiError:
    return ApiError(f"Invalid image: {problem}.", param="messages", code=code)


def _inline(url: str) -> bytes:
    kind, _, text = url.partition(",")
    if not kind.endswith(";base64"):
        raise invalid_image("its data URL must be in base64", "invalid_image_url")
    try:
        data = base64.b64decode("".join(text.split()), validate=True)
    except ValueError as error:
        raise invalid_image("its data is not valid base64", "invalid_base64") from error
    _check_size(len(data))
    return data


def _downloaded(url: str) -> bytes:
    data, deadline = bytearray(), time.monotonic() + DOWNLOAD_SECONDS
    headers = {"accept-encoding": "identity"}
    with httpx2.stream("GET", url, headers=headers, timeout=DOWNLOAD_SECONDS) as response:
        if response.status_code != 200:  # a redirect could lead anywhere
            raise invalid_image(f"its address answered {response.status_code}", "invalid_image_url")
        for read in response.iter_raw():
            data += read
            _check_size(len(data))
            if time.monotonic() > deadline:
                raise httpx2.ReadTimeout(f"it took over {DOWNLOAD_SECONDS} seconds")
    return bytes(data)


def _check_size(size: int) -> None:
    if size > MAX_BYTES:
        raise invalid_image(f"it is larger than {MAX_BYTES // 2**20} MiB", "image_too_large")


def _decoded(data: bytes) -> Image.Image:
    too_large = invalid_image(f"it has more than {MAX_PIXELS:,} pixels", "image_too_large")
    try:
        with warnings.catch_warnings(action="ignore", category=Image.DecompressionBombWarning):
            image = Image.open(io.BytesIO(data), formats=FORMATS)  # reads only the header
        if image.width * image.height > MAX_PIXELS:
            raise too_large
        return _as_displayed(image)
    except Image.DecompressionBombError as error:
        raise too_large from error
    except (OSError, SyntaxError, ValueError) as error:
        raise invalid_image("it is not a whole PNG, JPEG, GIF or WebP file") from error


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
