"""Builds the parts of requests, in Chat's JSON."""

import base64
import json
import struct
import zlib
from collections.abc import Sequence
from typing import Any

from llmconform.providers.core.jsonvalues import Json

STRING: Json = {"type": "string"}
INTEGER: Json = {"type": "integer"}
BOOLEAN: Json = {"type": "boolean"}
COLOURS = {"red": (255, 0, 0), "blue": (0, 0, 255), "green": (0, 160, 0)}


def to_json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)


# Messages


def system(content: str | list[Json]) -> Json:
    return {"role": "system", "content": content}


def user(content: str | list[Json]) -> Json:
    return {"role": "user", "content": content}


def assistant(content: str | list[Json]) -> Json:
    return {"role": "assistant", "content": content}


def tool_call(id: str, name: str, arguments: Json) -> Json:
    call = {"name": name, "arguments": to_json(arguments)}
    return {"id": id, "type": "function", "function": call}


def tool_turn(
    calls: Sequence[Json], result: str | list[Json], text: str | None = None
) -> list[Json]:
    """Returns the assistant's message with `calls`, and then `result` for each of them."""
    results = [{"role": "tool", "tool_call_id": call["id"], "content": result} for call in calls]
    return [{"role": "assistant", "content": text, "tool_calls": list(calls)}, *results]


def text_parts(*texts: str) -> list[Json]:
    return [{"type": "text", "text": text} for text in texts]


def image_part(url: str) -> Json:
    return {"type": "image_url", "image_url": {"url": url}}


def square(colour: str, side: int = 64) -> Json:
    """Returns an image part of one of `COLOURS`, as a data URL that needs no fetching."""

    def chunk(kind: bytes, data: bytes) -> bytes:
        checksum = struct.pack(">I", zlib.crc32(kind + data))
        return struct.pack(">I", len(data)) + kind + data + checksum

    header = struct.pack(">IIBBBBB", side, side, 1, 3, 0, 0, 0)  # one bit a pixel, with a palette
    # Level 0 gives the same bytes with every zlib, and replays look requests up by their bytes.
    pixels = zlib.compress(bytes((1 + side // 8) * side), level=0)
    chunks = {b"IHDR": header, b"PLTE": bytes(COLOURS[colour]), b"IDAT": pixels, b"IEND": b""}
    png = b"\x89PNG\r\n\x1a\n" + b"".join(chunk(kind, data) for kind, data in chunks.items())
    return image_part("data:image/png;base64," + base64.b64encode(png).decode())


# Schemas


def record(**properties: Json) -> Json:
    """Returns an object's schema for strict mode: every property required, and no others."""
    return {
        "type": "object",
        "properties": properties,
        "required": list(properties),
        "additionalProperties": False,
    }


def one_of(*texts: str) -> Json:
    return {"type": "string", "enum": list(texts)}


def array(items: Json, **keywords: Any) -> Json:
    return {"type": "array", "items": items, **keywords}


def json_schema(schema: Json, *, strict: bool = True) -> Json:
    """Returns a value for `response_format`."""
    wrapper = {"name": "answer", "strict": strict, "schema": schema}
    return {"type": "json_schema", "json_schema": wrapper}


# Tools


def tool(name: str, parameters: Json | None = None, **fields: Any) -> Json:
    schema = {} if parameters is None else {"parameters": parameters}
    return {"type": "function", "function": {"name": name, **fields, **schema}}


def named(name: str) -> Json:
    """Returns a value for `tool_choice`."""
    return {"type": "function", "function": {"name": name}}


def with_usage(stream: bool) -> Json:
    """Returns the parameters that get usage reported, streamed or not."""
    return {"stream": True, "stream_options": {"include_usage": True}} if stream else {}
