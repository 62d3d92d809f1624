"""Bag-of-words embeddings: texts that share words lie close together."""

import math
from array import array
from collections import Counter
from functools import lru_cache
from random import Random

from llmconform.providers.core.errors import ApiError
from llmconform.providers.core.jsonvalues import Json
from llmconform.providers.dialects.chat import embeddings_body
from llmconform.providers.scripted.model import tokens

DIMENSIONS = 256


def embed(body: Json, texts: list[str], prompt_tokens: int) -> Json:
    width = body.get("dimensions") or DIMENSIONS
    if width > DIMENSIONS:
        raise ApiError(f"This model has at most {DIMENSIONS} dimensions.", param="dimensions")
    singles = (array("f", _vector(text, width)).tolist() for text in texts)  # rounded to 32 bits
    return embeddings_body(body, singles, prompt_tokens)


def _vector(text: str, width: int) -> list[float]:
    words = Counter(piece.strip().lower() for piece in tokens.pieces(text) or [""])
    directions = [[times * value for value in _direction(word)] for word, times in words.items()]
    total = [sum(column) for column in zip(*directions, strict=True)][:width]
    length = math.hypot(*total)
    return [value / length for value in total]


@lru_cache(maxsize=1024)
def _direction(word: str) -> list[float]:
    rng = Random(tokens.digest(word))
    return [rng.gauss() for _ in range(DIMENSIONS)]
