"""Faster stand-ins for some of transformers' layers."""
