"""Constrained decoding: one description of the allowed text, and two decoders that enforce it."""
