"""Reads an embedding, in whichever encoding it came."""

import base64
import struct

from llmconform.providers.core.jsonvalues import as_float, as_list


def decode_vector(embedding: object, packing: str = "f") -> list[float]:
    """An array of numbers, or base64 of little-endian values of the `struct` type `packing`."""
    if isinstance(embedding, str):
        try:
            packed = base64.b64decode(embedding, validate=True)
            count = len(packed) // struct.calcsize(packing)
            return list(struct.unpack(f"<{count}{packing}", packed))
        except (ValueError, struct.error):
            return []
    numbers = [number for number in map(as_float, as_list(embedding)) if number is not None]
    return numbers if len(numbers) == len(as_list(embedding)) else []
