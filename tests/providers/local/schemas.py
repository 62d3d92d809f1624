"""Builds JSON schemas, and samples the output that a constraint allows."""

import re

import numpy as np

STRING = {"type": "string"}
INTEGER = {"type": "integer"}


def record(**properties):
    closed = {"required": list(properties), "additionalProperties": False}
    return {"type": "object", "properties": properties, **closed}


def array(items, **keywords):
    return {"type": "array", "items": items, **keywords}


def random_output(constraint, vocabulary, seed, limit=150):
    """Returns what a model that picks at random writes, or None if it does not end."""
    draw, constraint, written = np.random.default_rng(seed), constraint.copy(), b""
    bias = [3.5 * bool(re.fullmatch(rb'[\s"\]},:\\]+', piece)) for piece in vocabulary.pieces]
    for _ in range(limit):
        token = constraint.choose((draw.gumbel(size=len(bias)) + bias).astype(np.float32))
        if token in vocabulary.end_tokens:
            return written.decode()
        written += vocabulary.piece(token)
    return None
