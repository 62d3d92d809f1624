"""Reads a prompt as the scripted model does: its words, quotations, JSON and image colours."""

import base64
import json
import math
import re
import zlib
from dataclasses import dataclass, field
from functools import cached_property
from itertools import islice
from typing import Any, Self

from llmconform.providers.core.jsonvalues import Json, as_str
from llmconform.providers.dialects.chat import file_text, images_of

QUOTED = re.compile(r'"([^"]+)"|“([^”]+)”')
DICTATED = re.compile(r"\brepeat\b[^:\"]{0,80}:\s*(.+)", re.IGNORECASE | re.DOTALL)
PROPER_NAME = re.compile(r"(?<=[\w,] )[A-Z][a-z]+(?: [A-Z][a-z]+)*")
ASKED_FOR = re.compile(r"What is the ([a-z ]{1,40})\?")
JSON_ATTEMPTS = 32  # each may read to the end of the prompt
COLOURS = {
    "black": (0, 0, 0),
    "blue": (0, 0, 255),
    "green": (0, 160, 0),
    "red": (255, 0, 0),
    "white": (255, 255, 255),
    "yellow": (255, 255, 0),
}
ORDINALS = ("first", "second", "third")
# PNG's colour types.
RGB = 2
PALETTE = 3
RGBA = 6


@dataclass
class Prompt:
    """The parts of a request that decide what the model says."""

    text: str = ""  # the latest user message
    earlier: list[str] = field(default_factory=list)  # the other messages, latest first
    results: list[str] = field(default_factory=list)  # the results of the calls made since `text`
    images: list[str] = field(default_factory=list)  # the URL of every image, in order
    seen: list[str] = field(default_factory=list)  # every message and past call, in order

    def __post_init__(self) -> None:
        self.text = _whole_characters(self.text)

    @classmethod
    def from_chat(cls, messages: list[Json]) -> Self:
        prompt = cls()
        for message in messages:
            if message["role"] == "user":
                prompt = cls(text_of(message), [prompt.text, *prompt.earlier])
            elif message["role"] in ("tool", "function"):
                prompt.results.append(text_of(message))
            else:
                prompt.earlier.insert(0, text_of(message))
        prompt.images = [image["url"] for image in images_of(messages)]
        for message in messages:
            calls = (call.get("function", {}) for call in message.get("tool_calls") or [])
            prompt.seen += [text_of(message), *(as_str(call.get("arguments")) for call in calls)]
        return prompt

    @cached_property
    def words(self) -> list[str]:
        return words_of(self.text)

    @cached_property
    def values(self) -> list[str]:
        """Returns the quoted spans or, failing those, the proper names."""
        return _quoted(self.text) or PROPER_NAME.findall(self.text)

    @cached_property
    def documents(self) -> list[Any]:
        """Returns the JSON objects and arrays in the text, except any that cannot be sent back."""
        found, end = [], 0
        for opening in islice(re.finditer(r"[{\[]", self.text), JSON_ATTEMPTS):
            if opening.start() >= end:
                try:
                    document, end = json.JSONDecoder().raw_decode(self.text, opening.start())
                    json.dumps(document, allow_nan=False, ensure_ascii=False).encode()
                except (ValueError, RecursionError):
                    continue
                found.append(document)
        return found

    def dictation(self) -> str | None:
        """Returns the text that the model is asked to repeat, if any."""
        if dictated := DICTATED.search(self.text):
            whole_quote = QUOTED.fullmatch(dictated[1])
            return whole_quote[1] or whole_quote[2] if whole_quote else dictated[1]
        quotes = (_quoted(text) for text in [self.text, *self.earlier])
        return next((spans[-1] for spans in quotes if spans), None)

    def recalled(self) -> str | None:
        """Answers "What is the X?" from the last place that says `X is "..."`."""
        asked = ASKED_FOR.search(self.text)
        stated = re.findall(rf'{asked[1]} is \\?"(\w+)', "\n".join(self.seen)) if asked else []
        return stated[-1] if stated else None

    def image_colour(self) -> str | None:
        """Answers a question on the colour of the image that it names, or else of the latest."""
        if not (self.images and {"colour", "color"} & set(self.words)):
            return None
        named = [url for nth, url in zip(ORDINALS, self.images, strict=False) if nth in self.words]
        try:
            pixel = _first_pixel(base64.b64decode((named or self.images)[-1].partition(",")[2]))
            return min(COLOURS, key=lambda name: math.dist(COLOURS[name], pixel)).capitalize() + "."
        except (ValueError, LookupError, zlib.error):
            return None


def text_of(message: Json) -> str:
    content = message.get("content") or ""
    if not isinstance(content, str):
        texts = (part["text"] if part["type"] == "text" else file_text(part) for part in content)
        content = "\n".join(text for text in texts if text is not None)
    return _whole_characters(content)


def words_of(text: str) -> list[str]:
    """Splits prose, snake_case and camelCase alike."""
    return [word.lower() for word in re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])|[0-9]+", text)]


def _whole_characters(text: str) -> str:
    """Replaces half a surrogate pair, which JSON can carry but no model could say back."""
    return text.encode(errors="replace").decode()


def _quoted(text: str) -> list[str]:
    return [straight or curly for straight, curly in QUOTED.findall(text)]


def _first_pixel(png: bytes) -> bytes:
    """Returns a PNG's first pixel. No row filter changes it, so the rest need not be decoded."""
    depth, kind = png[24], png[25]
    start = zlib.decompressobj().decompress(png.partition(b"IDAT")[2], 4)[1:]
    if kind == PALETTE:
        return png.partition(b"PLTE")[2][3 * (start[0] >> 8 - depth) :][:3]
    if kind in (RGB, RGBA) and depth == 8:
        return start
    raise ValueError("not a PNG in colour")
