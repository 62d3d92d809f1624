"""All that the scripted model sees of an image: the colour of a PNG's first pixel."""

import base64
import math
import zlib

COLOURS = {
    "black": (0, 0, 0),
    "blue": (0, 0, 255),
    "green": (0, 160, 0),
    "red": (255, 0, 0),
    "white": (255, 255, 255),
    "yellow": (255, 255, 0),
}
ORDINALS = ("first", "second", "third")
PALETTE, RGB, RGBA = 3, 2, 6


def answer(words: list[str], urls: list[str]) -> str | None:
    """The colour of the image that a question picks out, or else of the latest."""
    if not (urls and {"colour", "color"} & set(words)):
        return None
    picked = [url for ordinal, url in zip(ORDINALS, urls, strict=False) if ordinal in words]
    try:
        pixel = _first_pixel(base64.b64decode((picked or urls)[-1].partition(",")[2]))
        return min(COLOURS, key=lambda name: math.dist(COLOURS[name], pixel)).capitalize() + "."
    except (ValueError, LookupError, zlib.error):
        return None


def _first_pixel(png: bytes) -> bytes:
    """No row filter changes it, so it can be read without decoding the rest."""
    depth, kind = png[24], png[25]
    start = zlib.decompressobj().decompress(png.partition(b"IDAT")[2], 4)[1:]
    if kind == PALETTE:
        return png.partition(b"PLTE")[2][3 * (start[0] >> 8 - depth) :][:3]
    if kind in (RGB, RGBA) and depth == 8:
        return start
    raise ValueError("not a PNG in colour")
