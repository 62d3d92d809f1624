"""Constrained decoding with lm-format-enforcer."""
