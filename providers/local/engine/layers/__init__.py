"""Faster replacements for some of transformers' layers."""
